"""Loads a user's reward, tool or plugin by its name, and finds the Python files behind it."""

import ast
import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.core.errors import Refusal, did_you_mean
from runner.core.hashing import digest, file_digest
from runner.core.python_inputs import is_stored_code
from runner.core.stored_code import load_stored_code, read_header

MAX_FILES = 200  # of one entry, the nearest imports first


@cache
def _run_file_once(file: Path, modified: int) -> ModuleType:
    """Return the module of a Python file. `modified` is part of the cache's key, so that an edited file runs again."""
    return _run_file(file)


def _run_file(file: Path) -> ModuleType:
    """Run a Python file as a new module."""
    name = f"_user_{abs(hash(file))}_{file.stem}"
    # Left to itself, importlib finds no loader for a suffix in capitals.
    specification = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert specification is not None and specification.loader is not None
    module = importlib.util.module_from_spec(specification)
    sys.modules[specification.name] = module
    # The loader would trust its cached bytecode after an edit that keeps the file's size and falls in the same second.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), module.__dict__)
    return module


def is_python_file(name: str) -> bool:
    """Return whether the name ends in .py, in any case."""
    return name.lower().endswith(".py")


def _split_entry(entry: str) -> tuple[str, str]:
    """Return the module or file that an entry names, and the name of the object in it."""
    separator = "."
    if ":" in entry:
        separator = ":"
    source, _, name = entry.rpartition(separator)
    return source, name


def load_object(path: str, what: str, *, is_fresh: bool = False) -> Any:
    """Import and return the object at `package.module.name`, `package.module:name` or `folder/file.py:name`.

    Refuses one that cannot be loaded. `what` names it in the refusal. A file is run once, unless `is_fresh`.
    Then it is run anew for each call, and so are the user's modules that it is the first to import.
    `path` may also name an object that was passed from Python.
    """
    if is_stored_code(path):
        return load_stored_code(path, what, is_fresh=is_fresh)
    source, name = _split_entry(path)
    if not source or is_python_file(path):
        raise Refusal(f"{what} {path} must be written as package.module.name or as file.py:name.")
    file = None
    if is_python_file(source):
        file = Path(source).expanduser().resolve()
        if not file.is_file():
            raise Refusal(f"Cannot load {what} {path}: there is no file {file}.")
    imported_before = set(sys.modules)
    try:
        if file and is_fresh:
            module = _run_file(file)
        elif file:
            module = _run_file_once(file, file.stat().st_mtime_ns)
        else:
            module = importlib.import_module(source)
    except Exception as error:
        raise Refusal(
            f"Cannot load {what} {path}: {type(error).__name__}: {error}. Check that the name is spelt right, that "
            f"its package and what that imports are installed for {sys.executable}, and that it imports cleanly."
        ) from error
    if is_fresh:
        _forget_own_modules(path, sys.modules.keys() - imported_before, file)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        public = [attribute for attribute in dir(module) if not attribute.startswith("_")]
        raise Refusal(f"Cannot load {what} {path}: {source} has no {name}.{did_you_mean(name, public)}") from error


def _forget_own_modules(entry: str, names: Iterable[str], entry_file: Path | None) -> None:
    """Remove from `sys.modules` those of `names` that are the user's own code, so that an import runs them again."""
    own_files = {file for file in map(Path, code_digests(entry)) if file != entry_file and not _is_installed(file)}
    for name in names:
        file = getattr(sys.modules[name], "__file__", None)
        if isinstance(file, str) and Path(file).resolve() in own_files:
            del sys.modules[name]


def accepted_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return those of the keyword arguments that the function takes."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(arguments)
    return {name: value for name, value in arguments.items() if name in parameters}


def absolute_code_path(path: str) -> str:
    """Return `file.py:name` with the file's path made absolute, if it exists. Any other text is returned as it is."""
    file, _, name = path.rpartition(":")
    if is_python_file(file) and Path(file).expanduser().exists():
        return f"{Path(file).expanduser().resolve()}:{name}"
    return path


def code_digests(entry: str) -> dict[str, str]:
    """Return, by path, the hash of the file that defines `entry` and of each of the user's modules that it imports.

    `entry` is `package.module.name` or `file.py:name`. An installed package's imports are not followed, and
    Espalier's own files are left out. For an object in `__main__`, only its source is hashed, under the key `entry`.
    """
    if is_stored_code(entry):
        return _stored_code_digests(entry)
    source = _split_entry(entry)[0]
    if not source:
        return {}
    if source == "__main__":
        # The rest of a script holds the run's settings, some of which may change on a resume.
        with suppress(Refusal, OSError, TypeError):
            return {entry: digest(inspect.getsource(load_object(entry, "the function")))}
        return {}
    if is_python_file(source):
        files = [Path(source).expanduser().resolve()]
    else:
        files = module_files(source, Path.cwd())
    files = [file for file in files if file.is_file() and not _is_espalier_file(file)]
    if files and _is_installed(files[-1]):
        files = [files[-1], *_defining_file(entry)]
    elif files:
        files = _with_imports(files)
    return {str(file): file_digest(file) for file in files}


def _stored_code_digests(entry: str) -> dict[str, str]:
    """Return the hashes of an object that was passed from Python, and of the user's modules that it imports."""
    header = read_header(entry)
    name = _split_entry(entry)[1]
    files = [file.resolve() for file in map(Path, header.modules[name]) if file.is_file()]
    return header.digests[name] | {str(file): file_digest(file) for file in _with_imports(files)}


def code_identity(entry: str) -> list[str]:
    """Return the name of an entry's object and the hashes of its code, which stay the same if its files move."""
    return [_split_entry(entry)[1], *code_digests(entry).values()]


def _defining_file(entry: str) -> list[Path]:
    """Return a list of the file that defines an entry's object, which a package may re-export, or [] if unknown."""
    with suppress(Refusal, OSError, TypeError):
        file = Path(inspect.getfile(inspect.unwrap(load_object(entry, "the function")))).resolve()
        if file.is_file():
            return [file]
    return []


def _with_imports(first: list[Path]) -> list[Path]:
    """Return these files and the user's modules that they import, directly or not.

    Imports are followed by reading the source, so that those inside functions count and none of them runs.
    """
    files = list(first)
    for file in files:
        for imported in _imported_by(file):
            if len(files) < MAX_FILES and imported not in files and is_users_file(imported):
                files.append(imported)
    return files


def _imported_by(file: Path) -> Iterator[Path]:
    """Yield the files of the modules that this file's import statements name."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or one that is never imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from module_files(alias.name, file.parent)
        elif isinstance(node, ast.ImportFrom):
            # What follows `import` may be a module too.
            for name in (".".join(filter(None, [node.module, alias.name])) for alias in node.names):
                if not node.level:
                    yield from module_files(name, file.parent)
                elif node.level <= len(file.parents):
                    yield from _resolve_module_files([str(file.parents[node.level - 1])], name.split("."))


def module_files(name: str, beside: Path) -> list[Path]:
    """Return the existing source files of a module's parent packages, followed by the module's own."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    if spec is None:  # the code may add its own folder to sys.path when it runs
        return _resolve_module_files([str(beside)], [top, *rest])
    return [*_spec_files(spec), *_resolve_module_files(list(spec.submodule_search_locations or ()), rest)]


def _resolve_module_files(folders: list[str], names: list[str]) -> list[Path]:
    """Resolve the parts of a dotted name from `folders`, and return each one's source file until one is not found."""
    files = []
    for name in names:
        if (spec := PathFinder.find_spec(name, folders)) is None:
            break
        files += _spec_files(spec)
        folders = [str(Path(folder) / name) for folder in folders]
    return files


def _spec_files(spec: ModuleSpec) -> list[Path]:
    """Return a list of the module's file, which is empty for a built-in module or a namespace package."""
    if spec.has_location and spec.origin is not None and Path(spec.origin).is_file():
        return [Path(spec.origin).resolve()]
    return []


def is_users_file(file: Path) -> bool:
    """True if the file belongs neither to Python, nor to an installed package, nor to Espalier."""
    return not (_is_installed(file) or _is_espalier_file(file))


def _is_installed(file: Path) -> bool:
    """True if the file belongs to the standard library or to an installed package."""
    in_library = file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return in_library or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _is_espalier_file(file: Path) -> bool:
    """True if the file is Espalier's own. An upgrade must not stop its runs from resuming."""
    return file.is_relative_to(Path(__file__).resolve().parents[1]) or "runner_kernels" in file.parts
