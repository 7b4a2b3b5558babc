"""Turns a file's bytes into text: as Unicode, or in the encoding that the user names. Nothing is guessed."""

import codecs
import io
import json
import re
from pathlib import Path
from typing import IO

from runner.core.errors import ReadError

# An undecodable byte is read as a lone surrogate, which no valid text holds. That lets a reader name its line.
FIRST_BYTE_MARK = 0xDC00
BYTE_MARK = re.compile("[\udc00-\udcff]")
_ERROR_HANDLER = "espalier.mark"

_MAX_SMALL_FILE = 8 * 2**20  # characters


def _escape_undecodable_byte(error: UnicodeError) -> tuple[str, int]:
    """Return a `BYTE_MARK` for the first undecodable byte, and the position at which decoding goes on.

    Unlike `surrogateescape`, this also takes the bytes below 0x80 that a damaged UTF-16 character has.
    """
    assert isinstance(error, UnicodeDecodeError)
    return chr(FIRST_BYTE_MARK + error.object[error.start]), error.end


codecs.register_error(_ERROR_HANDLER, _escape_undecodable_byte)


def declared_encoding(sample: bytes, named: str | None = None) -> str:
    """Return the named encoding, or else the form of Unicode that a file's first bytes declare, by default UTF-8."""
    return named or json.detect_encoding(sample)


def as_text(binary: IO[bytes], encoding: str) -> IO[str]:
    """Wrap a binary stream as a text stream with universal newlines, and a `BYTE_MARK` for each undecodable byte."""
    errors = _ERROR_HANDLER
    if encoding.startswith("utf-8"):
        errors = "surrogateescape"  # the built-in handler is far faster
    return io.TextIOWrapper(binary, encoding=encoding, errors=errors)


def read_small_text(path: Path) -> str:
    """Return the text of a small Unicode file, such as a chat template. Raises ReadError and OSError."""
    with path.open("rb") as binary:
        text = as_text(binary, declared_encoding(binary.peek(4))).read(_MAX_SMALL_FILE + 1)
    if len(text) > _MAX_SMALL_FILE:
        raise ReadError(1, f"the file is larger than {_MAX_SMALL_FILE // 2**20} MiB. Check that it is the right one")
    damage = BYTE_MARK.search(text) or re.search("\0", text)
    if damage:
        line = 1 + text.count("\n", 0, damage.start())
        raise ReadError(line, "it is not valid Unicode. Save the file as UTF-8; data.encoding is only for data")
    return text
