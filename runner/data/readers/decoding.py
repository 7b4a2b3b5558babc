"""Turns a file's bytes into text: as Unicode, or in the encoding that the user names. Nothing is guessed."""

import codecs
import io
import json
import re
from pathlib import Path
from typing import IO

from runner.data.records import MAX_ROW_SIZE, Oversized, ReadError, RowError

SAMPLE_BYTES = 2**20

# An undecodable byte is read as a lone surrogate, which no valid text holds. That lets a reader name its line.
_FIRST_MARK = 0xDC00
_MARK = re.compile("[\udc00-\udcff]")
_MARKING = "espalier.mark"


def _mark(error: UnicodeError) -> tuple[str, int]:
    """Do what `surrogateescape` does, also for the bytes below 0x80 that a damaged UTF-16 character has."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(_FIRST_MARK + error.object[error.start]), error.end


codecs.register_error(_MARKING, _mark)


def encoding_of(sample: bytes, named: str | None = None) -> str:
    """Return the named encoding, or else the form of Unicode that a file's first bytes declare, by default UTF-8."""
    return named or json.detect_encoding(sample)


def as_text(binary: IO[bytes], encoding: str) -> IO[str]:
    """Return the text with \\n for every kind of line end, and with the marks that `find_damage` looks for."""
    errors = "surrogateescape" if encoding.startswith("utf-8") else _MARKING  # the built-in one is far faster
    return io.TextIOWrapper(binary, encoding=encoding, errors=errors)


def find_damage(line: int, text: str) -> tuple[int, RowError] | None:
    """Return what makes this text unusable, with the line of the fault. `line` is where the text starts."""
    # Tokens follow bytes more closely than characters, and a Chinese character has three.
    if len(text) > MAX_ROW_SIZE or (not text.isascii() and len(text.encode(errors="replace")) > MAX_ROW_SIZE):
        return line, Oversized()
    if not text.isascii() and (mark := _MARK.search(text)):
        return line + text.count("\n", 0, mark.start()), RowError(
            f"the byte 0x{ord(mark[0]) - _FIRST_MARK:02x} is not valid in the encoding that the file is read in. "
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


def read_whole(path: Path) -> str:
    """Return the text of a small Unicode file, such as a chat template. Raises ReadError and OSError."""
    with path.open("rb") as binary:
        text = as_text(binary, encoding_of(binary.peek(4))).read(MAX_ROW_SIZE + 1)
    if len(text) > MAX_ROW_SIZE:
        raise ReadError(1, f"the file is larger than {MAX_ROW_SIZE // 2**20} MiB. Check that it is the right one")
    if damage := find_damage(1, text):
        raise ReadError(damage[0], "it is not valid Unicode. Save the file as UTF-8; data.encoding is only for data")
    return text
