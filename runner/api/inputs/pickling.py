"""Pickles a caller's functions and classes so that another process can load them without running the caller's script.

cloudpickle stores what a script or notebook defines by value, and what a module defines by name. `Pickler` covers the
common cases in which that would fail in a worker, or would store more than it should.
"""

import dataclasses
import functools
import inspect
import io
import os
import pickle
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

import cloudpickle

from runner.core.user_code import is_users_file

_CACHED_FUNCTION: type = type(functools.cache(len))
_CLASS_TRACKING_ID = re.compile(r"[0-9a-f]{32}")


def is_instance(value: Any, module: str, name: str) -> bool:
    """True if the value is of a library's class. It does not import the library, without which there can be none."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def module_file(module: ModuleType | None) -> Path | None:
    """Return the file of one of the user's own modules, or None for any other module."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if isinstance(file, str) and is_users_file(Path(file).resolve()):
        return Path(file).absolute()
    return None


def import_folder(module: ModuleType) -> Path | None:
    """Return the entry of sys.path under which a user's module is found by its name, or None if there can be none."""
    file = module_file(module)
    if file is None:
        return None
    path = file.parent / file.name.partition(".")[0]
    if path.name == "__init__":
        path = path.parent
    parts = tuple(module.__name__.split("."))
    if path.parts[-len(parts) :] != parts:
        return None
    return path.parents[len(parts) - 1]


def _running_modules() -> set[str]:
    """Return the names of the modules whose top level is running now, such as a script that has been imported."""
    names = set()
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "<module>":
            names.add(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return names


def is_importable(module_name: str | None) -> bool:
    """True if a worker can import this module by its name, without running the caller's script again."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    if module_file(module) is None:
        # A module without a spec was made in memory, as a notebook's may be. Some compiled ones have none either.
        is_submodule = "." in module.__name__
        return is_submodule or getattr(module, "__spec__", None) is not None
    return import_folder(module) is not None and module_name not in _running_modules()


def is_pickled_by_name(value: Any) -> bool:
    """True for a function or class that a worker gets by importing its module."""
    if not is_importable(getattr(value, "__module__", None)):
        return False
    try:
        return functools.reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__]) is value
    except AttributeError:
        return False


def special_reduction(value: Any) -> tuple[Any, ...] | None:
    """Return how to rebuild a value that cloudpickle would get wrong, as `__reduce__` does. Otherwise return None."""
    if value is os.environ:  # a copy would hold every secret
        return pkgutil.resolve_name, ("os:environ",)
    if value is dataclasses.MISSING:
        return pkgutil.resolve_name, ("dataclasses:MISSING",)
    if isinstance(value, _CACHED_FUNCTION) and not is_pickled_by_name(value):
        cached: Any = value
        settings = cached.cache_parameters()
        return with_cache, (cached.__wrapped__, settings["maxsize"], settings["typed"])
    if isinstance(value, MethodType | BuiltinMethodType):
        # As after `from random import choice`. A copy would hold the generator's state, which no two processes share.
        module = type(value.__self__).__module__
        name = getattr(value, "__name__", "")
        if is_importable(module) and vars(sys.modules[module]).get(name) is value:
            return pkgutil.resolve_name, (f"{module}:{name}",)
    return None


def with_cache(function: Any, size: int | None, is_typed: bool) -> Any:
    """Return a function behind `functools.lru_cache`. Stored pickles name this function, so it must not move."""
    return functools.lru_cache(size, is_typed)(function)


class Pickler(cloudpickle.Pickler):
    """cloudpickle's pickler, with the special cases of this module."""

    def reducer_override(self, value: Any) -> Any:
        """Return how to rebuild a value, or NotImplemented to leave it to pickle."""
        if reduction := special_reduction(value):
            return reduction
        reduction = super().reducer_override(value)
        if isinstance(value, type) and reduction is not NotImplemented:
            # With its tracking id, loading a class in this process would overwrite the methods of the caller's own.
            rebuild, arguments, *rest = reduction
            untracked = tuple(None if _is_tracking_id(argument) else argument for argument in arguments)
            return (rebuild, untracked, *rest)
        return reduction


def _is_tracking_id(argument: Any) -> bool:
    """True for the random id by which cloudpickle recognises a class that it has pickled."""
    return isinstance(argument, str) and _CLASS_TRACKING_ID.fullmatch(argument) is not None


class _WorkerLikeUnpickler(pickle.Unpickler):
    """Loads a pickle as a worker would, which has none of the names of the caller's script."""

    def find_class(self, module: str, name: str) -> Any:
        """Return a module's attribute, unless only the caller's process has the module."""
        if module == "__main__":
            raise pickle.UnpicklingError(f"{name} can only be pickled by name, and no other process has that name")
        return super().find_class(module, name)


@contextmanager
def _pickled_by_value(module_names: set[str]) -> Iterator[None]:
    """Have cloudpickle store these modules' functions and classes by value within the block."""
    added = module_names - cloudpickle.cloudpickle.list_registry_pickle_by_value() - {"__main__"}
    modules = [sys.modules[name] for name in added if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def pickled(value: Any, modules_by_value: set[str]) -> bytes:
    """Return a value's pickle, once it has been seen to load. Raises whatever pickling or loading it raises."""
    buffer = io.BytesIO()
    with _pickled_by_value(modules_by_value):
        Pickler(buffer).dump(value)
    buffer.seek(0)
    _WorkerLikeUnpickler(buffer).load()
    return buffer.getvalue()
