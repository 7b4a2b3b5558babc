"""Bytes to lines of text."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

import charset_normalizer

from runner.data.records import MAX_ROW_SIZE, TOO_LARGE, RowError

SAMPLE_BYTES = 2**20
FENCE = re.compile(r"```\w*")  # what is left around data that was copied from a chat or a Markdown page
_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_FEW_LETTERS = 64  # outside ASCII: too few to tell one encoding from another
_UNDECODED = re.compile("[\udc80-\udcff]")


def encoding_of(sample: bytes) -> str:
    if sample.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Mostly well-formed UTF-8 settles it: a guess would turn a file with one damaged byte into other letters.
    decoded = sample.decode(errors="ignore")
    undecoded, multi_byte = len(sample) - len(decoded.encode()), len(decoded) - len(decoded.encode("ascii", "ignore"))
    if b"\0" not in sample[:64] and (sample.isascii() or multi_byte >= undecoded):
        return "utf-8"
    # In UTF-16 a space or a line end has a NUL byte. Without one, a guess turns Western text into Chinese.
    candidates = [*(_WIDE_ENCODINGS if b"\0" in sample else []), "cp1252"]
    if b"\0" not in sample and undecoded < _FEW_LETTERS and not re.search(rb"[\x80-\xff]{4}", sample):
        return "cp1252"
    guess = charset_normalizer.from_bytes(sample, cp_isolation=candidates, preemptive_behaviour=False).best()
    return guess.encoding if guess else "utf-8"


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
        return RowError(TOO_LARGE)
    if not text.isascii() and (found := _UNDECODED.search(text)):
        return RowError(
            f"the byte 0x{ord(found[0]) - 0xDC00:02x} is not valid in the file's encoding. "
            "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252"
        )
    if "\0" in text:
        return RowError("it holds NUL bytes. Save the file as UTF-8 text, or set data.encoding=utf-16-le")
    return None
