"""Measures a workbook before openpyxl opens it.

A workbook is a zip file of XML parts, so a few kilobytes can stand for gigabytes. openpyxl holds whole cells, all
shared strings and every element that is not a row in memory, and makes up each missing row and cell.
"""

import re
import zipfile
from dataclasses import dataclass
from typing import IO
from xml.parsers import expat

from openpyxl.utils import column_index_from_string

from runner.core.errors import excerpt
from runner.core.json_values import MAX_DEPTH
from runner.data.records import MAX_COLUMNS

MAX_UNPACKED_BYTES = 512 * 2**20
MAX_TAGS = 20_000_000  # a cell of text has about eight
MAX_ROWS = 1_048_576  # as in Excel
MAX_CELL_SIZE = 2**20  # characters; Excel allows 32,767
MAX_SHARED_STRINGS = 2_000_000
MAX_HELD_ELEMENTS = 250_000  # in one row, or outside of all rows: styles, names, links and the like
MAX_SHEETS = 1000

_CHUNK_BYTES = 2**20
_UNREAD_PART = re.compile(
    r"xl/(media/|embeddings/|pivotCache/|externalLinks/|model/|drawings/|charts/|threadedComments/|comments|calcChain)"
)


class WorkbookTooLarge(Exception):
    """A workbook is over a size limit. The message says which, and `row` says where, if that is known."""

    def __init__(self, message: str, row: int = 1) -> None:
        super().__init__(message)
        self.row = max(row, 1)


@dataclass
class Extent:
    """The last row and column of a sheet that hold a value. Formatting often reaches much further."""

    rows: int = 0
    columns: int = 0


def measure_workbook(binary: IO[bytes]) -> dict[str, Extent]:
    """Check a workbook's size limits, and return the `Extent` of each XML file in it. Raises WorkbookTooLarge."""
    with zipfile.ZipFile(binary) as archive:
        parts = [part for part in archive.infolist() if not _UNREAD_PART.match(part.filename)]
        # zipfile unpacks no more than the size that the archive states.
        if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
            raise WorkbookTooLarge(f"the workbook unpacks to more than {MAX_UNPACKED_BYTES // 2**20} MiB")
        _check_tag_count(archive, parts)
        meter = _XmlSizeChecker()
        extents = {}
        for part in parts:
            with archive.open(part) as xml:
                extents[part.filename] = meter.measure(xml)
        return extents


def _check_tag_count(archive: zipfile.ZipFile, parts: list[zipfile.ZipInfo]) -> None:
    """Raise WorkbookTooLarge for too many XML tags. Counting brackets is far quicker than parsing, so it goes first."""
    tags = 0
    for part in parts:
        with archive.open(part) as xml:
            while chunk := xml.read(_CHUNK_BYTES):
                tags += chunk.count(b"<")
                if tags > MAX_TAGS:
                    raise WorkbookTooLarge(f"the workbook has more than {MAX_TAGS:,} XML tags, or a few million cells")


class _XmlSizeChecker:
    """Parses a workbook's XML files without keeping their content, and checks their counts against the limits."""

    def __init__(self) -> None:
        self._shared_strings = 0
        self._sheets = 0
        self._held = 0  # the elements that openpyxl would have in memory at this point
        self._begin_part()

    def _begin_part(self) -> None:
        """Reset the counts that are kept for each part."""
        self._extent = Extent()
        self._depth = 0
        self._row = 0  # the current row's number, which may skip some
        self._rows = 0
        self._column = 0
        self._text_size = 0  # of the current cell or shared string
        self._text_start = ""
        self._held_before_item: int | None = None  # set while inside a row or a shared string

    def measure(self, xml: IO[bytes]) -> Extent:
        """Parse one part, and return how far its values reach. Raises WorkbookTooLarge."""
        self._begin_part()
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler = self._on_start_tag
        parser.EndElementHandler = self._on_end_tag
        parser.CharacterDataHandler = self._on_text
        parser.StartDoctypeDeclHandler = self._on_doctype

        fed = 0
        while chunk := xml.read(_CHUNK_BYTES):
            try:
                parser.Parse(chunk)
            except expat.ExpatError:
                break  # It is not XML, or is damaged. If openpyxl needs the part, it stops here too.
            fed += len(chunk)
            if fed - parser.CurrentByteIndex > MAX_CELL_SIZE:
                raise WorkbookTooLarge(f"an XML tag is longer than {MAX_CELL_SIZE:,} bytes", self._row)
        return self._extent

    def _on_start_tag(self, name: str, attributes: dict[str, str]) -> None:
        """Count an element that opens, against the limits for its kind and for all elements."""
        tag = name.rpartition(":")[2]
        self._depth += 1
        if tag == "c":
            self._start_cell(attributes.get("r"))
        elif tag in ("v", "is"):  # a cell's value, or its inline string
            self._extent.rows = max(self._extent.rows, self._row)
            self._extent.columns = max(self._extent.columns, self._column)
        elif tag == "row" and self._held_before_item is None:
            self._start_row(attributes.get("r"))
        elif tag == "si" and self._held_before_item is None:  # a shared string
            self._held_before_item = self._held
            self._text_size = 0
            self._shared_strings += 1
            if self._shared_strings > MAX_SHARED_STRINGS:
                raise WorkbookTooLarge(f"the workbook has more than {MAX_SHARED_STRINGS:,} different texts")
        elif tag == "sheet":
            self._sheets += 1
            if self._sheets > MAX_SHEETS:
                raise WorkbookTooLarge(f"the workbook has more than {MAX_SHEETS:,} sheets")

        self._held += 1
        if self._held > MAX_HELD_ELEMENTS:
            cause = f"the workbook has more than {MAX_HELD_ELEMENTS:,} styles, links or other XML elements in one place"
            raise WorkbookTooLarge(cause, self._row)
        if self._depth > MAX_DEPTH:
            raise WorkbookTooLarge(f"the workbook's XML is nested more than {MAX_DEPTH} levels deep", self._row)

    def _start_row(self, number: str | None) -> None:
        """Move to the row with this number, or to the next row if the XML gives none."""
        self._held_before_item = self._held
        self._column = 0
        self._text_size = 0
        if number:
            self._row = int(min(float(number), 1e15))
        else:
            self._row += 1
        self._rows += 1
        if max(self._row, self._rows) > MAX_ROWS:
            raise WorkbookTooLarge(f"a sheet goes on beyond Excel's last row, {MAX_ROWS:,}", self._row)

    def _start_cell(self, coordinate: str | None) -> None:
        """Move to the column of a coordinate such as B7, or to the next column if the XML gives none."""
        if coordinate:
            self._column = column_index_from_string(coordinate.rstrip("0123456789"))
        else:
            self._column += 1
        self._text_size = 0
        if self._column > MAX_COLUMNS:
            raise WorkbookTooLarge(f"a sheet goes on beyond Excel's last column, {MAX_COLUMNS:,}", self._row)

    def _on_end_tag(self, name: str) -> None:
        """Leave an element. At the end of a row or a shared string, stop counting its elements as held in memory."""
        self._depth -= 1
        # openpyxl lets go of a row or a shared string once it has read it.
        if self._held_before_item is not None and name.rpartition(":")[2] in ("row", "si"):
            self._held = self._held_before_item
            self._held_before_item = None

    def _on_text(self, text: str) -> None:
        """Add a piece of text to the size of the current cell, and raise WorkbookTooLarge if that is over the limit."""
        if not self._text_size:
            self._text_start = text
        self._text_size += len(text)
        if self._text_size > MAX_CELL_SIZE:
            cause = f"the cell that starts {excerpt(self._text_start, 30)} has more than {MAX_CELL_SIZE:,} characters"
            raise WorkbookTooLarge(cause, self._row)

    def _on_doctype(self, *_: object) -> None:
        """Refuse a document type declaration."""
        raise WorkbookTooLarge("the workbook's XML has a DOCTYPE, whose entities could unpack to any size")
