"""Marks that tell whether the files of a source are still what they were, for the sources that are never cached."""

from collections.abc import Sequence
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from runner.core.errors import Refusal
from runner.core.hashing import digest
from runner.core.redaction import without_credentials
from runner.data.readers.files import File
from runner.data.readers.hub import HubSplit
from runner.data.sources import Source

# A source up to this size is read whole at each start. A larger one would hold the run up for minutes.
MAX_LOCAL_BYTES = 8 * 2**30
MAX_REMOTE_BYTES = 256 * 2**20
# What a mark starts with if it is not of the content.
COMMIT, TIME = "commit ", "time "

_TIME_KEYS = ("mtime", "Last-Modified")


def content_marks(sources: Sequence[Source]) -> dict[str, str]:
    """Return a mark for each file or hub data set, by its name. A mark does not depend on a URL's credentials."""
    marks: dict[str, str] = {}
    for source in sources:
        files = [part for part in source.parts if isinstance(part, File)]
        own = _file_marks(files)
        for part in source.parts:
            if isinstance(part, HubSplit) and (commit := part.commit()):
                own[part.name] = COMMIT + commit
        for name, mark in own.items():
            # Two addresses may differ only in the query, which their names leave out.
            is_taken = marks.get(name, mark) != mark
            marks[f"{name} ({len(marks) + 1})" if is_taken else name] = mark
    return marks


def _file_marks(files: Sequence[File]) -> dict[str, str]:
    if not files:
        return {}
    limit = MAX_LOCAL_BYTES if isinstance(files[0].fs, LocalFileSystem) else MAX_REMOTE_BYTES
    details = [_details(file) for file in files]
    is_small = sum(info.get("size") or limit for info in details if info.get("size") != 0) < limit
    marks = {}
    for file, info in zip(files, details, strict=True):
        identity = without_credentials(file.identity(quick=not is_small))
        if is_small:
            marks[file.name] = digest(identity)
        else:
            marks[file.name] = TIME + digest([identity, [str(info.get(key)) for key in _TIME_KEYS]])
    return marks


def _details(file: File) -> dict[str, Any]:
    try:
        return dict(file.fs.info(file.path))
    except OSError:
        raise Refusal(
            f"{file.name} can no longer be reached. Check that it is there, and repeat the command."
        ) from None
