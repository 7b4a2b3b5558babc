"""The `retain` section: what a model should go on answering as it did before training."""

from dataclasses import dataclass

from runner.core.options import option


@dataclass(kw_only=True)
class RetainConfig:
    """The prompts on which forgetting is measured, and how much the loss resists it."""

    path: str | None = None  # a file of prompts; None: the built-in ones, or a base model's own samples
    encoding: str | None = None  # of `path`; None: Unicode
    weight: float = option(0.0, at_least=0)  # of the KL from the start on those prompts, in each step's loss
    limit: float | None = option(None, above=0, incidental=True)  # the forgetting that flags a run; None: by the start
