"""JSON values, read from a file one at a time and checked as rows."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from runner.data.decoding import FENCE, damage
from runner.data.records import (
    MAX_DEPTH,
    MAX_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    Number,
    ReadError,
    Record,
    RowError,
    excerpt,
)

_CHUNK = 2**16
FILLER = re.compile(rf"(?:[\s,\ufeff]|{FENCE.pattern})*")
_OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)  # one that the buffer's end cuts off


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(key for key, value in pairs if fields.pop(key, pairs) is pairs)
        raise RowError(f"the key {excerpt(repeated)} appears twice. Keep one")
    return fields


# strict=False lets a typed tab or line break stand inside a string.
DECODER = json.JSONDecoder(parse_float=Number.parse, object_pairs_hook=_without_repeats, strict=False)


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for children in nested for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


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
    """A value goes on beyond the size of a row."""


class Scanner:
    """Reads JSON values one after another, holding little more than one in memory."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._position, self.line = text, "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space or a comma, or "" at the end of the file."""
        while True:
            filler = FILLER.match(self._buffer, self._position)
            assert filler is not None
            # What stands at the buffer's end may be half of a code fence.
            if filler.end() < len(self._buffer) - 16 or not self._read_more():
                self.line, self._position = self.line + filler[0].count("\n"), filler.end()
                return self._buffer[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._position += is_next
        return is_next

    def value(self) -> tuple[Any, str]:
        """The next value, and its spelling."""
        self.peek()
        while True:
            buffer, position = self._buffer, self._position
            try:
                value, end = DECODER.raw_decode(buffer, position)
            except RecursionError:
                raise ReadError(self.line, TOO_DEEP) from None
            except RowError as error:
                raise ReadError(self.line, str(error)) from None
            except ValueError as error:
                # An error far from the buffer's end is in the file; one near it may be a row not yet read in full.
                at = error.pos if isinstance(error, json.JSONDecodeError) else position
                is_cut = at >= len(buffer) - 16 or _OPEN_STRING.match(buffer, at)
                if is_cut and len(buffer) - position > MAX_ROW_SIZE:
                    raise NoEnd(self.line, TOO_LARGE) from None
                if not is_cut or not self._read_more():
                    raise ReadError(self.line + buffer.count("\n", position, at), syntax_message(error)) from None
            else:
                self.line, self._position = self.line + buffer.count("\n", position, end), end
                return value, buffer[position:end]

    def row(self) -> Record:
        self.peek()
        line, (value, source) = self.line, self.value()
        return line, damage(source) or as_row(value, source)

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
