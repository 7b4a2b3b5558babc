"""Reads Excel workbooks. Every cell is text, as in a CSV file that was saved from the sheet."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime, time
from typing import IO, Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape

from runner.core.errors import ReadError, RowError, counted, excerpt
from runner.data.readers.decoding import find_damage
from runner.data.readers.delimited import HEADER_WITHIN, header_score, is_repeated_header, parse_header, parse_table_row
from runner.data.readers.text import BlankLimit
from runner.data.readers.workbook_limits import Extent, WorkbookTooLarge, measure_workbook
from runner.data.records import MAX_ROW_SIZE, Oversized, Record, Tally, normalize_name

MAX_AREA = 50_000_000  # cells, from A1 to the last row and the last column that hold a value
_LONGEST_NAME = 200


@dataclass(frozen=True)
class _Sheet:
    """An openpyxl worksheet, with the part of it that holds values."""

    worksheet: Any
    extent: Extent

    @property
    def title(self) -> str:
        """Return the name on the worksheet's tab."""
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
    """Yield (row number, row or RowError) for each row of the table in one sheet of a workbook.

    `wanted` names the sheet. Without it, the workbook must have one table, or one that is called train.
    """
    try:
        sheets = _open_sheets(binary)
        sheet = _choose_sheet(sheets, wanted, known)
        if len(sheets) > 1:
            tally.remark(f"Of its {len(sheets)} sheets, {excerpt(sheet.title)} is read.")
        if sheet.extent.rows * sheet.extent.columns > MAX_AREA:
            raise ReadError(
                sheet.extent.rows,
                f"the sheet has values as far as this row and column {sheet.extent.columns:,}, which spans more "
                f"than {MAX_AREA:,} cells. Empty the cells that lie outside of the table",
            )
        yield from _read_rows(sheet, known, tally)
    except WorkbookTooLarge as error:
        raise ReadError(error.row, f"{error}. Remove what is too large, or save the table as CSV") from None
    # SyntaxError is the base of the XML parsers' errors. openpyxl raises the others on XML that it does not expect.
    except (zipfile.BadZipFile, LookupError, SyntaxError, TypeError, RuntimeError) as error:
        raise ValueError(f"it is no .xlsx workbook, or has a password ({error})") from None


def _open_sheets(binary: IO[bytes]) -> list[_Sheet]:
    """Open the workbook and return its sheets. Raise WorkbookTooLarge first if it is over a size limit."""
    extents = measure_workbook(binary)
    # It warns of styles and extensions that it would not write back.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        reader = ExcelReader(binary, read_only=True, data_only=True, keep_links=False)
        reader.read()
        parts = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
    return [_Sheet(worksheet, extents[parts[worksheet.title]]) for worksheet in reader.wb.worksheets]


def _choose_sheet(sheets: list[_Sheet], wanted: str | None, known: Collection[str]) -> _Sheet:
    """Return the sheet that `wanted` names. Without a name, return the one called train, or else the only table.

    Raise ReadError if there is no such sheet or there are several tables. With no table, return the first sheet.
    """
    for sheet in sheets:
        if normalize_name(sheet.title) == normalize_name(wanted or "train"):
            return sheet

    with_known_columns = []
    with_any_header = []
    for sheet in sheets:
        if sheet.worksheet.sheet_state == "visible":
            _, (known_names, width) = _find_header(sheet, known)
            if known_names:
                with_known_columns.append(sheet)
            if width:
                with_any_header.append(sheet)
    tables = with_known_columns or with_any_header

    if wanted is not None:
        cause = f"it has no sheet {excerpt(wanted)}"
        choices = sheets
    elif len(tables) > 1:
        cause = "several of its sheets hold a table"
        choices = tables
    elif tables:
        return tables[0]
    else:
        return sheets[0]
    titles = ", ".join(excerpt(sheet.title) for sheet in choices)
    raise ReadError(1, f"{cause}. Name one of {titles} with data.split")


def _find_header(sheet: _Sheet, known: Collection[str]) -> tuple[int, tuple[int, int]]:
    """Return the number and the `header_score` of the row that looks most like the sheet's header."""
    best = 1
    best_score = (0, 0)
    widest_above = 0
    for number, row in sheet.rows(HEADER_WITHIN):
        names = {normalize_name(str(cell.value)[:_LONGEST_NAME]) for cell in row} - {""}
        score = header_score(names, known, widest_above)
        if score > best_score:
            best = number
            best_score = score
        widest_above = max(widest_above, len(names))
    return best, best_score


def _read_rows(sheet: _Sheet, known: Collection[str], tally: Tally) -> Iterator[Record]:
    """Yield (row number, row or RowError) for each row below the sheet's header."""
    header, _ = _find_header(sheet, known)
    titles = 0
    blanks = BlankLimit()
    names: list[str] = []  # empty until the header is read
    for number, row in sheet.rows():
        # Many cells can share one long text, so their size is added up before any is copied.
        size = sum(len(cell.value) for cell in row if isinstance(cell.value, str))
        if size > MAX_ROW_SIZE:
            yield number, Oversized()
            continue

        cells = [""] * max(row[-1].column, len(names))
        for cell in row:
            cells[cell.column - 1] = _cell_text(cell.value)
        if not "".join(cells).strip():
            blanks.add_blank(number, size)
            continue
        blanks.add_row()

        if number < header:
            titles += 1
        elif not names:
            names = parse_header(cells, number, encoding_key=None)
            if titles:
                tally.remark(f"Skipped {counted(titles, 'row')} above the header.")
        elif is_repeated_header(cells, names):
            tally.remark("Skipped a repeat of the header.")
        elif error := _find_error(number, row, cells, len(names)):
            yield number, error
        else:
            if any(cell.data_type in "nd" and cell.number_format != "General" for cell in row):
                tally.remark(
                    "Numbers and dates are read by value, as 0.5 for 50%. Store them as text to keep their look."
                )
            yield number, parse_table_row(names, cells)


def _find_error(number: int, row: list[Any], cells: list[str], width: int) -> RowError | None:
    """Return what is wrong with a row of a table that has `width` columns, or None.

    `row` holds openpyxl's objects for the filled cells, and `cells` the text of every column.
    """
    for cell in row:
        if cell.data_type == "e" and cell.column <= width:
            return RowError(f"the cell {cell.coordinate} holds the error {cell.value}. Correct it")
    if "".join(cells[width:]).strip():
        return RowError("it has a cell in a column without a header. Name the column, or empty it")
    if damage := find_damage(number, "".join(cells), encoding_key=None):
        return damage[1]
    return None


def _cell_text(value: Any) -> str:
    """Return a cell's value as Excel would write it to a CSV file."""
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # as many digits as Excel shows
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if value is None:
        return ""
    return str(value)
