"""Excel workbooks. Every cell is text, as in a CSV file that was saved from the sheet."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime, time
from typing import IO, Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape

from runner.core.errors import ReadError, RowError
from runner.core.wording import counted, excerpt
from runner.data.readers.decoding import find_damage
from runner.data.readers.delimited import HEADER_WITHIN, column_names, header_score, is_repeated_header, table_row
from runner.data.readers.text import BlankLimit
from runner.data.readers.workbook_limits import Extent, WorkbookTooLarge, measure_workbook
from runner.data.records import MAX_ROW_SIZE, Oversized, Record, Tally, plain_name

MAX_AREA = 50_000_000  # cells, from A1 to the last row and the last column that hold a value
_LONGEST_NAME = 200


@dataclass(frozen=True)
class _Sheet:
    worksheet: Any
    extent: Extent

    @property
    def title(self) -> str:
        return str(self.worksheet.title)

    def rows(self, last: int | None = None) -> Iterator[tuple[int, list[Any]]]:
        """Yield the number and the filled cells of each row that has any, up to the row `last`."""
        if not self.extent.rows:
            return
        # The measured extent replaces the stored one, which may be too small or take in a million formatted rows.
        last = min(last or self.extent.rows, self.extent.rows)
        for number, row in enumerate(self.worksheet.iter_rows(max_row=last, max_col=self.extent.columns), start=1):
            if filled := [cell for cell in row if cell.value is not None]:
                yield number, filled


def read_sheet(binary: IO[bytes], wanted: str | None, known: Collection[str], tally: Tally) -> Iterator[Record]:
    """`wanted` names the sheet. Without it, the workbook must have one table, or one that is called train."""
    try:
        sheets = _open(binary)
        sheet = _choose(sheets, wanted, known)
        if len(sheets) > 1:
            tally.remark(f"Of its {len(sheets)} sheets, {excerpt(sheet.title)} is read.")
        if sheet.extent.rows * sheet.extent.columns > MAX_AREA:
            raise ReadError(
                sheet.extent.rows,
                f"the sheet has values as far as this row and column {sheet.extent.columns:,}, which spans more "
                f"than {MAX_AREA:,} cells. Empty the cells that lie outside of the table",
            )
        yield from _rows(sheet, known, tally)
    except WorkbookTooLarge as error:
        raise ReadError(error.row, f"{error}. Remove what is too large, or save the table as CSV") from None
    # SyntaxError is the base of the XML parsers' errors. openpyxl raises the others on XML that it does not expect.
    except (zipfile.BadZipFile, LookupError, SyntaxError, TypeError, RuntimeError) as error:
        raise ValueError(f"it is no .xlsx workbook, or has a password ({error})") from None


def _open(binary: IO[bytes]) -> list[_Sheet]:
    extents = measure_workbook(binary)
    # It warns of styles and extensions that it would not write back.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        reader = ExcelReader(binary, read_only=True, data_only=True, keep_links=False)
        reader.read()
        parts = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
    return [_Sheet(worksheet, extents[parts[worksheet.title]]) for worksheet in reader.wb.worksheets]


def _choose(sheets: list[_Sheet], wanted: str | None, known: Collection[str]) -> _Sheet:
    if named := [sheet for sheet in sheets if plain_name(sheet.title) == plain_name(wanted or "train")]:
        return named[0]
    headers = [(sheet, _header(sheet, known)[1]) for sheet in sheets if sheet.worksheet.sheet_state == "visible"]
    tables = [sheet for sheet, (hits, _) in headers if hits] or [sheet for sheet, (_, width) in headers if width]
    if wanted is None and len(tables) <= 1:
        return (tables or sheets)[0]
    cause = "several of its sheets hold a table" if wanted is None else f"it has no sheet {excerpt(wanted)}"
    titles = ", ".join(excerpt(sheet.title) for sheet in (tables if wanted is None else sheets))
    raise ReadError(1, f"{cause}. Name one of {titles} with data.split")


def _header(sheet: _Sheet, known: Collection[str]) -> tuple[int, tuple[int, int]]:
    """Return the row with the most known column names, or else the first of several cells, and its score."""
    best = 1
    best_score = (0, 0)
    widest_above = 0
    for number, row in sheet.rows(HEADER_WITHIN):
        names = {plain_name(str(cell.value)[:_LONGEST_NAME]) for cell in row} - {""}
        score = header_score(names, known, widest_above)
        if score > best_score:
            best = number
            best_score = score
        widest_above = max(widest_above, len(names))
    return best, best_score


def _rows(sheet: _Sheet, known: Collection[str], tally: Tally) -> Iterator[Record]:
    header, titles, blanks = _header(sheet, known)[0], 0, BlankLimit()
    names: list[str] = []
    for number, row in sheet.rows():
        # Many cells can share one long text, so their size is added up before any is copied.
        size = sum(len(cell.value) for cell in row if isinstance(cell.value, str))
        if size > MAX_ROW_SIZE:
            yield number, Oversized()
            continue
        cells = [""] * max(row[-1].column, len(names))
        for cell in row:
            cells[cell.column - 1] = _text(cell.value)
        joined = "".join(cells)
        if not joined.strip():
            blanks.add_blank(number, size)
            continue
        blanks.add_row()
        if number < header:
            titles += 1
        elif not names:
            names = column_names(cells, number, encoding_key=None)
            if titles:
                tally.remark(f"Skipped {counted(titles, 'row')} above the header.")
        elif is_repeated_header(cells, names):
            tally.remark("Skipped a repeat of the header.")
        elif failed := next((cell for cell in row if cell.data_type == "e" and cell.column <= len(names)), None):
            yield number, RowError(f"the cell {failed.coordinate} holds the error {failed.value}. Correct it")
        elif "".join(cells[len(names) :]).strip():
            yield number, RowError("it has a cell in a column without a header. Name the column, or empty it")
        elif damage := find_damage(number, joined, encoding_key=None):
            yield number, damage[1]
        else:
            if any(cell.data_type in "nd" and cell.number_format != "General" for cell in row):
                tally.remark(
                    "Numbers and dates are read by value, as 0.5 for 50%. Store them as text to keep their look."
                )
            yield number, table_row(names, cells)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # as many digits as Excel shows
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)
