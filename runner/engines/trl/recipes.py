"""Which of TRL's trainers runs each method, and what the method's keys are called there. Imports no TRL."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runner.group import RowKind
from runner.methods.cpo import CPO
from runner.methods.dpo import DPO
from runner.methods.grpo import GDPO, GRPO
from runner.methods.ipo import IPO
from runner.methods.kto import KTO
from runner.methods.orpo import ORPO
from runner.methods.reward import Reward
from runner.methods.rloo import RLOO
from runner.methods.sft import SFT, Pretrain
from runner.methods.simpo import SimPO


@dataclass(frozen=True)
class Family:
    """One trainer of TRL's, and its config class."""

    module: str
    name: str
    row_kinds: tuple[RowKind, ...]
    takes_virtual_tokens: bool = False
    has_fused_head: bool = True  # which reads the head's weight, and so cannot apply an adapter to it


SFT_TRAINER = Family("trl", "SFT", ("completions", "text"), takes_virtual_tokens=True)
DPO_TRAINER = Family("trl", "DPO", ("pairs",), takes_virtual_tokens=True)
KTO_TRAINER = Family("trl", "KTO", ("labels",), takes_virtual_tokens=True)
ORPO_TRAINER = Family("trl.experimental.orpo", "ORPO", ("pairs",), has_fused_head=False)
CPO_TRAINER = Family("trl.experimental.cpo", "CPO", ("pairs",), has_fused_head=False)
REWARD_TRAINER = Family("trl", "Reward", ("pairs",), has_fused_head=False)
GRPO_TRAINER = Family("trl", "GRPO", ("prompts",))
RLOO_TRAINER = Family("trl", "RLOO", ("prompts",))


@dataclass(frozen=True)
class Recipe:
    family: Family
    keys: tuple[str, ...] = ()  # the method's keys that TRL calls by the same name
    derived: Callable[[Any], dict[str, Any]] = lambda method: {}

    def arguments(self, method: Any) -> dict[str, Any]:
        return {key: getattr(method, key) for key in self.keys} | self.derived(method)


def _dpo_terms(method: DPO) -> dict[str, Any]:
    """TRL's `sigmoid` ignores label smoothing, but a weighted sum of it and `robust` is conservative DPO exactly."""
    smoothing = method.label_smoothing
    weights = {"sigmoid": 2 * (1 - smoothing), "robust": 2 * smoothing - 1} if smoothing else {"sigmoid": 1.0}
    if method.rpo_alpha:
        weights["sft"] = method.rpo_alpha
    return {"loss_type": list(weights), "loss_weights": list(weights.values())} if len(weights) > 1 else {}


_ONLINE_KEYS = (
    "reward_weights",
    "num_generations",
    "num_generations_eval",
    "max_completion_length",
    "temperature",
    "top_p",
    "beta",
    "epsilon",
    "epsilon_high",
    "num_iterations",
    "mask_truncated_completions",
)
_GRPO = Recipe(GRPO_TRAINER, (*_ONLINE_KEYS, "loss_type", "scale_rewards", "multi_objective_aggregation"))
_CPO_KEYS = ("beta", "label_smoothing", "cpo_alpha")

RECIPES: dict[type, Recipe] = {
    SFT: Recipe(SFT_TRAINER),
    Pretrain: Recipe(SFT_TRAINER),
    DPO: Recipe(DPO_TRAINER, ("beta", "label_smoothing"), _dpo_terms),
    IPO: Recipe(DPO_TRAINER, ("beta",), lambda method: {"loss_type": ["ipo"]}),
    KTO: Recipe(KTO_TRAINER, ("beta", "desirable_weight", "undesirable_weight")),
    ORPO: Recipe(ORPO_TRAINER, ("beta",)),
    CPO: Recipe(CPO_TRAINER, _CPO_KEYS),
    SimPO: Recipe(CPO_TRAINER, _CPO_KEYS, lambda method: {"loss_type": "simpo", "simpo_gamma": method.gamma}),
    Reward: Recipe(REWARD_TRAINER, ("center_rewards_coefficient",)),
    GRPO: _GRPO,
    GDPO: _GRPO,
    RLOO: Recipe(RLOO_TRAINER, (*_ONLINE_KEYS, "normalize_advantages")),
}


def nearest_recipe(method: Any) -> Recipe | None:
    """The method's own, or that of the built-in method which it extends."""
    return next((RECIPES[kind] for kind in type(method).__mro__ if kind in RECIPES), None)
