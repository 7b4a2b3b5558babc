"""JSON values, read from a file one at a time and checked as rows."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from runner.core.errors import ReadError, RowError
from runner.core.json_values import MAX_DEPTH, TOO_DEEP, too_deep
from runner.core.wording import excerpt
from runner.data.readers.decoding import find_damage
from runner.data.readers.lines import FENCE, BlankLimit
from runner.data.records import MAX_ROW_SIZE, MAX_VALUES, TOO_LARGE, TOO_MANY_VALUES, Number, Oversized, Record

_CHUNK = 2**16
_NUMBERS = (int, float)
_LOOKAHEAD = 16  # characters. Closer to the buffer's end, a code fence, a number or an escape may be cut in two.
FILLER = re.compile(rf"[\s,\ufeff]+|{FENCE.pattern}")  # what may stand between two values
# Shortcuts for the usual cases, as a file that is saved by column has millions of values.
_NEVER_FILLER = frozenset('"{}[]:0123456789')
_SEPARATORS = (",", ", ", " ")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)  # one that the buffer's end cuts off


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(key for key, value in pairs if fields.pop(key, pairs) is pairs)
        raise RowError(f"the key {excerpt(repeated)} appears twice. Keep one")
    return fields


# strict=False lets a typed tab or line break stand inside a string.
DECODER = json.JSONDecoder(parse_float=Number.parse, object_pairs_hook=_without_repeats, strict=False)


def count_values(source: str) -> int:
    """Return about how many values a JSON text holds. It is not parsed, as that is what takes the memory."""
    skeleton = _STRING.sub("", source)
    return skeleton.count(",") + skeleton.count("]") + skeleton.count("}")


def has_too_many_values(source: str) -> bool:
    return len(source) > MAX_VALUES and count_values(source) > MAX_VALUES


def as_row(value: Any, source: str) -> dict[str, Any] | RowError:
    if not isinstance(value, dict):
        return RowError(f'expected a JSON object such as {{"prompt": ...}}, found {excerpt(source.strip())}')
    if source.count("[") + source.count("{") > MAX_DEPTH and too_deep(value):
        return RowError(TOO_DEEP)
    return value


def syntax_message(error: ValueError) -> str:
    cause = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return f"it is not valid JSON ({cause}). Correct it"


class NoEnd(ReadError):
    """A value goes on beyond the limits of a row."""


class Scanner:
    """Reads JSON values one after another, holding little more than one in memory."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._position, self.line = text, "", 0, 1
        self._blanks = BlankLimit()

    def peek(self) -> str:
        """Return the next character that is not white space or a comma, or "" at the end of the file."""
        while True:
            if len(self._buffer) - self._position < _LOOKAHEAD:
                self._read_more()
            character = self._buffer[self._position : self._position + 1]
            if character in _NEVER_FILLER or not (filler := FILLER.match(self._buffer, self._position)):
                return character
            self._position = filler.end()
            if (blank := filler[0]) not in _SEPARATORS:
                line_ends = blank.count("\n")
                self.line += line_ends
                self._blanks.add_blank(self.line, len(blank), line_ends or 1)

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._position += is_next
        return is_next

    def value(self) -> tuple[Any, str]:
        """Return the next value, and its spelling."""
        self.peek()
        self._blanks.add_row()
        while True:
            buffer, position = self._buffer, self._position
            try:
                value, end = DECODER.raw_decode(buffer, position)
            except RecursionError:
                raise ReadError(self.line, TOO_DEEP) from None
            except RowError as error:
                raise ReadError(self.line, str(error)) from None
            except ValueError as error:
                self._read_past(error)
                continue
            # A number that the buffer's end cuts short is still a valid number.
            if end < len(buffer) - _LOOKAHEAD or not isinstance(value, _NUMBERS) or not self._read_more():
                self.line, self._position = self.line + buffer.count("\n", position, end), end
                return value, buffer[position:end]

    def _read_past(self, error: ValueError) -> None:
        """Read on if the error only shows that a value is not yet in the buffer in full. Otherwise raise it."""
        unparsed = self._buffer[self._position :]
        at = error.pos - self._position if isinstance(error, json.JSONDecodeError) else 0
        if at >= len(unparsed) - _LOOKAHEAD or _OPEN_STRING.match(unparsed, at):
            if len(unparsed) > MAX_ROW_SIZE:
                raise NoEnd(self.line, TOO_LARGE)
            if has_too_many_values(unparsed):
                raise NoEnd(self.line, TOO_MANY_VALUES)
            if self._read_more():
                return
        # In GBK and Shift JIS, half of a character can look like a backslash, and so like an error of syntax.
        if damage := find_damage(self.line, unparsed[: at + 1]):
            raise ReadError(damage[0], str(damage[1]))
        raise ReadError(self.line + unparsed.count("\n", 0, at), syntax_message(error))

    def row(self) -> Record:
        self.peek()
        line, (value, source) = self.line, self.value()
        if has_too_many_values(source):
            return line, Oversized(TOO_MANY_VALUES)
        return find_damage(line, source) or (line, as_row(value, source))

    def until(self, closing: str) -> Iterator[None]:
        """Once for each item before the bracket, which is then passed."""
        while not self.take(closing):
            if not self.peek():
                kind = "array" if closing == "]" else "object"
                cause = f"the file ends before the {kind}'s closing {closing}, so it may be cut short. Restore it"
                raise ReadError(self.line, cause)
            yield

    def key(self) -> str:
        key, source = self.value()
        if not isinstance(key, str) or not self.take(":"):
            raise ReadError(self.line, f"it is not valid JSON (expected a key, found {excerpt(source)}). Correct it")
        return key

    def _read_more(self) -> bool:
        if more := self._text.read(max(_CHUNK, len(self._buffer) - self._position)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)
