"""JSON Lines, JSON arrays and objects that follow one another, a row at a time."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain
from typing import IO, Any

from runner.data.decoding import FENCE, damage, lines
from runner.data.json_scanner import DECODER, FILLER, NoEnd, Scanner, as_row, syntax_message
from runner.data.records import (
    TOO_DEEP,
    Oversized,
    ReadError,
    Record,
    RowError,
    excerpt,
    plain_name,
)


def read_json(
    text: IO[str],
    sample: str,
    known: Collection[str],
    reopen: Callable[[], AbstractContextManager[IO[str]]],
    unneeded: int = 0,
) -> Iterator[Record]:
    """Each row after its line. The content decides the form, as .json and .jsonl are both used for all of them."""
    start = re.sub(rf"\A{FILLER.pattern}", "", sample)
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
                inner, first_row = _large_object(Scanner(again), known), None
                with suppress(ReadError):  # then it is one row, and too large
                    first_row = next(inner, None)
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
        row = {} if 0 < rows < unneeded and line.startswith("{") else _line(line)
        if row is not None:
            rows += 1
            yield number, row


def _line(line: str) -> dict[str, Any] | RowError | None:
    if error := damage(line):
        return error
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


def _large_object(scanner: Scanner, known: Collection[str]) -> Iterator[Record]:
    """The rows of an object that is too large to be a row, around a list of them or by column."""
    columns: dict[str, Any] = {}
    rows_key = None
    for _ in scanner.until("}") if scanner.take("{") else ():
        key = scanner.key()
        if scanner.take("{"):
            columns[key] = {scanner.key(): scanner.value()[0] for _ in scanner.until("}")}
        elif not scanner.take("["):
            if plain_name(key) in known and rows_key is None:
                return
            columns[key] = scanner.value()[0]
        elif scanner.peek() != "{" or plain_name(key) in known:
            columns[key] = [scanner.value()[0] for _ in scanner.until("]")]
        else:
            records = (scanner.row() for _ in scanner.until("]"))
            line, first = next(records)
            if isinstance(first, RowError) or not any(plain_name(name) in known for name in first):
                columns[key] = sum(1 for _ in records)
                continue
            if rows_key is not None:
                raise ReadError(line, f"both {excerpt(rows_key)} and {excerpt(key)} hold rows. Save each as a file")
            rows_key = key
            yield from chain([(line, first)], records)
    by_column = [] if rows_key is not None else _column_rows(columns)
    for row in by_column:
        yield 1, damage(source := json.dumps(row, ensure_ascii=False)) or as_row(row, source)
    if rows_key is not None or by_column:
        yield from _values(scanner, False)
