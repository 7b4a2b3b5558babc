"""Gives names to the functions and classes of one call of the Python API, and stores them in functions.pickle."""

import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.api.inputs.fingerprints import CODE, Fingerprint, variables
from runner.api.inputs.own_changes import earlier_pickle, remember_own_changes, remember_pickle, without_own_changes
from runner.api.inputs.pickling import import_folder, module_file, pickled
from runner.core.errors import Refusal, excerpt
from runner.core.hashing import digest
from runner.core.stored_code import Header, using_callers_objects, write_stored_code
from runner.core.user_code import is_users_file, module_files

_FILE_FIX = 'You can also put the code into a file, and pass the string "FILE.py:NAME".'


@dataclass(frozen=True)
class Named:
    """A function or class, with what to call it in a refusal, such as "reward"."""

    value: Any
    role: str


class Functions:
    """Collects the functions and classes of one call, and gives each an entry for the config."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._named: dict[str, Named] = {}
        self._tool_schemas: dict[str, dict[str, Any]] = {}

    def entries(self, given: Any, role: str) -> list[str]:
        """Return the config's entries for rewards or tools, given as a list, as a dict by name, or as a single one."""
        if isinstance(given, Mapping):
            for name, item in given.items():
                if not (isinstance(name, str) and name.isidentifier() and callable(item)):
                    raise Refusal(
                        f"A dict of {role}s maps names of letters, digits and _ to functions, and this one has "
                        f"{excerpt(name)}: {excerpt(item)}. Correct that, or pass a list."
                    )
            return [self.entry(item, role, name=name) for name, item in given.items()]
        if isinstance(given, str | Path) or callable(given):
            given = [given]
        if not isinstance(given, list | tuple):
            raise Refusal(f"The {role}s are a {type(given).__name__}. Pass a list of functions and names.")
        return [self.entry(item, role, position=position) for position, item in enumerate(given, 1)]

    def entry(self, value: Any, role: str, *, name: str | None = None, position: int = 1) -> str:
        """Return the config's entry for a function or class. A string or a path is an entry already."""
        if isinstance(value, str | Path):
            return str(value)
        _check_kind(value, role)
        name = name or _default_name(value, role, position)
        if role == "tool":
            from runner.api.inputs.tool_schemas import tool_schema  # it imports transformers

            schema = tool_schema(value, name)

        stored_name = name
        number = 1
        while self._named.setdefault(stored_name, Named(value, role)).value is not value:
            number += 1
            stored_name = f"{name}_{number}"
        if role == "tool":
            self._tool_schemas[stored_name] = schema
        return f"{self._file}:{stored_name}"

    @contextmanager
    def stored(self) -> Iterator[None]:
        """Write the file, or refuse what cannot be pickled. Within the block, this process calls the originals."""
        if not self._named:
            yield
            return
        objects = {name: named.value for name, named in self._named.items()}
        fingerprints = {name: self._fingerprint(name) for name in objects}
        original_parts = {name: without_own_changes(objects[name], fingerprints[name].parts) for name in objects}
        header = self._header(fingerprints, original_parts)
        key = digest([header.digests, header.tool_schemas])
        content = earlier_pickle(key) or self._pickle(objects, fingerprints)
        write_stored_code(self._file, header, content)
        try:
            with using_callers_objects(header, objects):
                yield
        finally:
            for name, before in original_parts.items():
                after = self._fingerprint(name).parts
                if after != before:
                    remember_own_changes(objects[name], before, after)
                    remember_pickle(key, content)

    def _fingerprint(self, name: str) -> Fingerprint:
        """Return the fingerprint of the object with this name, as it is now."""
        named = self._named[name]
        try:
            return Fingerprint(named.value)
        except RecursionError:
            raise Refusal(
                f"The {named.role} {name} uses a value that is nested too deeply to be stored. {_FILE_FIX}"
            ) from None

    def _header(self, fingerprints: dict[str, Fingerprint], parts: dict[str, dict[str, str]]) -> Header:
        """Return the file's header, with these digests of each object's parts."""
        digests: dict[str, dict[str, str]] = {}
        modules = {}
        # A notebook may have added to sys.path, and a worker starts without that.
        folders = [folder for folder in map(Path.resolve, map(Path, sys.path)) if is_users_file(folder)]
        for name, fingerprint in fingerprints.items():
            digests[name] = {}
            for part, value in parts[name].items():
                label = name if part == CODE else f"{part} in {name}"
                # With the label, so that two variables cannot exchange their values unnoticed.
                digests[name][label] = digest([label, value])
            if name in self._tool_schemas:
                digests[name][f"the description of {name}"] = digest(self._tool_schemas[name])
            imported = [sys.modules[module] for module in sorted(fingerprint.imported_modules)]
            files = [file for file in map(module_file, imported) if file]
            for module in sorted(filter(None, fingerprint.inner_imports)):
                files += filter(is_users_file, module_files(module, Path.cwd()))
            modules[name] = [str(file) for file in dict.fromkeys(files)]
            folders += filter(None, map(import_folder, imported))
        searched = [str(folder) for folder in dict.fromkeys(folders) if folder.is_dir()]
        return Header(digests=digests, modules=modules, tool_schemas=self._tool_schemas, import_folders=searched)

    def _pickle(self, objects: dict[str, Any], fingerprints: dict[str, Fingerprint]) -> bytes:
        """Return the pickle of all the objects, or refuse the first that cannot be pickled."""
        by_value = set().union(*(fingerprint.modules_by_value for fingerprint in fingerprints.values()))
        try:
            return pickled(objects, by_value)
        except Exception as error:
            name = _first_unpicklable(objects, by_value) or next(iter(objects))
            cause = f"{type(error).__name__}: {error}"
            if variable := _first_unpicklable(variables(objects[name]), by_value):
                cause = f"it uses {variable}, which gives {cause}"
            raise Refusal(
                f"The {self._named[name].role} {name} cannot be pickled, which its workers and a resume need: {cause}. "
                f"Create such an object inside the function, or in a helper with @functools.cache. {_FILE_FIX}"
            ) from error


def _first_unpicklable(values: Mapping[str, Any], modules_by_value: set[str]) -> str | None:
    """Return the name of the first value that cannot be pickled, or None if all can."""
    for name, value in values.items():
        try:
            pickled(value, modules_by_value)
        except Exception:
            return name
    return None


def _check_kind(value: Any, role: str) -> None:
    """Refuse a value that cannot serve as a reward, a tool or whatever else `role` says."""
    if not callable(value):
        raise Refusal(f"The {role} {excerpt(value)} is neither a function nor a name. Pass the function, uncalled.")
    if role not in ("reward", "tool"):
        return
    if isinstance(value, type):
        fix = f"Pass an instance, as in {value.__name__}()."
        if role == "tool":
            fix = "Give a class as rl_method.environment."
        raise Refusal(f"The {role} {value.__name__} is a class. {fix}")
    if hasattr(value, "save_pretrained"):
        raise Refusal(
            f"The {role} is a loaded {type(value).__name__}. Save it and its tokenizer with save_pretrained(FOLDER), "
            "and pass that folder."
        )
    try:
        inspect.signature(value)
    except ValueError:
        raise Refusal(f"The {role} {excerpt(value)} has no signature. Call it from a function of your own.") from None


def _default_name(value: Any, role: str, position: int) -> str:
    """Return the name of a function, of the function in a partial, or of an object's class.

    A lambda is named by its position. A model reads a tool's name, so that is its variable's if it has one.
    """
    function = value
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    name = str(getattr(function, "__name__", type(function).__name__))
    if name != "<lambda>":
        return re.sub(r"\W", "_", name)
    if role == "tool":
        for variable, item in function.__globals__.items():
            if item is value and not variable.startswith("_"):  # IPython keeps results under such names
                return str(variable)
    return f"{role}_{position}"
