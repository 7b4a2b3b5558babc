"""Where a run's metrics go, beside metrics.jsonl."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WandbSpec:
    """The run on Weights & Biases. A name that is None comes from the environment or from the run folder."""

    mode: str  # online or offline
    project: str | None
    entity: str | None
    name: str | None
    group: str | None
    tags: tuple[str, ...]
    timeout: float  # seconds to wait for the server, at the start and at the end


@dataclass(frozen=True, kw_only=True)
class TrackingSpec:
    """The built-in trackers that are turned on."""

    wandb: WandbSpec | None = None
    tensorboard: bool = False
