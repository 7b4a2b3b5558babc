"""The methods by name: every named subclass of `Method` that a file of this package defines."""

import importlib
import pkgutil
from dataclasses import field, make_dataclass
from pathlib import Path
from typing import Any

from runner.methods.base import Method
from runner.methods.online import OnlineMethod


def _discover() -> dict[str, type[Method]]:
    found: dict[str, type[Method]] = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = importlib.import_module(f"{__package__}.{file.name}")
        for kind in list(vars(module).values()):
            if isinstance(kind, type) and issubclass(kind, Method) and kind.name:
                assert found.setdefault(kind.name, kind) is kind, f"two methods have the name {kind.name}"
    return found


METHODS = _discover()


def has_trl_trainer(kind: type[Method]) -> bool:
    """An inherited trainer does not count: it computes the parent's loss."""
    return vars(kind).get("trl_trainer") is not None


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
