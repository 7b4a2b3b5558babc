"""Bytes to lines of text."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO

import chardet

from runner.data.records import MAX_ROW_SIZE, Oversized, RowError, excerpt

SAMPLE_BYTES = 2**20
FENCE = re.compile(r"```\w*")  # what is left around data that was copied from a chat or a Markdown page
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_SHOWN_WORDS = 5
_UNDECODED = re.compile("[\udc80-\udcff]")


def encoding_of(sample: bytes) -> str:
    # One code page only: given more, the detector takes short Western files for Cyrillic or Polish.
    found = chardet.detect(
        sample,
        max_bytes=SAMPLE_BYTES,
        include_encodings=[*_UNICODE, "ascii", "cp1252"],
        no_match_encoding="utf-8",
        prefer_superset=False,
        compat_names=False,
    )["encoding"]
    return "utf-8" if found in (None, "ascii") else str(found)


def encoding_warning(encoding: str, start: str) -> str | None:
    """What the user needs to check a detected encoding that is not Unicode. `start` is the decoded sample."""
    if encoding in _UNICODE:
        return None
    words = (word[0] for word in re.finditer(r"[\w\x80-\U0010ffff]+", start) if not word[0].isascii())
    shown = ", ".join(map(excerpt, islice(words, _SHOWN_WORDS)))
    if not shown:
        return (
            f"text was read as {encoding}, although its first MiB has no letter outside ASCII to show that. "
            "If the rest is UTF-8, set data.encoding=utf-8."
        )
    return (
        f"text was read as {encoding}, which gives {shown}. If the letters are wrong, name the encoding, "
        "as in data.encoding=cp1251, or data.encoding=utf-8 for UTF-8 with damaged bytes."
    )


def as_text(binary: IO[bytes], encoding: str) -> IO[str]:
    """Every kind of line end becomes \\n. Undecodable bytes survive, so that `damage` can name their line."""
    return io.TextIOWrapper(binary, encoding=encoding, errors="surrogateescape")


def lines(text: IO[str]) -> Iterator[str]:
    """Lines with their ends. One over the size limit is cut just past it, and its rest is never held in memory."""
    while line := text.readline(MAX_ROW_SIZE + 1):
        # Files that were joined end to end have a byte-order mark at each seam.
        yield line.lstrip("\ufeff") if len(line) <= MAX_ROW_SIZE else line
        while len(line) > MAX_ROW_SIZE and not line.endswith("\n"):
            line = text.readline(MAX_ROW_SIZE + 1)


def damage(text: str) -> RowError | None:
    if len(text) > MAX_ROW_SIZE:
        return Oversized()
    if not text.isascii() and (found := _UNDECODED.search(text)):
        return RowError(
            f"the byte 0x{ord(found[0]) - 0xDC00:02x} is not valid in the file's encoding. "
            "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252"
        )
    if "\0" in text:
        return RowError("it holds NUL bytes. Save the file as UTF-8 text, or set data.encoding=utf-16-le")
    return None
