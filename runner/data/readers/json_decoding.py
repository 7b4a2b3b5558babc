"""Decodes the JSON values of a file one at a time, with the standard library's decoder, within the limits of a row.

The decoder parses every value. `JsonStream` only feeds it text, and steps over the brackets of the arrays and objects
that are too large to decode whole. A streaming parser such as ijson cannot take its place: it gives no line numbers,
and it refuses what people's files hold, such as NaN, a typed tab in a string, a comma too many or a code fence.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from runner.core.errors import ReadError, RowError, excerpt
from runner.core.json_values import MAX_DEPTH, TOO_DEEP, is_too_deep
from runner.data.readers.decoding import find_damage
from runner.data.readers.text import FENCE, BlankLimit
from runner.data.records import MAX_ROW_SIZE, MAX_VALUES, TOO_LARGE, TOO_MANY_VALUES, Number

FILLER = re.compile(rf"[\s,\ufeff]+|{FENCE.pattern}")  # what may stand between two values
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

_READ_SIZE = 2**16  # characters
# So many characters are read ahead of each value. The decoder would take a number that is cut short for a whole one.
_LOOKAHEAD = 2**12
# The decoder blames a cut escape, number or word at its start, which is at most this far from the cut.
_LONGEST_TOKEN = 16


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return an object's members as a dict. Raises RowError for a key that appears twice."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise RowError(f"the key {excerpt(key)} appears twice. Keep one")
            seen.add(key)
    return fields


# strict=False lets a typed tab or line break stand inside a string.
DECODER = json.JSONDecoder(parse_float=Number.parse, object_pairs_hook=_object_without_repeats, strict=False)


def count_values(source: str) -> int:
    """Return about how many values a JSON text holds. It is not parsed, as that is what takes the memory."""
    skeleton = _STRING.sub("", source)
    return skeleton.count(",") + skeleton.count("]") + skeleton.count("}")


def has_too_many_values(source: str) -> bool:
    """True if a JSON text holds more values than a row may."""
    return len(source) > MAX_VALUES and count_values(source) > MAX_VALUES


def as_row(value: Any, source: str) -> dict[str, Any] | RowError:
    """Return a decoded value if it can be a row, or a RowError if it is not an object or is nested too deeply."""
    if not isinstance(value, dict):
        return RowError(f'expected a JSON object such as {{"prompt": ...}}, found {excerpt(source.strip())}')
    if source.count("[") + source.count("{") > MAX_DEPTH and is_too_deep(value):
        return RowError(TOO_DEEP)
    return value


def format_syntax_error(error: ValueError, columns_before: int = 0) -> str:
    """Return a JSON error as a message for the user. `columns_before` is added to a column on the first line."""
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        column = error.colno
        if error.lineno == 1:
            column += columns_before
        cause = f"{error.msg.removesuffix(' at')} at column {column}"
    return f"it is not valid JSON ({cause}). Correct it"


class EndlessValue(ReadError):
    """A JSON value exceeded the size limits of a row before its end was found."""


@dataclass(slots=True)
class Decoded:
    """A decoded JSON value, with the line that it starts on and its source text."""

    value: Any
    line: int
    source: str


class JsonStream:
    """A text that is decoded value by value, of which little more than one value is held in memory."""

    def __init__(self, text: IO[str], encoding_key: str | None) -> None:
        self.encoding_key = encoding_key
        self.line = 1
        self._text = text
        self._buffer = ""
        self._position = 0
        self._columns_before = 0  # how many characters of its first line the buffer has dropped
        self._is_read = False  # the buffer holds the end of the text
        self._blanks = BlankLimit()

    def peek(self) -> str:
        """Skip whitespace, commas and code fences, and return the next character, or "" at the end of the text."""
        while True:
            if len(self._buffer) - self._position < _LOOKAHEAD:
                self._read_more()
            character = self._buffer[self._position : self._position + 1]
            if character in '"{}[]:0123456789':  # this saves time, as a file may have millions of values
                return character
            filler = FILLER.match(self._buffer, self._position)
            if filler is None:
                return character
            line_ends = filler[0].count("\n")
            self._position = filler.end()
            self.line += line_ends
            self._blanks.add_blank(self.line, len(filler[0]), max(line_ends, 1))

    def decode(self) -> Decoded:
        """Decode and consume the next value. Raises ReadError."""
        self.peek()
        self._blanks.add_row()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise ReadError(self.line, TOO_DEEP) from None
            except RowError as error:
                raise ReadError(self.line, str(error)) from None
            except ValueError as error:
                if not self._is_cut_short(error) or not self._read_more_of_value():
                    raise self._syntax_error(error) from None
            else:
                decoded = Decoded(value, self.line, self._buffer[self._position : end])
                self._position = end
                self.line += decoded.source.count("\n")
                return decoded

    def take(self, character: str) -> bool:
        """Consume `character` if it comes next, and return whether it did."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def items(self) -> Iterator[Decoded]:
        """Yield the values of an array whose opening bracket has been taken."""
        while not self._take_closing("]", "array"):
            yield self.decode()

    def keys(self) -> Iterator[str]:
        """Yield the keys of an object whose opening brace has been taken. The caller reads the value after each."""
        while not self._take_closing("}", "object"):
            key = self.decode()
            if not isinstance(key.value, str) or not self.take(":"):
                cause = f"it is not valid JSON (expected a key, found {excerpt(key.source)}). Correct it"
                raise ReadError(self.line, cause)
            yield key.value

    def _take_closing(self, bracket: str, kind: str) -> bool:
        """Step over a closing bracket if it is next, and return whether it was. Raises ReadError at the text's end."""
        character = self.peek()
        if not character:
            cause = f"the file ends before the {kind}'s closing {bracket}, so it may be cut short. Restore it"
            raise ReadError(self.line, cause)
        return character == bracket and self.take(bracket)

    def _is_cut_short(self, error: ValueError) -> bool:
        """True if the decoder may have failed only because the value goes on beyond the buffer."""
        if not isinstance(error, json.JSONDecodeError):
            return False
        return error.msg.startswith("Unterminated string") or error.pos >= len(self._buffer) - _LONGEST_TOKEN

    def _read_more_of_value(self) -> bool:
        """Read more of an unfinished value. Return False at the end, and raise EndlessValue if it is too large."""
        so_far = self._buffer[self._position :]
        if len(so_far) > MAX_ROW_SIZE:
            raise EndlessValue(self.line, TOO_LARGE)
        if has_too_many_values(so_far):
            raise EndlessValue(self.line, TOO_MANY_VALUES)
        return self._read_more()

    def _read_more(self) -> bool:
        """Drop the decoded text from the buffer, and at least double what is left. Return False at the text's end."""
        if self._is_read:
            return False
        more = self._text.read(max(_READ_SIZE, len(self._buffer) - self._position))
        if not more:
            self._is_read = True
            return False
        line_start = self._buffer.rfind("\n", 0, self._position) + 1
        if line_start:
            self._columns_before = 0
        self._columns_before += self._position - line_start
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        return True

    def _syntax_error(self, error: ValueError) -> ReadError:
        """Return the decoder's error with the line of the file that it is on."""
        fault = self._position
        if isinstance(error, json.JSONDecodeError):
            fault = error.pos
        # In GBK and Shift JIS, half of a character can look like a backslash, and so like an error of syntax.
        damage = find_damage(self.line, self._buffer[self._position : fault + 1], self.encoding_key)
        if damage:
            return ReadError(damage[0], str(damage[1]))
        line = self.line + self._buffer.count("\n", self._position, fault)
        return ReadError(line, format_syntax_error(error, self._columns_before))
