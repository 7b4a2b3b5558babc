"""Keeps the entries of the cache, each of which is whole or absent, and the files of rows within them."""

import json
import logging
import mmap
import shutil
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from filelock import FileLock

from runner.core.cache import touch_entry
from runner.core.errors import Refusal
from runner.core.files import remove_folder
from runner.core.hashing import digest, file_digest

# Raise it whenever the same input would give other bytes.
FORMAT_VERSION = 11
_MANIFEST = "manifest.json"
_BLOBS = "rows.bin"
_INDEX = "index.bin"  # for each row: the offset and size of its bytes, and then its numbers
ROW_FILES = (_BLOBS, _INDEX)

# Writes an entry's files into the folder that it is given, and returns a summary that JSON can hold.
Builder = Callable[[Path], dict[str, Any]]

logger = logging.getLogger(__name__)


def load_or_build_entry(
    root: Path, name: str, key: object, build: Builder, is_current: Callable[[Path], bool] = lambda folder: True
) -> tuple[Path, dict[str, Any]]:
    """Return the folder and summary of the cache entry for `key`, building it first if it is absent or damaged.

    So is one that `is_current` finds outdated by something that no key can hold.
    One process builds it while the others wait. Refuse if the cache cannot be written.
    """
    folder = _entry_folder(root, name, key)
    summary = _read_summary(folder)
    if summary is not None and is_current(folder):
        touch_entry(folder)
        return folder, summary
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            summary = _read_summary(folder)  # another process may have built it in the meantime
            if summary is not None and not is_current(folder):
                remove_folder(folder)
                summary = None
            if summary is None:
                summary = _build_entry(folder, build)
    except OSError as error:
        raise Refusal(f"The cache in {root} cannot be written: {error}. Free space there, or set cache_dir.") from None
    return folder, summary


def find_cached(root: Path, name: str, key: object) -> dict[str, Any] | None:
    """Return the summary of the cache entry for `key`, or None if the entry is absent or damaged."""
    entry = find_entry(root, name, key)
    if entry is None:
        return None
    return entry[1]


def find_entry(root: Path, name: str, key: object) -> tuple[Path, dict[str, Any]] | None:
    """Return the folder and summary of the cache entry for `key`, or None if the entry is absent or damaged."""
    folder = _entry_folder(root, name, key)
    touch_entry(folder)
    summary = _read_summary(folder)
    if summary is None:
        return None
    return folder, summary


def _entry_folder(root: Path, name: str, key: object) -> Path:
    """Return the folder of the cache entry for `key`, whether or not it exists."""
    return root / "data" / f"{name}-v{FORMAT_VERSION}-{digest(key)}"


def _build_entry(folder: Path, build: Builder) -> dict[str, Any]:
    """Build a cache entry in a temporary folder and rename that to `folder`. Return its summary, as JSON reads it."""
    if folder.exists():
        logger.warning("The cached data in %s is damaged, and is built again.", folder)
        shutil.rmtree(folder)
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        summary: dict[str, Any] = json.loads(json.dumps(build(partial)))
        manifest = {"format_version": FORMAT_VERSION, "checksum": _checksum(partial, summary), "summary": summary}
        (partial / _MANIFEST).write_text(json.dumps(manifest))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return summary


def _read_summary(folder: Path) -> dict[str, Any] | None:
    """Return what the builder returned for this entry, or None if the entry is absent or damaged."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        if manifest["checksum"] != _checksum(folder, manifest["summary"]):
            return None
        return manifest["summary"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _checksum(folder: Path, summary: object) -> str:
    """Return a digest of the summary, and of the files of rows in the entry and in its subfolders."""
    files = sorted(file for name in ROW_FILES for file in folder.rglob(name))
    return digest([FORMAT_VERSION, summary, [file_digest(file) for file in files]])


class PackedRows(NamedTuple):
    """Many rows as two objects, which pass between processes and into a file far faster than one for each row."""

    blobs: bytes
    numbers: np.ndarray  # for each row: the size of its bytes, and then its numbers


def pack_rows(rows: Sequence[tuple[bytes, Sequence[int]]]) -> PackedRows:
    """Return these rows, each given as its bytes and its numbers, for `RowWriter.add_packed`."""
    table = np.array([(len(blob), *numbers) for blob, numbers in rows], "<i8")
    return PackedRows(b"".join(blob for blob, _ in rows), table)


class RowWriter:
    """Appends rows to a folder, each with `width` integers that can be read without touching the rows."""

    def __init__(self, folder: Path, width: int) -> None:
        folder.mkdir(exist_ok=True)
        self._blobs = (folder / _BLOBS).open("wb")
        self._index = (folder / _INDEX).open("wb")
        self._index_line = struct.Struct(f"<{width + 2}q")
        self._offset = 0

    def add(self, blob: bytes, *numbers: int) -> None:
        """Append a row's bytes and its numbers."""
        self._blobs.write(blob)
        self._index.write(self._index_line.pack(self._offset, len(blob), *numbers))
        self._offset += len(blob)

    def add_packed(self, rows: PackedRows) -> None:
        """Append many rows, just as `add` would."""
        if not len(rows.numbers):
            return
        sizes = rows.numbers[:, 0]
        offsets = self._offset + np.cumsum(sizes) - sizes
        self._blobs.write(rows.blobs)
        self._index.write(np.column_stack([offsets, rows.numbers]).astype("<i8").tobytes())
        self._offset += len(rows.blobs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._index.close()
        finally:
            self._blobs.close()


class RowFile:
    """Reads what a `RowWriter` wrote, through a memory map."""

    def __init__(self, folder: Path, width: int) -> None:
        self._blobs = _memory_map(folder / _BLOBS)
        self._index = np.frombuffer(_memory_map(folder / _INDEX), dtype="<i8").reshape(-1, width + 2)
        self.sizes = self._index[:, 1]  # of each row's bytes
        self.numbers = self._index[:, 2:]

    def __len__(self) -> int:
        return len(self._index)

    def blob(self, index: int) -> bytes:
        """Return the serialized row at `index`."""
        offset, size = self._index[index, :2].tolist()
        return self._blobs[offset : offset + size]


def _memory_map(path: Path) -> mmap.mmap | bytes:
    """Return a file's bytes without reading them."""
    if path.stat().st_size == 0:  # an empty file cannot be mapped
        return b""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
