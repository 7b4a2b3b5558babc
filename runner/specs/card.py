"""Describes what a model card says of the run that trained the model."""

from dataclasses import dataclass, field

from runner.specs.frozen import FrozenMap
from runner.specs.model import PolicySpec
from runner.specs.steps import StoppingSpec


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
