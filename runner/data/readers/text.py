"""Splits text into lines in bounded memory, and reads plain text as one row for each line, paragraph or file."""

import re
from collections.abc import Iterator
from typing import IO

from runner.core.errors import ReadError
from runner.data.readers.decoding import find_damage
from runner.data.records import MAX_ROW_SIZE, TOO_LARGE, Record
from runner.specs.data import TextSpec

FENCE = re.compile(r"```\w*")  # what is left around data that was copied from a chat or a Markdown page
_WORD_CHARACTER = re.compile(r"\w")

# Excel may save all 1,048,576 rows of a sheet, each as a line of delimiters.
MAX_BLANK_LINES = 1_500_000
MAX_BLANK_SIZE = 64 * 2**20
MAX_SKIPPED_LINE_SIZE = 256 * 2**20


class BlankLimit:
    """Limits the blank text in one file. Each row allows a little more, so that a large file may be double-spaced."""

    def __init__(self) -> None:
        self._rows = 0
        self._lines = 0
        self._size = 0

    def add_row(self) -> None:
        """Count a row that is not blank."""
        self._rows += 1

    def add_blank(self, line: int, size: int, count: int = 1) -> None:
        """Count `count` blank lines of `size` characters in all, which end at `line`. Raises ReadError."""
        self._lines += count
        self._size += size
        if self._lines > MAX_BLANK_LINES + 10 * self._rows or self._size > MAX_BLANK_SIZE + 1024 * self._rows:
            raise ReadError(
                line,
                f"the file has more than {MAX_BLANK_LINES:,} blank lines or {MAX_BLANK_SIZE // 2**20} MiB of blank "
                "text. Remove them",
            )


def bounded_lines(text: IO[str]) -> Iterator[str]:
    """Yield the lines with their line ends, and raise ReadError if too many are blank.

    A line over `MAX_ROW_SIZE` is cut to one character more, so that the caller can tell, and its rest is skipped.
    """
    blanks = BlankLimit()
    number = 0
    while line := text.readline(MAX_ROW_SIZE + 1):
        number += 1
        if len(line) > MAX_ROW_SIZE:
            yield line
            if not line.endswith("\n"):
                _skip_rest_of_line(text, number)
            continue
        if _WORD_CHARACTER.search(line):
            blanks.add_row()
        else:  # white space, or only the delimiters of an empty row
            blanks.add_blank(number, len(line))
        # Files that were joined end to end have a byte-order mark at each seam.
        yield line.lstrip("\ufeff")


def _skip_rest_of_line(text: IO[str], number: int) -> None:
    """Discard the rest of line `number`. Raise ReadError if it is longer than `MAX_SKIPPED_LINE_SIZE`."""
    for _ in range(MAX_SKIPPED_LINE_SIZE // MAX_ROW_SIZE - 1):
        piece = text.readline(MAX_ROW_SIZE)
        if not piece or piece.endswith("\n"):
            return
    raise ReadError(number, TOO_LARGE)


def read_text(text: IO[str], spec: TextSpec) -> Iterator[Record]:
    """Yield (number of its first line, row) for each line, each paragraph or the whole file, as `spec.unit` says."""
    pending: list[str] = []
    start = 0
    size = 0
    for number, line in enumerate(bounded_lines(text), start=1):
        is_blank = not line.strip() and len(line) <= MAX_ROW_SIZE
        if not pending:
            if is_blank:
                continue
            start = number
            size = 0
        if not is_blank or spec.unit == "file":
            size += len(line)
            if size > MAX_ROW_SIZE and pending:
                raise ReadError(start, f"{TOO_LARGE}, as data.text_unit=line does")
            pending.append(line)
        if spec.unit == "line" or (spec.unit == "paragraph" and is_blank):
            yield from _record_from_lines(start, pending, spec)
            pending = []
    yield from _record_from_lines(start, pending, spec)


def _record_from_lines(start: int, text_lines: list[str], spec: TextSpec) -> Iterator[Record]:
    """Yield these lines as one record, or the error if they are damaged, or nothing if they are blank."""
    joined = "".join(text_lines).rstrip("\n\x1a")
    damage = find_damage(start, joined, spec.encoding_key)
    if damage:
        yield damage
    elif joined.strip():
        yield start, {"text": joined}
