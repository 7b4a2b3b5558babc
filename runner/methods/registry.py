"""The methods by name: every named subclass of `Method` that a file of this package defines."""

import importlib
import pkgutil
from dataclasses import field, make_dataclass
from pathlib import Path
from typing import Any

from runner.methods.base import Method
from runner.methods.online import OnlineMethod


def _discover() -> dict[str, type[Method]]:
    """Import every file of this package, and return the methods that they define by name."""
    found: dict[str, type[Method]] = {}
    for file in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module = importlib.import_module(f"{__package__}.{file.name}")
        for method_class in list(vars(module).values()):
            if isinstance(method_class, type) and issubclass(method_class, Method) and method_class.name:
                assert found.setdefault(method_class.name, method_class) is method_class, (
                    f"two methods have the name {method_class.name}"
                )
    return found


METHODS = _discover()


def has_trl_trainer(method_class: type[Method]) -> bool:
    """True if the class itself declares a TRL trainer. An inherited one would compute the parent's loss."""
    return vars(method_class).get("trl_trainer") is not None


# What the readers of a run folder need to know of a plugin's method, whose code they must not import.
TRAITS = ("row_kind", "scalar_head", "uses_reference", "reserved_tokens", "updates_per_batch")


def method_traits(method: Method) -> dict[str, Any]:
    """Return the method's values of the attributes in `TRAITS`, by name, for storing in config.yaml."""
    return {name: getattr(method, name) for name in TRAITS}


def placeholder_method_class(values: dict[str, Any], traits: dict[str, Any]) -> type[Method]:
    """Return a placeholder class for a plugin's method that is not imported: its stored keys and `TRAITS`, no loss."""
    base = Method
    if traits.get("row_kind") == "prompts":
        base = OnlineMethod
    # make_dataclass accepts identifiers only.
    extra_fields = [(key, Any, field(default=None)) for key in values if key not in base.__dataclass_fields__]
    namespace = {name: traits[name] for name in TRAITS if name in traits}
    return make_dataclass("PluginMethod", extra_fields, bases=(base,), namespace=namespace)
