"""The cache: entries that are whole or absent, holding rows that are read through a memory map."""

import json
import logging
import mmap
import shutil
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from filelock import FileLock

from runner.core.cache import note_use
from runner.core.errors import Refusal
from runner.core.group import Completion, Group
from runner.core.hashing import digest, file_digest
from runner.core.prompt import Prompt

# Raise it whenever the same input would give other bytes.
FORMAT_VERSION = 5
_MANIFEST = "manifest.json"
_SIZES = struct.Struct("<II")

logger = logging.getLogger(__name__)


def to_bytes(group: Group, note: object = None, attachment: bytes = b"") -> bytes:
    """A JSON header with the caller's `note`, the ids, the masks, then the attachment."""
    shapes = [[len(each.ids), each.label, each.trained is not None] for each in group.completions]
    header = json.dumps([len(group.prompt), shapes, group.extras, note]).encode()
    ids = array("i", group.prompt.to_bytes())
    for completion in group.completions:
        ids.fromlist(completion.ids)
    masks = b"".join(bytes(each.trained or ()) for each in group.completions)
    return _SIZES.pack(len(header), len(ids)) + header + ids.tobytes() + masks + attachment


def from_bytes(blob: bytes) -> tuple[Group, Any, bytes]:
    header_size, count = _SIZES.unpack_from(blob)
    start = _SIZES.size + header_size
    position, shapes, extras, note = json.loads(blob[_SIZES.size : start])
    rest = start + 4 * count
    ids = array("i", blob[start:rest]).tolist()
    group = Group(Prompt(ids[:position]), [], extras)
    for length, label, is_masked in shapes:
        trained = list(map(bool, blob[rest : rest + length])) if is_masked else None
        group.completions.append(Completion(ids[position : position + length], label, trained))
        position, rest = position + length, rest + length * is_masked
    return group, note, blob[rest:]


class RowWriter:
    """Appends rows to a folder, each with `width` integers that can be read without touching the rows."""

    def __init__(self, folder: Path, width: int) -> None:
        self._rows, self._index = (folder / "rows.bin").open("wb"), (folder / "index.bin").open("wb")
        self._line, self._offset = struct.Struct(f"<{width + 2}q"), 0

    def add(self, blob: bytes, *numbers: int) -> None:
        self._rows.write(blob)
        self._index.write(self._line.pack(self._offset, len(blob), *numbers))
        self._offset += len(blob)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._rows, self._index:
            pass


def _mapped(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


class RowFile:
    """Reads what a `RowWriter` wrote, through a memory map."""

    def __init__(self, folder: Path, width: int) -> None:
        self._rows = _mapped(folder / "rows.bin")
        self._index = np.frombuffer(_mapped(folder / "index.bin"), dtype="<i8").reshape(-1, width + 2)
        self.numbers = self._index[:, 2:]

    def __len__(self) -> int:
        return len(self._index)

    def blob(self, index: int) -> bytes:
        offset, size = self._index[index, :2].tolist()
        return self._rows[offset : offset + size]


class Groups(Sequence[Group]):
    """Some rows of a file, in a given order."""

    def __init__(self, file: RowFile, indices: np.ndarray) -> None:
        self._file, self._indices = file, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Group: ...
    @overload
    def __getitem__(self, index: slice) -> list[Group]: ...
    def __getitem__(self, index: int | slice) -> Group | list[Group]:
        if isinstance(index, slice):
            return list(Groups(self._file, self._indices[index]))
        return from_bytes(self._file.blob(self._indices[index]))[0]

    def __iter__(self) -> Iterator[Group]:
        return (from_bytes(self._file.blob(index))[0] for index in self._indices)


def _summary(folder: Path) -> dict[str, Any] | None:
    """What `build` returned for this entry, or None if the entry is absent or damaged."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        return manifest["summary"] if manifest["checksum"] == _checksum(folder, manifest["summary"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _checksum(folder: Path, summary: object) -> str:
    """Of the summary, and of the rows where the entry has any."""
    files = filter(Path.exists, (folder / "rows.bin", folder / "index.bin"))
    return digest([FORMAT_VERSION, summary, [file_digest(file) for file in files]])


def _entry_folder(root: Path, name: str, key: object) -> Path:
    return root / "data" / f"{name}-v{FORMAT_VERSION}-{digest(key)}"


def find_cached(root: Path, name: str, key: object) -> dict[str, Any] | None:
    """Return the summary of the entry for `key`, if `cached` has built it."""
    note_use(folder := _entry_folder(root, name, key))
    return _summary(folder)


def cached(root: Path, name: str, key: object, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """The entry for `key` and its summary. One process builds it into the folder it is given, while others wait."""
    folder = _entry_folder(root, name, key)
    if (summary := _summary(folder)) is not None:
        note_use(folder)
        return folder, summary
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if (summary := _summary(folder)) is not None:
                return folder, summary
            if folder.exists():
                logger.warning("The cached data in %s is damaged, and is built again.", folder)
                shutil.rmtree(folder)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                built: dict[str, Any] = json.loads(json.dumps(build(partial)))
                manifest = {"format_version": FORMAT_VERSION, "checksum": _checksum(partial, built), "summary": built}
                (partial / _MANIFEST).write_text(json.dumps(manifest))
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise Refusal(f"The cache in {root} cannot be written: {error}. Free space there, or set cache_dir.") from None
    return folder, built
