"""Finds the data files that a file, folder, glob or URL names, on any fsspec file system."""

import glob
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from runner.core.errors import Refusal, counted, did_you_mean
from runner.core.image_values import looks_like_image
from runner.core.python_inputs import is_stored_rows
from runner.data.readers.files import File, file_system_errors
from runner.data.readers.paths import DEMO, FORMATS, format_by_extension, strip_url_secrets
from runner.data.readers.stored_rows import StoredRows

DEMO_FILE = Path(__file__).parents[1] / "demo.jsonl"

_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX)")
_NOT_DATA = re.compile(r"(readme|license)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|~\$.*", re.IGNORECASE)
_SPLITS = {"train", "test", "validation", "valid", "val", "dev", "eval"}


def find_files(path: str, split: str | None, *, is_sliced: bool = False) -> tuple[list[File], list[str]]:
    """Return the data files of a file, folder, glob or URL, sorted by name, and notes on any that are left out.

    Refuse if there are none. With a slice, files that name no split count as the split `train`, as in `datasets`.
    """
    try:
        files, notes = _find_files(path, split, may_be_unsplit=is_sliced and split == "train")
    except Refusal as error:
        raise Refusal(strip_url_secrets(str(error), path)) from None
    return [replace(file, name=strip_url_secrets(file.name, path)) for file in files], [
        strip_url_secrets(note, path) for note in notes
    ]


def _find_files(path: str, split: str | None, *, may_be_unsplit: bool) -> tuple[list[File], list[str]]:
    """Do the work of `find_files`, with names and messages that may still hold a URL's credentials."""
    if is_stored_rows(path):
        rows = StoredRows.at(path)
        if split is not None and not may_be_unsplit:
            raise Refusal(f"{rows.name} has no split {split}. Pass that split's rows, and remove the key.")
        return [rows], []

    location = path
    if path == DEMO:
        location = str(DEMO_FILE)
    elif path.startswith("builtin:"):
        raise Refusal(f"There is no data set {path}. The built-in one is data.path={DEMO}.")

    try:
        fs, root = fsspec.core.url_to_fs(location)
        if fs.isfile(root):
            if may_be_unsplit:
                split = None
            return [_single_file(fs, root, path, split)], []
        is_folder = fs.isdir(root)
        found = _list_files(fs, root, is_folder)
    except file_system_errors(ImportError) as error:
        raise Refusal(f"{path} cannot be opened: {error}") from None
    if found is None:
        raise _not_found_refusal(fs, root, path)

    if is_folder:
        base = root
        shown_base = path.rstrip("/")
    else:
        base = _glob_base_folder(root)
        shown_base = _glob_base_folder(path)
    if shown_base:
        shown_base += "/"
    by_name = {file.removeprefix(base).lstrip("/"): file for file in sorted(set(found))}
    if may_be_unsplit and not any(_has_split_in_name(name, "train") for name in by_name):
        split = None
    kept, notes = _select_data_files(path, list(by_name), split, is_folder)
    return [File(fs, by_name[name], shown_base + name, format_by_extension(name) or "") for name in kept], notes


def _single_file(fs: Any, root: str, path: str, split: str | None) -> File:
    """Return the `File` for a path that names one. Refuse an unknown extension, or a split outside a workbook."""
    file_format = format_by_extension(root)
    if split is not None and file_format != "sheet":
        raise Refusal(f"{path} is one file, so it has no split {split}. Name the split's own file instead.")
    if file_format is None:
        raise Refusal(f"{path} has no known extension. Save or rename it as one of {', '.join(FORMATS)}.")
    return File(fs, root, path, file_format, split)


def _list_files(fs: Any, root: str, is_folder: bool) -> list[str] | None:
    """Return every file within a folder or within the matches of a glob, or None if `root` is neither."""
    if is_folder:
        return list(fs.find(root))
    pattern = root
    if "http" in fs.protocol:  # the ? of a web address starts its query, and is no wildcard
        pattern = root.partition("?")[0]
    if not glob.has_magic(pattern):
        return None
    found = []
    for match in fs.glob(root):
        found += fs.find(match)
    return found


def _glob_base_folder(pattern: str) -> str:
    """Return the folders of a glob that come before its first wildcard."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _not_found_refusal(fs: Any, root: str, path: str) -> Refusal:
    """Return the refusal for a path that does not exist, with a similar local name if there is one."""
    problem = "does not exist or cannot be reached."
    if isinstance(fs, LocalFileSystem):
        problem = f"does not exist (looked for {root})."
        parent = Path(path).expanduser().parent
        if parent.is_dir():
            problem += did_you_mean(Path(path).name, [sibling.name for sibling in parent.iterdir()])
    return Refusal(f"{path} {problem} Name a file, folder, glob, URL or hub id such as openai/gsm8k.")


def _select_data_files(path: str, names: list[str], split: str | None, is_folder: bool) -> tuple[list[str], list[str]]:
    """Return the names of the split's data files, and a note if others are left out. Refuse if there are none."""
    visible = [name for name in names if not _HIDDEN.search(name) and not _NOT_DATA.fullmatch(PurePosixPath(name).name)]
    kept = [name for name in visible if format_by_extension(name)]
    if not kept and any(looks_like_image(name) for name in visible):
        raise Refusal(
            f"{path} holds pictures, but no data file that says what to answer. Add a metadata.csv to the folder, "
            "with the columns file_name, question and answer."
        )
    if not kept:
        raise Refusal(f"{path} holds no data file. The known extensions are {', '.join(FORMATS)}.")
    # Beside other data files, a workbook is most often what they were saved from.
    if any(format_by_extension(name) != "sheet" for name in kept):
        kept = [name for name in kept if format_by_extension(name) != "sheet"]

    if split is None and is_folder and _are_divided_into_splits(kept):
        split = "train"
    if split is not None:
        kept = [name for name in kept if _has_split_in_name(name, split)]
        if not kept:
            raise Refusal(f"No file in {path} has the split {split} in its name. Found: {', '.join(visible[:10])}.")

    # Images are no data files, but the rows may well name them.
    others = sorted(name for name in set(visible) - set(kept) if not looks_like_image(name))
    if not others:
        return kept, []
    if split:
        reason = f"not data files of the split {split}"
    elif format_by_extension(others[0]) == "sheet":
        reason = "a workbook is not read beside other data files"
    else:
        reason = "no known extension"
    return kept, [f"Left out {counted(len(others), 'file')} of {path}, such as {others[0]}: {reason}."]


def _are_divided_into_splits(names: list[str]) -> bool:
    """True if the file names contain `train` and the name of another split, such as `test`."""
    splits = set()
    for name in names:
        splits |= _SPLITS.intersection(_words(name))
    # Among the titles of many documents, "train" and "test" are mere words.
    titles = [name for name in names if format_by_extension(name) == "text" and _SPLITS.isdisjoint(_words(name))]
    return "train" in splits and len(splits) > 1 and 2 * len(titles) <= len(names)


def _has_split_in_name(name: str, split: str) -> bool:
    """True if the words of the split follow each other in a file's name."""
    return "/".join(["", *_words(split), ""]) in "/".join(["", *_words(name), ""])


def _words(name: str) -> list[str]:
    """Return the words and numbers of a name, in lower case."""
    return re.findall("[a-z0-9]+", name.lower())
