"""Checks the text of a data file, which is read as Unicode or in the encoding that the user names."""

import codecs
import re

from runner.core.decoding import BYTE_MARK, FIRST_BYTE_MARK, encoding_of
from runner.core.errors import ReadError, RowError
from runner.data.records import MAX_ROW_SIZE, Oversized

SAMPLE_BYTES = 2**20


def find_damage(line: int, text: str) -> tuple[int, RowError] | None:
    """Return what makes this text unusable, with the line of the fault. `line` is where the text starts."""
    # Tokens follow bytes more closely than characters, and a Chinese character has three.
    if len(text) > MAX_ROW_SIZE or (not text.isascii() and len(text.encode(errors="replace")) > MAX_ROW_SIZE):
        return line, Oversized()
    if not text.isascii() and (mark := BYTE_MARK.search(text)):
        return line + text.count("\n", 0, mark.start()), RowError(
            f"the byte 0x{ord(mark[0]) - FIRST_BYTE_MARK:02x} is not valid in the encoding that the file is read in. "
            "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252 for Western European text, "
            "cp1251 for Cyrillic or gbk for Chinese. If only this line is damaged, correct it"
        )
    if (position := text.find("\0")) >= 0:
        return line + text.count("\n", 0, position), RowError(
            "it holds NUL bytes. Remove them, or for UTF-16 without a byte-order mark set data.encoding=utf-16-le"
        )
    return None


def check_named_encoding(sample: bytes, named: str) -> None:
    """Refuse a Unicode file that would be garbled by an encoding that was named for the run's other files."""
    try:
        as_unicode = codecs.getincrementaldecoder(encoding_of(sample))().decode(sample)
    except UnicodeError:
        return
    as_named = sample.decode(named, errors="replace").lstrip("\ufeff")
    if not sample.isascii() and not as_named.startswith(as_unicode.lstrip("\ufeff")):
        raise ReadError(
            1 + as_unicode.count("\n", 0, first.start()) if (first := re.search("[^\0-\x7f]", as_unicode)) else 1,
            f"the file is valid Unicode, which {named} would garble. Remove data.encoding, and save any other "
            "files as UTF-8. Or name an encoding for each source: with data.eval_encoding, or `encoding` in an "
            "entry of data.mix",
        )
