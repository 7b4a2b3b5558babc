"""Finds a user's function or class by name, and the arguments that it takes."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import cache, reduce
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.core.errors import Refusal, did_you_mean


@cache
def _module_in(file: Path, modified: int) -> ModuleType:
    name = f"_user_{abs(hash(file))}_{file.stem}"
    # Left to itself, importlib finds no loader for a suffix in capitals.
    specification = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert specification is not None and specification.loader is not None
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def is_python_file(name: str) -> bool:
    """Return whether the name ends in .py, in any case."""
    return name.lower().endswith(".py")


def load_object(path: str, what: str) -> Any:
    """`path` is `package.module.name`, `package.module:name` or `folder/file.py:name`; `what` names it in errors."""
    source, _, name = path.rpartition(":" if ":" in path else ".")
    if not source or is_python_file(path):
        raise Refusal(f"{what} {path} must be written as package.module.name or as file.py:name.")
    file = Path(source).expanduser().resolve() if is_python_file(source) else None
    if file and not file.is_file():
        raise Refusal(f"Cannot load {what} {path}: there is no file {file}.")
    try:
        module = _module_in(file, file.stat().st_mtime_ns) if file else importlib.import_module(source)
    except Exception as error:
        raise Refusal(
            f"Cannot load {what} {path}: {type(error).__name__}: {error}. Check that the name is spelt right, that "
            f"its package and what that imports are installed for {sys.executable}, and that it imports cleanly."
        ) from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        public = [attribute for attribute in dir(module) if not attribute.startswith("_")]
        raise Refusal(f"Cannot load {what} {path}: {source} has no {name}.{did_you_mean(name, public)}") from error


def accepted_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return those of the keyword arguments that the function takes."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(arguments)
    return {name: value for name, value in arguments.items() if name in parameters}


def absolute_code(path: str) -> str:
    """`file.py:name` as it reads the same from any working folder. Any other text stays as it is."""
    file, _, name = path.rpartition(":")
    is_file = is_python_file(file) and Path(file).expanduser().exists()
    return f"{Path(file).expanduser().resolve()}:{name}" if is_file else path
