"""Gives one module a subclass of its class. Its parameters, names and hooks stay, and so do other instances."""

import inspect
from functools import cache
from types import CodeType

from torch import nn

_NOT_PART_OF_THE_FUNCTION = ("__init__", "extra_repr")


def mix_in(module: nn.Module, mixin: type) -> None:
    """Change the module's class to a subclass in which `mixin` overrides its methods.

    This replaces any earlier mixin.
    """
    if not isinstance(module, mixin):
        module.__class__ = _make_subclass(original_class(module), mixin)


@cache
def _make_subclass(original: type, mixin: type) -> type:
    """Return the class that combines `mixin` with `original`."""
    # The name stays, because transformers and accelerate find layers by it.
    return type(original.__name__, (mixin, original), {"unfused_class": original, "__module__": mixin.__module__})


def original_class(module: nn.Module) -> type:
    """Return the class that the module had before `mix_in`."""
    return vars(type(module)).get("unfused_class", type(module))


def has_patched_forward(module: nn.Module) -> bool:
    """True if something, such as accelerate's offloading, has replaced `forward` on the instance."""
    return "forward" in vars(module)


def computes_like(module: nn.Module, template: type) -> bool:
    """True if the module's original class has the same bytecode as `template`, and its `forward` is not patched.

    transformers generates most models' blocks as copies of a few, so this recognizes them without a list of names, and
    refuses a look-alike that adds a clamp or a multiplier.
    """
    return not has_patched_forward(module) and _method_bytecodes(original_class(module)) == _method_bytecodes(template)


@cache
def _method_bytecodes(cls: type) -> dict[str, tuple[object, ...]]:
    """Return, by name, the bytecode of each method that the class itself defines and that affects its output."""
    return {
        name: _bytecode(method.__code__)
        for name, method in vars(cls).items()
        if inspect.isfunction(method) and name not in _NOT_PART_OF_THE_FUNCTION and not name.startswith("__annotate")
    }


def _bytecode(code: CodeType) -> tuple[object, ...]:
    """Return a function's bytecode, with the names and the constants that it uses."""
    return code.co_code, code.co_names, code.co_consts
