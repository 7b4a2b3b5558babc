"""Reads the rows of a JSON file, whichever of its forms it takes.

The forms are JSON Lines, an array of rows, indented rows that follow one another, an object around a list of rows, and
an object that holds the table by column. The content decides, as .json and .jsonl are both used for all of them.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from runner.core.errors import ReadError, RowError, excerpt
from runner.core.json_values import TOO_DEEP
from runner.data.readers.decoding import find_damage
from runner.data.readers.json_decoding import (
    DECODER,
    FILLER,
    Decoded,
    EndlessValue,
    JsonStream,
    as_row,
    count_values,
    format_syntax_error,
    has_too_many_values,
)
from runner.data.readers.text import FENCE, bounded_lines
from runner.data.records import MAX_COLUMNS, MAX_ROW_SIZE, TOO_MANY_VALUES, Oversized, Record, normalize_name

# A file that is saved by column has to be held in memory whole.
MAX_HELD_VALUES = 1_500_000
MAX_HELD_SIZE = 128 * 2**20

Reopener = Callable[[], AbstractContextManager[IO[str]]]


class TooLargeToHold(ReadError):
    """A JSON object has more data outside its list of rows than may be held in memory."""


def read_json(
    text: IO[str],
    sample: str,
    known: Collection[str],
    encoding_key: str | None,
    reopen: Reopener,
    skipped_rows: int = 0,
) -> Iterator[Record]:
    """Yield (line number, row or RowError) for each row of a JSON file.

    `sample` is the start of the text, and `reopen` opens the file again from its start.
    """
    start = re.sub(rf"\A(?:{FILLER.pattern})*+", "", sample)
    if re.match(r"\[\s*(\{|\]\s*$)", start):
        yield from _read_arrays(JsonStream(text, encoding_key))
        return
    if _is_indented(start):
        records = _read_remaining_values(JsonStream(text, encoding_key))
    else:
        records = _read_json_lines(text, encoding_key, skipped_rows)

    # The first object may be no row, but hold all of them.
    endless = None
    try:
        line, first = next(records)
    except StopIteration:
        return
    except EndlessValue as error:
        endless = error
        line, first = error.line, Oversized()

    if isinstance(first, Oversized):
        with reopen() as again:
            inner_records = _LargeObject(JsonStream(again, encoding_key), known).records_if_any()
            if inner_records is not None:
                yield from inner_records
                return
    if endless is not None:
        raise endless
    rows = list(_unwrap_rows(first, known))
    if rows != [first]:
        # An object that the next one resembles is a row with a list in it, and no wrapper.
        following = list(islice(records, 1))
        records = chain(following, records)
        if following and _have_a_common_key(first, following[0][1]):
            rows = [first]
    for row in rows:
        yield line, row
    yield from records


def _have_a_common_key(row: dict[str, Any] | RowError, other: dict[str, Any] | RowError) -> bool:
    """True if both rows were readable, and a column of one is also a column of the other."""
    return isinstance(row, dict) and isinstance(other, dict) and not row.keys().isdisjoint(other)


def _is_indented(start: str) -> bool:
    """True if the first value of a text that starts like this goes on in the next line."""
    first_line, second_line = [*start.splitlines()[:2], "", ""][:2]
    first_line = first_line.rstrip()
    is_open = first_line.endswith(("{", "[", ",")) and not first_line.endswith("},")
    return is_open and not second_line.startswith("{")


def _read_json_lines(text: IO[str], encoding_key: str | None, skipped_rows: int) -> Iterator[Record]:
    """Yield the records of a JSON Lines file. The first `skipped_rows` may be yielded as {}, without parsing."""
    count = 0
    for number, line in enumerate(bounded_lines(text), start=1):
        row: dict[str, Any] | RowError | None
        if 1 < count < skipped_rows and line.startswith("{"):  # the first two tell whether one holds all the others
            row = {}
        elif line.isspace() and len(line) <= MAX_ROW_SIZE:
            continue
        else:
            row = _parse_json_line(line, encoding_key)
        if row is not None:
            count += 1
            yield number, row


def _parse_json_line(line: str, encoding_key: str | None) -> dict[str, Any] | RowError | None:
    """Parse one line into a row. Return a RowError if it is malformed, and None if it is blank or a code fence."""
    damage = find_damage(1, line, encoding_key)
    if damage:
        return damage[1]
    if has_too_many_values(line):
        return Oversized(TOO_MANY_VALUES)
    source = line.strip().removesuffix(",").removesuffix("\x1a")
    if not source or FENCE.fullmatch(source):
        return None
    try:
        return as_row(DECODER.decode(source), source)
    except RowError as error:
        return error
    except RecursionError:
        return RowError(TOO_DEEP)
    except ValueError as error:
        return RowError(format_syntax_error(error))


def _read_arrays(stream: JsonStream) -> Iterator[Record]:
    """Yield the rows of an array, and of any further arrays or rows that were appended to the file."""
    while stream.peek():
        if stream.take("["):
            for item in stream.items():
                yield _to_record(item, stream.encoding_key)
        else:
            yield _to_record(stream.decode(), stream.encoding_key)


def _read_remaining_values(stream: JsonStream) -> Iterator[Record]:
    """Yield a record for each top-level value that is left in the stream."""
    while stream.peek():
        yield _to_record(stream.decode(), stream.encoding_key)


def _to_record(decoded: Decoded, encoding_key: str | None) -> Record:
    """Return (line number, row) for a decoded value, or (line number, RowError) if it cannot be a row."""
    if has_too_many_values(decoded.source):
        return decoded.line, Oversized(TOO_MANY_VALUES)
    damage = find_damage(decoded.line, decoded.source, encoding_key)
    if damage:
        return damage
    return decoded.line, as_row(decoded.value, decoded.source)


def _unwrap_rows(first: dict[str, Any] | RowError, known: Collection[str]) -> Iterable[dict[str, Any] | RowError]:
    """Return the rows that a file's first object holds, in a list or by column, or else the object itself."""
    if isinstance(first, RowError):
        return [first]
    return _wrapped_rows(first, known) or _columns_to_rows(first) or [first]


def _has_known_name(names: Iterable[str], known: Collection[str]) -> bool:
    """True if any of `names`, once normalized, is among the `known` column names."""
    return any(normalize_name(name) in known for name in names)


def _wrapped_rows(outer: dict[str, Any], known: Collection[str]) -> list[dict[str, Any]]:
    """Return the rows of an object such as {"data": [...]}, or [] for any other object."""
    if _has_known_name(outer, known):
        return []
    lists = [value for value in outer.values() if _is_list_of_objects(value)]
    if len(lists) == 1 and _has_known_name(lists[0][0], known):
        return list(lists[0])
    return []


def _is_list_of_objects(value: Any) -> bool:
    """True for a list that holds objects and nothing else."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _columns_to_rows(outer: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of an object that is saved by column, or [] for any other object.

    It looks like {"prompt": ["a", "b"]}, or like {"prompt": {"0": "a", "1": "b"}} if pandas wrote it.
    """
    columns: dict[str, dict[Any, Any]] = {}
    for name, cells in outer.items():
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


class _DamagedCell(NamedTuple):
    """A placeholder for a cell that could not be decoded, which is reported when its row is assembled."""

    line: int
    error: RowError


class _LargeObject:
    """Reads a JSON object too large to be one row: either a wrapper around a list of rows, or a table by column."""

    def __init__(self, stream: JsonStream, known: Collection[str]) -> None:
        self._stream = stream
        self._known = known
        self._held_values = 0
        self._held_size = 0

    def records_if_any(self) -> Iterator[Record] | None:
        """Return the file's records, or None if the object holds no rows, and so is one row that is too large."""
        records = self._records()
        try:
            first = next(records)
        except TooLargeToHold:
            raise
        except (StopIteration, ReadError):
            return None
        return chain([first], records)

    def _records(self) -> Iterator[Record]:
        """Yield the rows that the object holds, followed by any rows after it."""
        stream = self._stream
        if not stream.take("{"):
            return
        columns: dict[str, Any] = {}
        rows_key = None  # the key of the list of rows, once that has been met
        for key in stream.keys():  # noqa: SIM118 - the stream is no dict
            self._count_held(MAX_HELD_VALUES // MAX_COLUMNS, len(key))  # which bounds the number of columns too
            is_known = normalize_name(key) in self._known
            if stream.take("{"):
                columns[key] = {index: self._load_value(stream.decode()) for index in stream.keys()}  # noqa: SIM118
                continue
            is_list = stream.take("[")
            if is_list and stream.peek() != "{":
                columns[key] = [self._load_value(item) for item in stream.items()]
                continue
            if is_known and rows_key is None:
                return  # this is the cell of one row, such as its text or the turns of its chat
            if not is_list:
                columns[key] = self._load_value(stream.decode())
                continue

            items = stream.items()
            first = next(items)
            if is_known or not _has_known_name(first.value, self._known):
                for item in items:
                    self._load_value(item)
                columns[key] = None  # a list of objects is no column
                continue
            if rows_key is not None:
                cause = f"both {excerpt(rows_key)} and {excerpt(key)} hold rows. Save each as a file"
                raise ReadError(first.line, cause)
            rows_key = key
            for item in chain([first], items):
                yield _to_record(item, stream.encoding_key)

        if rows_key is None:
            rows = _columns_to_rows(columns)
            if not rows:
                return
            yield from map(self._cells_to_record, rows)
        yield from _read_remaining_values(stream)

    def _load_value(self, decoded: Decoded) -> Any:
        """Count a value against the limits on memory, and return it, or a `_DamagedCell` if its text is damaged."""
        values = 1
        if isinstance(decoded.value, list | dict):
            values += count_values(decoded.source)
        self._count_held(values, len(decoded.source))
        if not decoded.source.isascii():
            damage = find_damage(decoded.line, decoded.source, self._stream.encoding_key)
            if damage:
                return _DamagedCell(*damage)
        return decoded.value

    def _count_held(self, values: int, size: int) -> None:
        """Add to the number of values and characters held in memory. Raise TooLargeToHold if either is too high."""
        self._held_values += values
        self._held_size += size
        if self._held_values > MAX_HELD_VALUES or self._held_size > MAX_HELD_SIZE:
            raise TooLargeToHold(
                self._stream.line,
                f"one object holds more than {MAX_HELD_VALUES:,} values or {MAX_HELD_SIZE // 2**20} MiB that are not "
                "in a list of rows. Save the data as JSON Lines, with a row on each line",
            )

    def _cells_to_record(self, row: dict[str, Any]) -> Record:
        """Return the record for a row assembled from columns: the row, or the error of its first damaged cell."""
        for cell in row.values():
            if isinstance(cell, _DamagedCell):
                return cell.line, cell.error
        source = json.dumps(row, ensure_ascii=False)
        damage = find_damage(1, source, self._stream.encoding_key)
        if damage:
            return damage
        return 1, as_row(row, source)
