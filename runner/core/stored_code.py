"""Writes and reads functions.pickle, which holds the functions and classes that a Python caller passed to a run.

Its first line is a `Header` as JSON, and the rest is one pickle of the objects by name. They are pickled together so
that two functions which share a variable also share it in a worker. Reading the header runs no code.
"""

import json
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from runner.core.errors import Refusal
from runner.core.hashing import digest

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

# The caller's own objects during a call of the Python API, by the digest of their header.
_callers_objects: dict[str, Mapping[str, Any]] = {}


@dataclass(frozen=True, kw_only=True)
class Header:
    """What is known of the pickled objects without loading them. Each dict is by an object's name."""

    digests: dict[str, dict[str, str]]  # of its code and of each variable that it uses, by a label for messages
    modules: dict[str, list[str]]  # the files of the user's modules that it needs, which the pickle only names
    tool_schemas: dict[str, dict[str, Any]]
    import_folders: list[str]  # the user's own entries of sys.path
    python: str = PYTHON_VERSION  # a pickled function holds bytecode, which changes with each minor version


def write_stored_code(file: Path, header: Header, pickled: bytes) -> None:
    """Write the file so that only its owner can read it, since a function may have captured a secret."""
    file.touch(0o600)
    with file.open("wb") as output:
        output.write(json.dumps(asdict(header)).encode() + b"\n")
        output.write(pickled)


def read_header(entry: str) -> Header:
    """Return the header of the file that an entry names. Refuse a file that is unreadable or lacks the entry."""
    file, _, name = entry.rpartition(":")
    try:
        with Path(file).open("rb") as stored:
            header = Header(**json.loads(stored.readline()))
        header.digests[name]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise Refusal(
            f"{name} was passed from Python, and its stored copy cannot be read from {file} "
            f"({type(error).__name__}: {error}). Pass it again, or copy the whole run folder as its owner."
        ) from error
    return header


@contextmanager
def using_callers_objects(header: Header, objects: Mapping[str, Any]) -> Iterator[None]:
    """Let this process call the objects themselves within the block, so that the caller sees what they change."""
    key = digest(asdict(header))
    _callers_objects[key] = objects
    try:
        yield
    finally:
        _callers_objects.pop(key, None)


def load_stored_code(entry: str, what: str, *, is_fresh: bool = False) -> Any:
    """Return the object that an entry names. This runs code. With `is_fresh`, return a new copy for each call."""
    file, _, name = entry.rpartition(":")
    header = read_header(entry)
    objects = _callers_objects.get(digest(asdict(header)))
    if objects is not None and not is_fresh:
        return objects[name]

    if header.python != PYTHON_VERSION:
        raise Refusal(
            f"Cannot load {what} {name}: Python {header.python} pickled it, and this is Python {PYTHON_VERSION}. "
            "Use that version, or pass it again from this one."
        )
    sys.path += [folder for folder in header.import_folders if folder not in sys.path]
    try:
        if is_fresh:
            return _unpickle(Path(file))[name]
        return _unpickle_once(Path(file), Path(file).stat().st_mtime_ns)[name]
    except Exception as error:
        raise Refusal(
            f"Cannot load {what} {name} from {file}: {type(error).__name__}: {error}. Check that the modules which "
            f"it uses can be imported by {sys.executable}."
        ) from error


@lru_cache(maxsize=4)
def _unpickle_once(file: Path, modified: int) -> dict[str, Any]:
    """Return a file's objects. `modified` is part of the cache's key, so that a replaced file is read again."""
    return _unpickle(file)


def _unpickle(file: Path) -> dict[str, Any]:
    """Return new copies of a file's objects."""
    with file.open("rb") as stored:
        stored.readline()
        return pickle.load(stored)
