"""Excel workbooks. Every cell is text, as in a CSV file that was saved from the sheet."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from datetime import datetime, time
from itertools import islice
from typing import IO, Any

from runner.data.read_table import HEADER_WITHIN, column_names, table_row
from runner.data.records import ReadError, Record, RowError, Tally, counted, excerpt, plain_name


def read_sheet(binary: IO[bytes], wanted: str | None, known: Collection[str], tally: Tally) -> Iterator[Record]:
    """`wanted` names the sheet. Without it, the workbook must have one table, or one that is called train."""
    import openpyxl

    try:
        # It warns of styles and extensions that it would not write back.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            book = openpyxl.load_workbook(binary, read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs store too small a size, which would cut the table short
        sheet = _choose(book.worksheets, wanted, known)
        if len(book.worksheets) > 1:
            tally.remark(f"Of its {len(book.worksheets)} sheets, {excerpt(sheet.title)} is read.")
        yield from _rows(sheet, known, tally)
    # SyntaxError is the base of the XML parsers' errors.
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"it is no .xlsx workbook, or has a password ({error})") from None


def _choose(sheets: list[Any], wanted: str | None, known: Collection[str]) -> Any:
    if named := [sheet for sheet in sheets if plain_name(sheet.title) == plain_name(wanted or "train")]:
        return named[0]
    headers = [(sheet, _header(sheet, known)[1]) for sheet in sheets if sheet.sheet_state == "visible"]
    tables = [sheet for sheet, (hits, _) in headers if hits] or [sheet for sheet, (_, width) in headers if width]
    if wanted is None and len(tables) <= 1:
        return (tables or sheets)[0]
    cause = "several of its sheets hold a table" if wanted is None else f"it has no sheet {excerpt(wanted)}"
    titles = ", ".join(excerpt(sheet.title) for sheet in (tables if wanted is None else sheets))
    raise ReadError(1, f"{cause}. Name one of {titles} with data.split")


def _header(sheet: Any, known: Collection[str]) -> tuple[int, tuple[int, int]]:
    """The index of the row with the most known column names, or else the first of several cells, and its score."""
    best, best_score, widest_above = 0, (0, 0), 0
    for index, row in enumerate(islice(sheet.iter_rows(values_only=True), HEADER_WITHIN)):
        names = {plain_name(str(value)) for value in row if value is not None} - {""}
        hits = len(names.intersection(known))
        score = (hits, 0 if hits or widest_above > 1 else len(names))
        if (hits > 1 or len(names) > widest_above) and score > best_score:
            best, best_score = index, score
        widest_above = max(widest_above, len(names))
    return best, best_score


def _rows(sheet: Any, known: Collection[str], tally: Tally) -> Iterator[Record]:
    header, titles = _header(sheet, known)[0], 0
    names: list[str] = []
    for index, row in enumerate(sheet.iter_rows()):
        cells = [_text(cell.value) for cell in row]
        if not "".join(cells).strip():
            continue
        if index < header:
            titles += 1
        elif not names:
            names = column_names(cells, index + 1)
            if titles:
                tally.remark(f"Skipped {counted(titles, 'row')} above the header.")
        elif [cell.strip() for cell in cells[: len(names)]] == names and len(names) > 1:
            tally.remark("Skipped a repeat of the header.")
        elif failed := next((cell for cell in row[: len(names)] if cell.data_type == "e"), None):
            yield index + 1, RowError(f"the cell {failed.coordinate} holds the error {failed.value}. Correct it")
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield index + 1, RowError("it has a cell in a column without a header. Name the column, or empty it")
        else:
            if any(
                cell.data_type in "nd" and cell.value is not None and cell.number_format != "General" for cell in row
            ):
                tally.remark(
                    "Numbers and dates are read by value, as 0.5 for 50%. Store them as text to keep their look."
                )
            yield index + 1, table_row(names, cells + [""] * (len(names) - len(cells)))


def _text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # as many digits as Excel shows
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)
