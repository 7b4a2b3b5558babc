"""Finds the Python files behind a reward, a tool or a plugin: its own, and the user's modules that it imports."""

import ast
import importlib.util
import inspect
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from runner.core.errors import Refusal
from runner.core.hashing import digest, file_digest
from runner.core.imports import is_python_file, load_object

MAX_FILES = 200  # of one entry, the nearest imports first


def code_marks(entry: str) -> dict[str, str]:
    """Return a hash for each file behind `package.module.name` or `file.py:name`, by its path."""
    source = entry.rpartition(":" if ":" in entry else ".")[0]
    if not source:
        return {}
    if source == "__main__":
        # The rest of a script holds the run's settings, some of which may change on a resume.
        with suppress(Refusal, OSError, TypeError):
            return {entry: digest(inspect.getsource(load_object(entry, "the function")))}
        return {}
    is_file = is_python_file(source)
    files = [Path(source).expanduser().resolve()] if is_file else _module_files(source, Path.cwd())
    files = [file for file in files if file.is_file() and not _is_ours(file)]
    if files and _is_installed(files[-1]):
        files = [files[-1], *_defining_file(entry)]
    elif files:
        files = _with_imports(files)
    return {str(file): file_digest(file) for file in files}


def _defining_file(entry: str) -> list[Path]:
    """Return the file that defines an object, which a package may only pass on."""
    with suppress(Refusal, OSError, TypeError):
        file = Path(inspect.getfile(inspect.unwrap(load_object(entry, "the function")))).resolve()
        return [file] if file.is_file() else []
    return []


def _with_imports(first: list[Path]) -> list[Path]:
    """Follow imports by reading the source, so that those inside functions count and none of them runs."""
    files = list(first)
    for file in files:
        for imported in _imported_by(file):
            if len(files) < MAX_FILES and imported not in files and not (_is_installed(imported) or _is_ours(imported)):
                files.append(imported)
    return files


def _imported_by(file: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or one that is never imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, file.parent)
        elif isinstance(node, ast.ImportFrom):
            # What follows `import` may be a module too.
            for name in (".".join(filter(None, [node.module, alias.name])) for alias in node.names):
                if not node.level:
                    yield from _module_files(name, file.parent)
                elif node.level <= len(file.parents):
                    yield from _files_below([str(file.parents[node.level - 1])], name.split("."))


def _module_files(name: str, beside: Path) -> list[Path]:
    """Return the files of a module's packages and then its own, as far as they exist."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    if spec is None:  # the code may add its own folder to sys.path when it runs
        return _files_below([str(beside)], [top, *rest])
    return [*_file_of(spec), *_files_below(list(spec.submodule_search_locations or ()), rest)]


def _files_below(folders: list[str], names: list[str]) -> list[Path]:
    files = []
    for name in names:
        if (spec := PathFinder.find_spec(name, folders)) is None:
            break
        files += _file_of(spec)
        folders = [str(Path(folder) / name) for folder in folders]
    return files


def _file_of(spec: ModuleSpec) -> list[Path]:
    is_file = spec.has_location and spec.origin is not None and Path(spec.origin).is_file()
    return [Path(str(spec.origin)).resolve()] if is_file else []


def _is_installed(file: Path) -> bool:
    in_library = file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return in_library or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _is_ours(file: Path) -> bool:
    """An upgrade of Espalier must not stop its runs from resuming."""
    return file.is_relative_to(Path(__file__).resolve().parents[1]) or "runner_kernels" in file.parts
