"""The methods by name."""

from dataclasses import field, make_dataclass
from typing import Any

from runner.methods.base import Method
from runner.methods.cpo import CPO
from runner.methods.dpo import DPO
from runner.methods.grpo import GDPO, GRPO
from runner.methods.ipo import IPO
from runner.methods.kto import KTO
from runner.methods.online import OnlineMethod
from runner.methods.orpo import ORPO
from runner.methods.reward import Reward
from runner.methods.rloo import RLOO
from runner.methods.sft import SFT, Pretrain
from runner.methods.simpo import SimPO

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (SFT, Pretrain, Reward, DPO, IPO, ORPO, SimPO, CPO, KTO, GRPO, GDPO, RLOO)
}

# What the readers of a run folder need to know of a plugin's method, whose code they must not import.
TRAITS = ("row_kind", "scalar_head", "uses_reference", "reserved_tokens", "updates_per_batch")


def traits_of(method: Method) -> dict[str, Any]:
    return {name: getattr(method, name) for name in TRAITS}


def stand_in(values: dict[str, Any], traits: dict[str, Any]) -> type[Method]:
    """A class with the keys and traits of a plugin's method, and no loss."""
    base = OnlineMethod if traits.get("row_kind") == "prompts" else Method
    # make_dataclass accepts identifiers only.
    own = [(key, Any, field(default=None)) for key in values if key not in base.__dataclass_fields__]
    namespace = {name: traits[name] for name in TRAITS if name in traits}
    return make_dataclass("PluginMethod", own, bases=(base,), namespace=namespace)
