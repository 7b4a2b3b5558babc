"""JSON Lines, JSON arrays and objects that follow one another, a row at a time."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import IO, Any

from runner.core.errors import ReadError, RowError
from runner.core.json_values import TOO_DEEP
from runner.core.wording import excerpt
from runner.data.readers.decoding import find_damage
from runner.data.readers.json_scanner import (
    DECODER,
    FILLER,
    NoEnd,
    Scanner,
    as_row,
    count_values,
    has_too_many_values,
    syntax_message,
)
from runner.data.readers.lines import FENCE, lines
from runner.data.records import MAX_COLUMNS, MAX_ROW_SIZE, TOO_MANY_VALUES, Oversized, Record, plain_name

# A file that is saved by column has to be held in memory whole.
MAX_HELD_VALUES = 1_500_000
MAX_HELD_SIZE = 128 * 2**20


class TooLargeToHold(ReadError):
    """An object holds more than the limits allow outside of its list of rows."""


def read_json(
    text: IO[str],
    sample: str,
    known: Collection[str],
    reopen: Callable[[], AbstractContextManager[IO[str]]],
    unneeded: int = 0,
) -> Iterator[Record]:
    """Each row after its line. The content decides the form, as .json and .jsonl are both used for all of them."""
    start = re.sub(rf"\A(?:{FILLER.pattern})*+", "", sample)
    is_array = re.match(r"\[\s*(\{|\]\s*$)", start) is not None
    first, *rest = start.splitlines()[:2] or [""]
    spans_lines = first.rstrip().endswith(("{", "[", ",")) and not first.rstrip().endswith("},")
    is_indented = spans_lines and not (rest and rest[0].startswith("{"))
    records = _values(Scanner(text), is_array) if is_array or is_indented else _lines(text, unneeded)
    if not is_array:
        stuck = None
        try:
            line, row = next(records, (0, {}))
        except NoEnd as error:
            line, row, stuck = error.line, Oversized(), error
        if isinstance(row, Oversized):
            with reopen() as again:
                inner = _large_object(Scanner(again), known)
                try:
                    first_row = next(inner, None)
                except TooLargeToHold:
                    raise
                except ReadError:
                    first_row = None  # then it is one row, and too large
                if first_row:
                    yield from chain([first_row], inner)
                    return
        if stuck:
            raise stuck
        if wrapped := _wrapped_rows(row, known) or _column_rows(row):
            yield from ((line, inner) for inner in wrapped)
        elif line:
            yield line, row
    yield from records


def _wrapped_rows(row: dict[str, Any] | RowError, known: Collection[str]) -> list[dict[str, Any]]:
    """The rows of a file such as {"data": [...]}."""
    if isinstance(row, RowError) or any(plain_name(key) in known for key in row):
        return []
    lists = [v for v in row.values() if isinstance(v, list) and v and all(isinstance(item, dict) for item in v)]
    return lists[0] if len(lists) == 1 and any(plain_name(key) in known for key in lists[0][0]) else []


def _column_rows(row: dict[str, Any] | RowError) -> list[dict[str, Any]]:
    """The rows of a file saved by column: {"prompt": ["a", "b"]}, or {"prompt": {"0": "a", "1": "b"}} from pandas."""
    if isinstance(row, RowError):
        return []
    columns: dict[str, dict[Any, Any]] = {}
    for name, cells in row.items():
        if isinstance(cells, dict) and all(key.isdecimal() for key in cells):
            columns[name] = cells
        # A list of objects is one row's chat turns.
        elif isinstance(cells, list) and not any(isinstance(cell, dict) for cell in cells):
            columns[name] = dict(enumerate(cells))
        else:
            return []
    first = next(iter(columns.values()), {})
    if any(cells.keys() != first.keys() for cells in columns.values()):
        return []
    return [{name: cells[key] for name, cells in columns.items()} for key in first]


def _lines(text: IO[str], unneeded: int) -> Iterator[Record]:
    rows = 0
    for number, line in enumerate(lines(text), start=1):
        # The first row is always read, as it may hold all the others.
        if 0 < rows < unneeded and line.startswith("{"):
            row: dict[str, Any] | RowError | None = {}
        elif line.isspace() and len(line) <= MAX_ROW_SIZE:
            continue
        else:
            row = _line(line)
        if row is not None:
            rows += 1
            yield number, row


def _line(line: str) -> dict[str, Any] | RowError | None:
    if damage := find_damage(1, line):
        return damage[1]
    if has_too_many_values(line):
        return Oversized(TOO_MANY_VALUES)
    if not (source := line.strip().removesuffix(",").removesuffix("\x1a")) or FENCE.fullmatch(source):
        return None
    try:
        return as_row(DECODER.decode(source), source)
    except RowError as error:
        return error
    except RecursionError:
        return RowError(TOO_DEEP)
    except ValueError as error:
        return RowError(syntax_message(error))


def _values(scanner: Scanner, is_array: bool) -> Iterator[Record]:
    while scanner.peek():
        if is_array and scanner.take("["):
            yield from (scanner.row() for _ in scanner.until("]"))
        else:
            yield scanner.row()


class _HeldValues:
    """Reads the values of a large object that are not rows, within the limits on what may be held in memory."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._count = self._size = 0

    def read(self) -> Any:
        """Return the next value. One with undecodable bytes comes as its line and error, for `_checked_row`."""
        value, source = self._scanner.value()
        self.count(1 + (count_values(source) if source[0] in "[{" else 0), len(source))
        if source.isascii():
            return value
        return find_damage(self._scanner.line - source.count("\n"), source) or value

    def count(self, values: int, size: int) -> None:
        self._count += values
        self._size += size
        if self._count > MAX_HELD_VALUES or self._size > MAX_HELD_SIZE:
            raise TooLargeToHold(
                self._scanner.line,
                f"one object holds more than {MAX_HELD_VALUES:,} values or {MAX_HELD_SIZE // 2**20} MiB that are not "
                "in a list of rows. Save the data as JSON Lines, with a row on each line",
            )


def _checked_row(row: dict[str, Any]) -> Record:
    """Return a row that was put together from columns, or the first damage among its cells."""
    for cell in row.values():
        if isinstance(cell, tuple):
            return cell
    source = json.dumps(row, ensure_ascii=False)
    return find_damage(1, source) or (1, as_row(row, source))


def _large_object(scanner: Scanner, known: Collection[str]) -> Iterator[Record]:
    """Yield the rows of an object that is too large to be a row, around a list of them or by column."""
    if not scanner.take("{"):
        return
    columns: dict[str, Any] = {}
    held, rows_key = _HeldValues(scanner), None
    for _ in scanner.until("}"):
        key = scanner.key()
        held.count(MAX_HELD_VALUES // MAX_COLUMNS, len(key))  # which bounds the number of columns too
        if scanner.take("{"):
            columns[key] = {scanner.key(): held.read() for _ in scanner.until("}")}
        elif not scanner.take("["):
            if plain_name(key) in known and rows_key is None:
                return
            columns[key] = held.read()
        elif scanner.peek() != "{":
            columns[key] = [held.read() for _ in scanner.until("]")]
        elif plain_name(key) in known and rows_key is None:
            return  # these are the turns of one chat
        else:
            items = scanner.until("]")
            next(items)
            line, (first, source) = scanner.line, scanner.value()
            if plain_name(key) in known or not any(plain_name(name) in known for name in first):
                columns[key] = len([held.read() for _ in items])
                continue
            if rows_key is not None:
                raise ReadError(line, f"both {excerpt(rows_key)} and {excerpt(key)} hold rows. Save each as a file")
            rows_key = key
            yield find_damage(line, source) or (line, as_row(first, source))
            yield from (scanner.row() for _ in items)
    by_column = [] if rows_key is not None else _column_rows(columns)
    yield from map(_checked_row, by_column)
    if rows_key is not None or by_column:
        yield from _values(scanner, False)
