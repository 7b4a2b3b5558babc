"""What each of TRL's trainers can do, and which one runs a method. Imports no TRL, so that the rules stay quick.

Each window of a pretraining row is one padded sequence. DPO's `rpo_alpha` and label smoothing are expressed exactly as
weights of TRL's losses. In KTO, a prompt's mismatched completion comes from the previous row of the step.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from runner.core.group import RowKind
from runner.methods.base import Method
from runner.methods.registry import has_trl_trainer


@dataclass(frozen=True)
class Family:
    """One trainer of TRL's, and its config class."""

    module: str
    name: str
    row_kinds: tuple[RowKind, ...]
    takes_virtual_tokens: bool = False
    has_router_loss: bool = True
    has_fused_head: bool = True  # which reads the head's weight, and so cannot apply an adapter to it
    takes_episodes: bool = False  # with tokens that the model did not sample
    takes_images: bool = True


FAMILIES = {
    family.name: family
    for family in (
        Family("trl", "SFT", ("completions", "text"), takes_virtual_tokens=True),
        Family("trl", "DPO", ("pairs",), takes_virtual_tokens=True),
        Family("trl", "KTO", ("labels",), takes_virtual_tokens=True),
        Family("trl.experimental.orpo", "ORPO", ("pairs",), has_fused_head=False, takes_images=False),
        Family("trl.experimental.cpo", "CPO", ("pairs",), has_fused_head=False, takes_images=False),
        Family("trl", "Reward", ("pairs",), has_fused_head=False, has_router_loss=False, takes_images=False),
        Family("trl", "GRPO", ("prompts",), takes_episodes=True),
        Family("trl", "RLOO", ("prompts",)),
        Family("trl", "Distillation", ("prompts",), has_router_loss=False),
    )
}


@dataclass(frozen=True)
class Recipe:
    """How a method runs on TRL: its trainer, and how its keys become that trainer's arguments."""

    family: Family
    keys: tuple[str, ...]  # those of the method that the trainer is told
    translate: Callable[[Any, dict[str, Any]], dict[str, Any]] = Method.trl_arguments

    def arguments(self, method: Method) -> dict[str, Any]:
        """Return the trainer's arguments for the method's values."""
        return self.translate(method, {key: getattr(method, key) for key in self.keys})


def nearest_recipe(method: Method) -> Recipe | None:
    """Return the recipe of the method, or of the nearest method that it extends, or None."""
    for kind in type(method).__mro__:
        if issubclass(kind, Method) and has_trl_trainer(kind):
            keys = tuple(field.name for field in fields(kind) if field.name not in Method.__dataclass_fields__)
            return Recipe(FAMILIES[str(kind.trl_trainer)], keys, kind.trl_arguments)
    return None
