"""The `wandb` section. It has no key for credentials, so that none reaches a run folder."""

from dataclasses import dataclass

from runner.core.options import option


@dataclass(kw_only=True)
class WandbConfig:
    """Whether, and under which names, a run logs to Weights & Biases."""

    mode: str = option("disabled", choices=("online", "offline", "disabled"))
    project: str | None = None  # None: WANDB_PROJECT, or espalier
    entity: str | None = None  # None: WANDB_ENTITY, or the account's default
    name: str | None = None  # None: the run folder's; in a sweep, the folder's follows it
    group: str | None = None  # None: the sweep's folder
    tags: list[str] = option(list)
    timeout: float = option(30.0, above=0)  # seconds to wait for the server, at the start and at the end
