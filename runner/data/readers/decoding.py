"""Chooses the encoding of a data file, and finds what is damaged in its text.

Errors offer the key that names the encoding of this very file, which is a `TextSpec`'s `encoding_key`.
"""

import codecs
import re

from runner.core.decoding import BYTE_MARK, FIRST_BYTE_MARK, declared_encoding
from runner.core.errors import ReadError, RowError
from runner.data.records import MAX_ROW_SIZE, Oversized, Tally
from runner.specs.data import TextSpec

SAMPLE_BYTES = 2**20


def choose_encoding(sample: bytes, spec: TextSpec, tally: Tally) -> str:
    """Return the encoding of a file that starts with these bytes."""
    if spec.guess_encoding is None:
        if spec.encoding:
            _check_named_encoding(sample, spec.encoding, spec.encoding_key)
        return declared_encoding(sample, spec.encoding)
    if spec.encoding:
        return spec.encoding
    guessed = spec.guess_encoding(sample)
    if guessed == "cp1252":
        tally.warn("text is taken for Windows-1252. For a new run, set compat.guess_encoding=false.")
    return guessed


def _check_named_encoding(sample: bytes, named: str, encoding_key: str | None) -> None:
    """Raise ReadError if the sample is valid Unicode that the configured encoding, `named`, would garble."""
    if sample.isascii():
        return
    try:
        as_unicode = codecs.getincrementaldecoder(declared_encoding(sample))().decode(sample)
    except UnicodeError:
        return
    as_named = sample.decode(named, errors="replace").lstrip("\ufeff")
    if as_named.startswith(as_unicode.lstrip("\ufeff")):
        return

    line = 1
    first_garbled = re.search("[^\0-\x7f]", as_unicode)
    if first_garbled:
        line += as_unicode.count("\n", 0, first_garbled.start())
    if encoding_key == "data.encoding":  # the one key that applies to several sources
        fix = (
            "Remove data.encoding, and save any other files as UTF-8. Or name an encoding for each source: "
            "with data.eval_encoding, or `encoding` in an entry of data.mix"
        )
    else:
        fix = (
            f"Set {encoding_key}={declared_encoding(sample)}, and save any other files of this source in that encoding"
        )
    raise ReadError(line, f"the file is valid Unicode, which {named} would garble. {fix}")


def find_damage(line: int, text: str, encoding_key: str | None) -> tuple[int, RowError] | None:
    """Return (line, RowError) if the text is too large or has undecodable or NUL bytes, and otherwise None.

    `line` is the line on which the text starts.
    """
    if len(text) > MAX_ROW_SIZE:
        return line, Oversized()
    if not text.isascii():
        # Tokens follow bytes more closely than characters, and a Chinese character has three.
        if len(text.encode(errors="replace")) > MAX_ROW_SIZE:
            return line, Oversized()
        mark = BYTE_MARK.search(text)
        if mark:
            byte = ord(mark[0]) - FIRST_BYTE_MARK
            return line + text.count("\n", 0, mark.start()), _invalid_byte_error(byte, encoding_key)
    if "\0" in text:
        return line + text.count("\n", 0, text.index("\0")), _nul_bytes_error(encoding_key)
    return None


def _invalid_byte_error(byte: int, encoding_key: str | None) -> RowError:
    """Return the error for a byte that could not be decoded."""
    if encoding_key is None:
        fix = "No other encoding can be named here, so save the file as UTF-8"
    else:
        fix = (
            f"Save the file as UTF-8, or name its encoding, as in {encoding_key}=cp1252 for Western European text, "
            "cp1251 for Cyrillic or gbk for Chinese"
        )
    return RowError(
        f"the byte 0x{byte:02x} is not valid in the encoding that the file is read in. {fix}. "
        "If only this line is damaged, correct it"
    )


def _nul_bytes_error(encoding_key: str | None) -> RowError:
    """Return the error for text with NUL bytes, which is what UTF-16 looks like when it is read as UTF-8."""
    if encoding_key is None:
        return RowError("it holds NUL bytes. Remove them, or save the file as UTF-8")
    return RowError(
        f"it holds NUL bytes. Remove them, or for UTF-16 without a byte-order mark set {encoding_key}=utf-16-le"
    )
