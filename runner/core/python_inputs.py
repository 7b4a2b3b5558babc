"""Names and moves the files that hold the rows and functions which a Python caller passed to a run.

The Python API writes them into a temporary folder, and puts their paths into the config. So every other part of
Espalier reads them as it reads any data file or `file.py:name`. When a run starts, they are copied into its folder:

    RUN/from_python/
        train_data.jsonl, eval_data.jsonl   the rows
        train_data.classes.json, ...        the names of the classes in each `datasets.ClassLabel` column
        bytes/                              the images and other bytes that the rows hold, each named by its hash
        working_folder.txt                  where the rows' relative image paths start
        functions.pickle                    the functions and classes, each named as in functions.pickle:NAME

Their location differs with every call, so whatever compares two configs uses `without_location`.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.core.errors import Refusal
from runner.core.files import link_or_copy

FOLDER = "from_python"
BYTES_FOLDER = "bytes"
WORKING_FOLDER_FILE = "working_folder.txt"
FUNCTIONS_FILE = "functions.pickle"

_REFERENCE = re.compile(rf"(?P<parent>/.*?)?/{FOLDER}/(?P<item>(train|eval)_data\.jsonl|functions\.pickle:\w+)")


def is_stored_rows(path: str) -> bool:
    """True if a data path names rows that came from Python."""
    return path.endswith(".jsonl") and _REFERENCE.fullmatch(path) is not None


def is_stored_code(entry: str) -> bool:
    """True if an entry, such as one of `rl_method.rewards`, names a function or class that came from Python."""
    return not entry.endswith(".jsonl") and _REFERENCE.fullmatch(entry) is not None


def class_names_file(rows_file: Path) -> Path:
    """Return the file with the class names of a file of stored rows."""
    return rows_file.with_suffix(".classes.json")


def display_name(entry: str) -> str:
    """Return a stored function's name, or the argument that gave stored rows. Any other entry is returned as it is."""
    if is_stored_code(entry):
        return entry.rpartition(":")[2]
    if is_stored_rows(entry):
        return Path(entry).stem
    return entry


def without_location(values: Any) -> Any:
    """Return a copy of plain data in which the paths of stored inputs start at `FOLDER`."""
    return map_references(values, lambda reference: f"{FOLDER}/{reference['item']}")


def relocated(values: Any, folder: Path) -> Any:
    """Return a copy of plain data that names the stored inputs in `folder`, where that folder has them.

    This is what lets a run folder be moved or copied.
    """

    def relocate(reference: re.Match[str]) -> str:
        """Return the reference's path within `folder`, if its file is there."""
        home = folder.absolute() / FOLDER
        if (home / _file_name(reference)).is_file():
            return f"{home}/{reference['item']}"
        return reference[0]

    return map_references(values, relocate)


def _named_files(values: Any) -> set[Path]:
    """Return the files of the stored inputs that plain data names."""
    files: set[Path] = set()

    def note(reference: re.Match[str]) -> str:
        """Add the reference's file to those to copy."""
        files.add(Path(reference["parent"] or "/", FOLDER, _file_name(reference)))
        return reference[0]

    map_references(values, note)
    return files


def check_inputs_can_be_copied(values: Any) -> None:
    """Refuse a config that names two files of stored inputs which would have the same place in its run's folder."""
    by_name: dict[str, Path] = {}
    for file in sorted(_named_files(values)):
        other = by_name.setdefault(file.name, file)
        if other != file:
            raise Refusal(
                f"The config names both {other} and {file}, and a run keeps one {file.name}. Pass all the rows and "
                "functions from Python in one call."
            )


def copy_inputs(values: Any, folder: Path) -> None:
    """Copy the stored inputs that plain data names into `folder`, in place of any of the same names."""
    files = _named_files(values)
    home = folder / FOLDER
    rows_files = {file for file in files if file.name != FUNCTIONS_FILE}
    for source in {file.parent for file in rows_files}:
        for file in (source / BYTES_FOLDER).glob("*"):
            if not (home / BYTES_FOLDER / file.name).exists():
                link_or_copy(file, home / BYTES_FOLDER / file.name)
        link_or_copy(source / WORKING_FOLDER_FILE, home / WORKING_FOLDER_FILE)
    for file in [*map(class_names_file, rows_files), *files]:
        link_or_copy(file, home / file.name)


def _file_name(reference: re.Match[str]) -> str:
    """Return the name of the file that a reference is to."""
    return reference["item"].partition(":")[0]


def map_references(values: Any, change: Callable[[re.Match[str]], str]) -> Any:
    """Return a copy of plain data with each path of a stored input replaced by what `change` makes of its match."""
    if isinstance(values, dict):
        return {name: map_references(item, change) for name, item in values.items()}
    if isinstance(values, list):
        return [map_references(item, change) for item in values]
    if isinstance(values, str) and (reference := _REFERENCE.fullmatch(values)):
        return change(reference)
    return values
