"""Files and folders that are whole or absent, because they are written elsewhere and renamed."""

import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.core.errors import Refusal

OPENING_BYTES = 2**16


def read_json(path: Path) -> dict[str, Any]:
    """Return the content of a JSON file, or refuse one that cannot be read."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot read {path}: {error}") from error


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def atomic_write(path: Path, text: str) -> None:
    """Write a text file atomically, by writing a temporary file and renaming it."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        temporary.write_text(text, encoding="utf-8")
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def is_foreign(path: Path, opening: str) -> bool:
    """True if `path` exists and is not our file, which is empty or starts with a match of the regex `opening`."""
    try:
        if not path.is_file():
            return os.path.lexists(path)
        with path.open("rb") as file:
            start = file.read(OPENING_BYTES)
    except OSError:
        return os.path.lexists(path)
    return bool(start) and re.match(opening.encode(), start) is None


def atomic_write_if_ours(path: Path, text: str, opening: str) -> None:
    """Write a text file atomically, or raise FileExistsError if that would replace a file that `is_foreign`."""
    if is_foreign(path, opening):
        raise FileExistsError(errno.EEXIST, f"it holds a {path.name} that Espalier did not write")
    atomic_write(path, text)


def link_or_copy(source: Path, target: Path) -> None:
    """Put a file at `target` atomically, with the mode and times of `source`. A hard link is used where possible."""
    if target.exists() and target.samefile(source):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.partial")
    temporary.unlink(missing_ok=True)
    try:
        os.link(source, temporary)
    except OSError:
        temporary.touch(source.stat().st_mode & 0o777)  # a private file must not be readable while it is copied
        shutil.copy2(source, temporary)
    sync(temporary)
    temporary.replace(target)


def remove_folder(path: Path) -> None:
    """Remove a folder if it exists. It is renamed first, so that a kill cannot leave half of it under its name."""
    doomed = path.with_name(f".{path.name}.old.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    with suppress(FileNotFoundError):
        path.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder, which takes the place of `path` if the block succeeds."""
    with _staging_folder(path.with_name(f".{path.name}.partial")) as temporary:
        yield temporary
        _sync_and_set_modes(temporary)
        remove_folder(path)
        temporary.rename(path)
        sync(path.parent)


@contextmanager
def atomic_new_folder(path: Path, *, last: str) -> Iterator[Path]:
    """Yield a temporary folder whose content becomes `path` if the block succeeds. Refuse a non-empty `path`.

    Nothing is overwritten. An empty folder may be a mount point, which cannot be replaced, so the files are moved into
    it one by one. The file named `last` arrives last.
    """
    inside = path / ".partial"
    if path.exists() and (not path.is_dir() or set(path.iterdir()) - {inside}):
        raise Refusal(f"{path} exists and is not an empty folder. Name another, or remove it.")
    beside = path.with_name(f".{path.name}.partial")
    temporary = beside
    if path.exists():
        temporary = inside
        if beside.is_dir():  # left by an attempt that was killed before `path` was made
            with _staging_folder(beside):
                pass
    with _staging_folder(temporary):
        yield temporary
        _sync_and_set_modes(temporary)
        if temporary == beside:
            temporary.rename(path)  # fails rather than overwrite what has appeared since
            return
        for file in sorted(temporary.iterdir(), key=lambda file: file.name == last):
            file.rename(path / file.name)


@contextmanager
def _staging_folder(temporary: Path) -> Iterator[Path]:
    """Create, lock and empty the folder, yield it, and remove it afterwards. Refuse one that is already locked.

    The lock tells a folder in use from one that a killed process left behind.
    """
    temporary.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(temporary, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise Refusal(f"Another command is writing to {temporary}. Wait for it, or name another folder.") from error
        except OSError:  # some network file systems cannot lock a folder
            pass
        try:
            for left in temporary.iterdir():
                if left.is_dir():
                    shutil.rmtree(left)
                else:
                    left.unlink()
            yield temporary
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
    finally:
        os.close(descriptor)


def _sync_and_set_modes(folder: Path) -> None:
    """Sync the files, and give them the mode that the umask gave the folder: safetensors writes them as 0600."""
    mode = folder.stat().st_mode & 0o666
    for written in (*folder.rglob("*"), folder):
        if written.is_file():
            with suppress(PermissionError):  # some mounts have one mode for all their files
                written.chmod(mode)
        sync(written)
