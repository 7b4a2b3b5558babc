"""Tells what a data path names from its spelling. It imports no file system library, so checks can use it quickly."""

import glob
import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from runner.core.redaction import without_credentials

DEMO = "builtin:demo"  # the default of `data.path`

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".xlsx": "sheet",
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}


def format_by_extension(path: str) -> str | None:
    """Return the format that a file's extension stands for, under any compression, or None if it is unknown."""
    name = _file_name(path)
    if name.suffix in COMPRESSIONS:
        name = name.with_suffix("")
    return FORMATS.get(name.suffix)


def compression_by_extension(path: str) -> str | None:
    """Return the compression that a file's extension stands for, if any."""
    return COMPRESSIONS.get(_file_name(path).suffix)


def _file_name(path: str) -> PurePosixPath:
    """Return the path in lower case, and without a URL's query."""
    if "://" in path:
        path = path.partition("?")[0]
    return PurePosixPath(path.lower())


def is_hub_id(path: str) -> bool:
    """True if the path looks like `owner/name`, has no data extension, and neither it nor `owner` exists locally."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) or format_by_extension(path):
        return False
    return not Path(path).exists() and not Path(path).parent.is_dir()


def absolute_data_path(path: str) -> str:
    """Return an existing local path or a relative glob as an absolute one, and any other path or URL unchanged."""
    if os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111 - these take any text, however long
        return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 - a link's own name gives the format
    is_relative_glob = any(mark in path for mark in "*?[") and ":" not in path and not path.startswith(("/", "~"))
    if is_relative_glob:
        return f"{glob.escape(str(Path.cwd()))}/{path}"
    return path


def strip_url_secrets(text: str, url: str = "") -> str:
    """Return the text without the login and the query of any URL.

    A library's message may quote the login or query of `url` on its own, so they are removed wherever they occur.
    """
    for found in re.finditer(r"://([^/?]+@)|(\?.*=.*)", url):
        secret = found[1] or found[2]
        text = text.replace(secret, "").replace(unquote(secret), "")
    return without_credentials(text)
