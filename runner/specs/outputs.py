"""Describes what a run reports: its metrics to trackers, and its settings on a model card."""

from dataclasses import dataclass, field

from runner.specs.frozen import FrozenMap
from runner.specs.model import PolicySpec
from runner.specs.training import StoppingSpec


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


@dataclass(frozen=True, kw_only=True)
class CardSpec:
    """The facts of a model card. They may hold local paths and credentials, which the card's writer removes."""

    policy: PolicySpec
    method_name: str
    answers_prompts: bool  # False for a model that continues raw text or gives scores
    data_paths: tuple[str, ...] = field(repr=False)
    template_arguments: FrozenMap = field(repr=False)  # a server needs them to write prompts as training did
    stopping: StoppingSpec  # says which step's weights were kept
    settings: FrozenMap = field(repr=False)  # by section, the keys that shaped the weights
