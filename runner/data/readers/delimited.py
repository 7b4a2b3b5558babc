"""CSV and TSV. Every cell is text, but for one that spells out chat turns."""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from runner.core.errors import ReadError, RowError
from runner.core.json_values import TOO_DEEP, too_deep
from runner.core.wording import counted, excerpt
from runner.data.readers.decoding import SAMPLE_BYTES, find_damage
from runner.data.readers.text import FENCE, lines
from runner.data.records import (
    MAX_COLUMNS,
    MAX_ROW_SIZE,
    MAX_VALUES,
    TOO_LARGE,
    TOO_MANY_VALUES,
    Record,
    Tally,
    plain_name,
)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"
HEADER_WITHIN = 30
_TURNS = re.compile(r"""\s*+\[?\s*+\{\s*["'](role|content|from|value)["']\s*:""")
_SPEAKER_KEY = re.compile(r"""["'](role|from)["']\s*:""")
_STRING_OR_SPACE = re.compile(r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?|\s+""", re.DOTALL)


@dataclass(frozen=True)
class _Header:
    delimiter: str
    index: int
    spaced: bool  # a space follows every delimiter


def header_score(names: set[str], known: Collection[str], widest_above: int) -> tuple[int, int]:
    """Return how much a row with these plain names looks like the header. A higher score is likelier.

    Known column names count first, and otherwise the width of the first row that has several cells.
    """
    hits = len(names.intersection(known))
    # A title is narrower than the header. Otherwise a lone known word is more likely data than a name.
    if hits <= 1 and len(names) <= widest_above:
        return 0, 0
    if hits or widest_above > 1:
        return hits, 0
    return 0, len(names)


def is_repeated_header(cells: list[str], names: list[str]) -> bool:
    """True if a row repeats the header, as it does in files that were joined end to end."""
    return len(names) > 1 and [cell.strip() for cell in cells[: len(names)]] == names


def _find_header(sample: str, known: Collection[str]) -> _Header:
    """Return the row and delimiter that give the most known column names, or else the most columns."""
    best = _Header(",", 0, False)
    best_score = (0, 0)
    for delimiter in _DELIMITERS:
        rows = list(islice(csv.reader(io.StringIO(sample, newline=None), delimiter=delimiter), HEADER_WITHIN))
        widest_above = 0
        for index, row in enumerate(rows):
            names = {plain_name(cell.strip(' "')) for cell in row if len(cell) < 200} - {""}
            score = header_score(names, known, widest_above)
            if score > best_score:
                best_score = score
                if len(row) > 1:
                    below = [cells for cells in rows[index:-1] or [row] if "".join(cells).strip()]
                    best = _Header(delimiter, index, _is_spaced(row, below))
                else:
                    best = _Header(_NO_DELIMITER, index, False)
            widest_above = max(widest_above, sum(bool(cell.strip()) for cell in row))
    return best


def _is_spaced(header: list[str], rows: list[list[str]]) -> bool:
    """A completion may well start with a space, so the header and most rows must agree."""
    spaced = [all(cell.startswith(" ") for cell in cells[1:] if cell) for cells in rows]
    by_header = header[0] == header[0].strip() and all(cell.startswith(" ") for cell in header[1:] if cell)
    return by_header and 2 * sum(spaced) > len(spaced)


def _quotes_nothing(sample: str, header: _Header) -> bool:
    """Many programs write TSV without quoting. That shows as quotes that cannot be quoting, in lines of one width."""
    if header.delimiter != "\t":
        return False
    whole = list(io.StringIO(sample, newline=None))[header.index :]
    if len(whole) > 1 and len(sample) > SAMPLE_BYTES // 8:
        del whole[-1]  # The sample may end inside it.
    if len({line.count("\t") for line in whole if line.strip()}) > 1 or (whole and '"' in whole[0]):
        return False
    unread = iter([*whole, ""])
    try:
        list(csv.reader(unread, delimiter="\t", strict=True))
    except csv.Error:
        # If the reader ran out of lines, a quote is still open, and may close beyond the sample.
        return next(unread, None) is not None
    return False


def _is_turn(value: Any) -> bool:
    """An answer may be JSON with a key such as "from", so a turn needs a speaker and something said."""
    said = {"content", "value", "tool_calls", "function_call"}
    return isinstance(value, dict) and ("role" in value or "from" in value) and not said.isdisjoint(value)


def cell_value(text: str) -> Any:
    """The chat turns that a text spells out, or else the text."""
    if _TURNS.match(text) and _SPEAKER_KEY.search(text):
        # Python's parser takes hundreds of bytes for each token, so they are counted first.
        if len(text) > MAX_VALUES and len(_STRING_OR_SPACE.sub("_", text, MAX_VALUES)) > MAX_VALUES:
            raise RowError(TOO_MANY_VALUES)
        # The second reads the Python spelling that pandas writes.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(text)
                turns = value if isinstance(value, list) else [value]
                if any(map(_is_turn, turns)):
                    return value
                return text
        raise RowError(f"the cell {excerpt(text)} starts like chat turns but is not valid JSON. Correct it")
    return text


def table_row(names: list[str], cells: list[str], delimiter: str = ",") -> dict[str, Any] | RowError:
    if any(cell.strip() for cell in cells[len(names) :]):
        return RowError(
            f"it has {len(cells)} cells but the header has {len(names)}. "
            f"Put double quotes around text that contains {delimiter!r}"
        )
    try:
        row = {name: cell_value(cells[i]) if i < len(cells) else None for i, name in enumerate(names) if name}
    except RowError as error:
        return error
    return RowError(TOO_DEEP) if too_deep(row) else row


def read_table(
    text: IO[str], sample: str, known: Collection[str], encoding_key: str | None, tally: Tally
) -> Iterator[Record]:
    """Yield each row below the header after its line. `sample` is the start of the text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    header = _find_header(sample.lstrip("\ufeff"), known)
    line, row_size = 1, 0

    def measured() -> Iterator[str]:
        nonlocal row_size
        for each in lines(text):
            # A row of one line can be skipped, whatever its size. Where a longer one ends is unknown.
            if row_size and row_size + len(each) > MAX_ROW_SIZE:
                raise ReadError(line, f"{TOO_LARGE}, or close its quotes")
            row_size += len(each)
            yield each

    source = measured()
    above = csv.reader(source, delimiter=header.delimiter)
    if titles := sum(bool("".join(cells).strip()) for cells in islice(above, header.index)):
        tally.remark(f"Skipped {counted(titles, 'line')} above the header.")
    if header.spaced:
        tally.remark("Spaces after a delimiter are ignored, as the header has them too; quotes would keep them.")
    if is_bare := _quotes_nothing(sample.lstrip("\ufeff"), header):
        tally.remark("Quotes are read as text, as the file does not use them to enclose cells.")
    reader = csv.reader(
        source,
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
        strict=True,
    )
    names: list[str] = []
    while True:
        line, row_size = above.line_num + reader.line_num + 1, 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f'its quotes do not pair up ({error}). Quote the whole cell, and write a quote inside it as ""'
            cause = TOO_LARGE if row_size > MAX_ROW_SIZE else cause
            if not names or above.line_num + reader.line_num > line:
                # An open quote swallowed later lines, so where the next row starts is unknown.
                raise ReadError(line, cause) from None
            yield line, RowError(cause)
            continue
        if row_size > MAX_ROW_SIZE and names:  # `lines` has cut it short
            yield line, RowError(TOO_LARGE)
            continue
        joined = "".join(cells)
        if not joined.strip("\x1a \t\n\xa0") or (len(cells) == 1 < len(names) and FENCE.fullmatch(joined)):
            continue
        if not names:
            names = column_names(cells, line, encoding_key)
        elif is_repeated_header(cells, names):
            tally.remark("Skipped a repeat of the header.")
        else:
            yield find_damage(line, joined, encoding_key) or (line, table_row(names, cells, header.delimiter))


def column_names(cells: list[str], line: int, encoding_key: str | None) -> list[str]:
    """Return the names in a header's cells. Raises ReadError."""
    if damage := find_damage(line, "".join(cells), encoding_key):
        raise ReadError(line, str(damage[1]))
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    if len(names) > MAX_COLUMNS:
        raise ReadError(line, f"the header has more than {MAX_COLUMNS:,} columns. Remove those that are not needed")
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ReadError(line, f"the header names the column {excerpt(name)} twice. Rename one")
    return names
