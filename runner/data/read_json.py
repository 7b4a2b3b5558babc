"""JSON Lines, JSON arrays and objects that follow one another, a row at a time."""

import json
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

from runner.data.decoding import FENCE, damage, lines
from runner.data.records import (
    MAX_DEPTH,
    MAX_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    Number,
    ReadError,
    Record,
    RowError,
    excerpt,
    plain_name,
)

_CHUNK = 2**16
_FILLER = re.compile(rf"(?:[\s,\ufeff]|{FENCE.pattern})*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(key for key, value in pairs if fields.pop(key, pairs) is pairs)
        raise RowError(f"the key {excerpt(repeated)} appears twice. Keep one")
    return fields


# strict=False lets a typed tab or line break stand inside a string.
_DECODER = json.JSONDecoder(parse_float=Number.parse, object_pairs_hook=_without_repeats, strict=False)


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for children in nested for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def read_json(text: IO[str], sample: str, known: Collection[str]) -> Iterator[Record]:
    """The content decides the form, as .json and .jsonl are both used for all of them."""
    start = re.sub(rf"\A{_FILLER.pattern}", "", sample)
    is_array = re.match(r"\[\s*(\{|\]\s*$)", start) is not None
    first, *rest = start.splitlines()[:2] or [""]
    spans_lines = first.rstrip().endswith(("{", "[", ",")) and not first.rstrip().endswith("},")
    is_indented = spans_lines and not (rest and rest[0].startswith("{"))
    for index, (line, row) in enumerate(_values(text, is_array) if is_array or is_indented else _lines(text)):
        if index == 0 and not is_array and (wrapped := _wrapped_rows(row, known) or _column_rows(row)):
            yield from ((line, inner) for inner in wrapped)
        else:
            yield line, row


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


def _as_row(value: Any, source: str) -> dict[str, Any] | RowError:
    if not isinstance(value, dict):
        return RowError(f'expected a JSON object such as {{"prompt": ...}}, found {excerpt(source.strip())}')
    if source.count("[") + source.count("{") > MAX_DEPTH and too_deep(value):
        return RowError(TOO_DEEP)
    return value


def _syntax(error: ValueError) -> str:
    cause = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return f"it is not valid JSON ({cause}). Correct it"


def _lines(text: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(lines(text), start=1):
        if error := damage(line):
            yield number, error
        elif (source := line.strip().removesuffix(",").removesuffix("\x1a")) and not FENCE.fullmatch(source):
            row: dict[str, Any] | RowError
            try:
                row = _as_row(_DECODER.decode(source), source)
            except RowError as error:
                row = error
            except RecursionError:
                row = RowError(TOO_DEEP)
            except ValueError as error:
                row = RowError(_syntax(error))
            yield number, row


def _values(text: IO[str], is_array: bool) -> Iterator[Record]:
    buffer, position, line, ended = "", 0, 1, False
    inside = False  # between an array's brackets
    while True:
        filler = _FILLER.match(buffer, position)
        assert filler is not None
        line, position = line + filler[0].count("\n"), filler.end()
        if position == len(buffer) and ended:
            if inside:
                raise ReadError(line, "the file ends before the array's closing ], so it may be cut short. Restore it")
            return
        if is_array and buffer.startswith("]" if inside else "[", position):
            inside, position = not inside, position + 1
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, position)
        except RecursionError:
            raise ReadError(line, TOO_DEEP) from None
        except RowError as error:
            raise ReadError(line, str(error)) from None
        except ValueError as error:
            # An error far from the buffer's end is in the file; one near it may be a row not yet read in full.
            at = error.pos if isinstance(error, json.JSONDecodeError) else position
            if ended or (at < len(buffer) - 16 and "Unterminated string" not in str(error)):
                raise ReadError(line + buffer.count("\n", position, at), _syntax(error)) from None
            if len(buffer) - position > MAX_ROW_SIZE:
                raise ReadError(line, TOO_LARGE) from None
            more = text.read(max(_CHUNK, len(buffer) - position))
            buffer, position, ended = buffer[position:] + more, 0, not more
            continue
        source = buffer[position:end]
        yield line, damage(source) or _as_row(value, source)
        line, position = line + source.count("\n"), end
