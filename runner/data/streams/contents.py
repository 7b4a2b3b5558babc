"""Takes digests that tell whether the files of a source have changed, for the sources that are never cached."""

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
# What a digest starts with if it is a hub's commit, or covers a large file's time instead of all its content.
COMMIT = "commit "
TIME = "time "

_TIME_KEYS = ("mtime", "Last-Modified")


def content_digests(sources: Sequence[Source]) -> dict[str, str]:
    """Return a digest of each file or hub data set, by its name. None depends on a URL's credentials."""
    digests: dict[str, str] = {}
    for source in sources:
        for name, value in _source_digests(source).items():
            # Two addresses may differ only in the query, which their names leave out.
            if digests.get(name, value) != value:
                name = f"{name} ({len(digests) + 1})"
            digests[name] = value
    return digests


def _source_digests(source: Source) -> dict[str, str]:
    """Return the digests of one source. A hub data set has none if the hub does not name its commit."""
    digests = _file_digests([part for part in source.parts if isinstance(part, File)])
    for part in source.parts:
        if isinstance(part, HubSplit):
            commit = part.commit()
            if commit:
                digests[part.name] = COMMIT + commit
    return digests


def _file_digests(files: Sequence[File]) -> dict[str, str]:
    """Return a digest of each file: of all its content if together they are small, or else of its ends and its time."""
    if not files:
        return {}
    limit = MAX_REMOTE_BYTES
    if isinstance(files[0].fs, LocalFileSystem):
        limit = MAX_LOCAL_BYTES
    infos = [_file_info(file) for file in files]
    sizes = [info["size"] for info in infos if info.get("size") is not None]
    is_small = len(sizes) == len(files) and sum(sizes) < limit  # a file of unknown size counts as large

    digests = {}
    for file, info in zip(files, infos, strict=True):
        identity = without_credentials(file.identity(quick=not is_small))
        if is_small:
            digests[file.name] = digest(identity)
        else:
            digests[file.name] = TIME + digest([identity, [str(info.get(key)) for key in _TIME_KEYS]])
    return digests


def _file_info(file: File) -> dict[str, Any]:
    """Return a file's fsspec metadata, such as its size and time. Refuse if the file cannot be reached."""
    try:
        return dict(file.fs.info(file.path))
    except OSError:
        raise Refusal(
            f"{file.name} can no longer be reached. Check that it is there, and repeat the command."
        ) from None
