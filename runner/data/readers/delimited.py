"""Reads CSV and TSV files. Every cell is text, except one that spells out chat turns.

The delimiter, the header's row and the use of quotes are detected from a sample of the file's start. The Excel reader
shares the functions that deal with a header and a row of cells.
"""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from runner.core.errors import ReadError, RowError, counted, excerpt
from runner.core.json_values import TOO_DEEP, as_list, is_too_deep
from runner.data.readers.decoding import SAMPLE_BYTES, find_damage
from runner.data.readers.text import FENCE, bounded_lines
from runner.data.records import (
    MAX_COLUMNS,
    MAX_ROW_SIZE,
    MAX_VALUES,
    TOO_LARGE,
    TOO_MANY_VALUES,
    Record,
    Tally,
    normalize_name,
)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for a file of one column; no text has this character
HEADER_WITHIN = 30  # rows from the top
_BLANK = "\x1a \t\n\xa0"  # with the end-of-file mark of DOS
_TURNS = re.compile(r"""\s*+\[?\s*+\{\s*["'](role|content|from|value)["']\s*:""")
_SPEAKER_KEY = re.compile(r"""["'](role|from)["']\s*:""")
_STRING_OR_SPACE = re.compile(r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?|\s+""", re.DOTALL)


@dataclass(frozen=True)
class _Header:
    """Where a table's header is, and how its cells are separated."""

    delimiter: str
    index: int  # the number of rows above it
    spaced: bool  # a space follows every delimiter


class _MeasuredLines:
    """A text's lines for `csv.reader`, with the line number and the size of the row that is being read."""

    def __init__(self, text: IO[str]) -> None:
        self._lines = bounded_lines(text)
        self._count = 0
        self.row_line = 1
        self.row_size = 0

    def start_row(self) -> None:
        """Reset the row's line number and size, as the next line starts a new row."""
        self.row_line = self._count + 1
        self.row_size = 0

    @property
    def row_spans_lines(self) -> bool:
        """True if more than one line has been read for this row."""
        return self._count > self.row_line

    def __iter__(self) -> Iterator[str]:
        """Yield the lines that no reader has taken yet."""
        for line in self._lines:
            # A row of one line can be skipped, whatever its size. Where a longer one ends is unknown.
            if self.row_size and self.row_size + len(line) > MAX_ROW_SIZE:
                raise ReadError(self.row_line, f"{TOO_LARGE}, or close its quotes")
            self.row_size += len(line)
            self._count += 1
            yield line


def read_table(
    text: IO[str], sample: str, known: Collection[str], encoding_key: str | None, tally: Tally
) -> Iterator[Record]:
    """Yield (line number, row or RowError) for each row below the header of a CSV or TSV file.

    `sample` is the start of the text, and `known` holds the column names by which a header is recognised.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    sample = sample.lstrip("\ufeff")
    header = _find_header(sample, known)
    source = _MeasuredLines(text)
    reader = _reader_from_header(source, sample, header, tally)

    names: list[str] = []  # empty until the header is read
    while True:
        source.start_row()
        line = source.row_line
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f'its quotes do not pair up ({error}). Quote the whole cell, and write a quote inside it as ""'
            if source.row_size > MAX_ROW_SIZE:
                cause = TOO_LARGE
            if not names or source.row_spans_lines:
                # An open quote swallowed later lines, so where the next row starts is unknown.
                raise ReadError(line, cause) from None
            yield line, RowError(cause)
            continue
        if source.row_size > MAX_ROW_SIZE and names:  # `bounded_lines` has cut it short
            yield line, RowError(TOO_LARGE)
            continue

        joined = "".join(cells)
        is_code_fence = len(cells) == 1 and len(names) > 1 and FENCE.fullmatch(joined)
        if is_code_fence or not joined.strip(_BLANK):
            continue
        if not names:
            names = parse_header(cells, line, encoding_key)
        elif is_repeated_header(cells, names):
            tally.remark("Skipped a repeat of the header.")
        elif damage := find_damage(line, joined, encoding_key):
            yield damage
        else:
            yield line, parse_table_row(names, cells, header.delimiter)


def _reader_from_header(source: Iterable[str], sample: str, header: _Header, tally: Tally) -> Iterator[list[str]]:
    """Skip the rows above the header, and return a reader of the rest in the file's dialect."""
    above = islice(csv.reader(source, delimiter=header.delimiter), header.index)
    titles = sum(1 for cells in above if "".join(cells).strip())
    if titles:
        tally.remark(f"Skipped {counted(titles, 'line')} above the header.")
    if header.spaced:
        tally.remark("Spaces after a delimiter are ignored, as the header has them too; quotes would keep them.")

    is_unquoted = _is_unquoted_tsv(sample, header)
    if is_unquoted:
        tally.remark("Quotes are read as text, as the file does not use them to enclose cells.")
    return csv.reader(
        source,
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )


def _find_header(sample: str, known: Collection[str]) -> _Header:
    """Return the row and delimiter that give the most known column names, or else the most columns."""
    best = _Header(",", 0, False)
    best_score = (0, 0)
    for delimiter in _DELIMITERS:
        rows = list(islice(csv.reader(io.StringIO(sample, newline=None), delimiter=delimiter), HEADER_WITHIN))
        widest_above = 0
        for index, row in enumerate(rows):
            names = {normalize_name(cell.strip(' "')) for cell in row if len(cell) < 200} - {""}
            score = header_score(names, known, widest_above)
            if score > best_score:
                best_score = score
                if len(row) > 1:
                    below = [cells for cells in rows[index:-1] or [row] if "".join(cells).strip()]
                    best = _Header(delimiter, index, _has_space_after_delimiters(row, below))
                else:
                    best = _Header(_NO_DELIMITER, index, False)
            widest_above = max(widest_above, sum(bool(cell.strip()) for cell in row))
    return best


def _has_space_after_delimiters(header: list[str], rows: list[list[str]]) -> bool:
    """True if a space follows each delimiter, in the header and in most rows.

    The rows alone would not show it, since a completion may well start with a space.
    """

    def has_spaces(cells: list[str]) -> bool:
        """True if every filled cell but the first starts with a space."""
        return all(cell.startswith(" ") for cell in cells[1:] if cell)

    if header[0] != header[0].strip() or not has_spaces(header):
        return False
    return 2 * sum(map(has_spaces, rows)) > len(rows)


def _is_unquoted_tsv(sample: str, header: _Header) -> bool:
    """True if a TSV file's quotes are plain text, as many programs write them.

    That shows as quotes which cannot be read as quoting, in lines that all have the same number of tabs.
    """
    if header.delimiter != "\t":
        return False
    table_lines = list(io.StringIO(sample, newline=None))[header.index :]
    if len(table_lines) > 1 and len(sample) > SAMPLE_BYTES // 8:
        del table_lines[-1]  # The sample may end inside it.
    widths = {line.count("\t") for line in table_lines if line.strip()}
    if len(widths) > 1 or (table_lines and '"' in table_lines[0]):
        return False

    unread = iter([*table_lines, ""])
    try:
        list(csv.reader(unread, delimiter="\t", strict=True))
    except csv.Error:
        # If the reader ran out of lines, a quote is still open, and may close beyond the sample.
        return next(unread, None) is not None
    return False


def header_score(names: set[str], known: Collection[str], widest_above: int) -> tuple[int, int]:
    """Return how much a row with these normalized names looks like the header. A higher score is likelier.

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


def parse_header(cells: list[str], line: int, encoding_key: str | None) -> list[str]:
    """Return the column names in a header row. Raise ReadError if they are damaged, repeated or too many."""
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


def parse_table_row(names: list[str], cells: list[str], delimiter: str = ",") -> dict[str, Any] | RowError:
    """Return a row's values by column name, or a RowError. Unnamed columns are dropped; missing cells are None."""
    if any(cell.strip() for cell in cells[len(names) :]):
        return RowError(
            f"it has {len(cells)} cells but the header has {len(names)}. "
            f"Put double quotes around text that contains {delimiter!r}"
        )

    try:
        row = {name: parse_cell(cell) for name, cell in zip(names, cells, strict=False) if name}
    except RowError as error:
        return error
    for name in filter(None, names[len(cells) :]):
        row[name] = None
    if is_too_deep(row):
        return RowError(TOO_DEEP)
    return row


def parse_cell(text: str) -> Any:
    """Parse a cell that holds serialized chat turns, and return any other text unchanged. Raises RowError."""
    if not _TURNS.match(text) or not _SPEAKER_KEY.search(text):
        return text
    # Python's parser takes hundreds of bytes for each token, so they are counted first.
    if len(text) > MAX_VALUES and len(_STRING_OR_SPACE.sub("_", text, MAX_VALUES)) > MAX_VALUES:
        raise RowError(TOO_MANY_VALUES)

    # The second reads the Python spelling that pandas writes.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            if any(map(_is_turn, as_list(value))):
                return value
            return text
    raise RowError(f"the cell {excerpt(text)} starts like chat turns but is not valid JSON. Correct it")


def _is_turn(value: Any) -> bool:
    """True for an object with a speaker and content. A speaker is not enough: an answer may be JSON with "from"."""
    said = {"content", "value", "tool_calls", "function_call"}
    return isinstance(value, dict) and ("role" in value or "from" in value) and not said.isdisjoint(value)
