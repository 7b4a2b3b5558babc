"""Plain text, as one row for each line, paragraph or file."""

from collections.abc import Iterator
from typing import IO

from runner.core.errors import ReadError
from runner.data.readers.decoding import find_damage
from runner.data.readers.lines import lines
from runner.data.records import MAX_ROW_SIZE, TOO_LARGE, Record


def read_text(text: IO[str], unit: str) -> Iterator[Record]:
    """Yield each row after the line that it starts on. `unit` is `data.text_unit`."""
    held: list[str] = []
    start = size = 0
    for number, line in enumerate(lines(text), start=1):
        is_blank = not line.strip() and len(line) <= MAX_ROW_SIZE
        if not held:
            if is_blank:
                continue
            start, size = number, 0
        if not is_blank or unit == "file":
            size += len(line)
            if size > MAX_ROW_SIZE and held:
                raise ReadError(start, f"{TOO_LARGE}, as data.text_unit=line does")
            held.append(line)
        if unit == "line" or (unit == "paragraph" and is_blank):
            yield from _document(start, held)
            held = []
    yield from _document(start, held)


def _document(start: int, held: list[str]) -> Iterator[Record]:
    joined = "".join(held).rstrip("\n\x1a")
    if damage := find_damage(start, joined):
        yield damage
    elif joined.strip():
        yield start, {"text": joined}
