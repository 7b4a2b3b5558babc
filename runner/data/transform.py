"""Runs the user's `data.transform` on each row as it is read, and checks what it returns."""

import datetime
import decimal
import inspect
import sys
import traceback
import uuid
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from runner.core.errors import Refusal, RowError, excerpt
from runner.core.image_values import bytes_or_address, is_pil_image
from runner.core.json_values import MAX_DEPTH, TOO_DEEP
from runner.core.user_code import load_object
from runner.data.records import (
    MAX_ROW_BYTES,
    MAX_ROW_SIZE,
    MAX_VALUES,
    TOO_LARGE,
    TOO_MANY_BYTES,
    TOO_MANY_VALUES,
    ClassNumber,
    Number,
)

# What one row may become. Its rows are held together, since a stream's position counts the rows of the file.
MAX_ROWS = 100_000
MAX_TOTAL_SIZE = 64 * 2**20  # characters, with each other value counted as one

# What a reader may put into a cell beside text, lists and objects. A worker can be sent all of them.
_JSON_SCALARS = (bool, int, float, Number, ClassNumber)
_ARROW_SCALARS = (decimal.Decimal, uuid.UUID, datetime.date, datetime.time, datetime.timedelta)


class Transform:
    """The user's function from one row to None, one row or several."""

    def __init__(self, entry: str) -> None:
        """Load the function that `entry` names, and refuse one that cannot take a row.

        Its file is run anew, so that what the function remembers of one reading does not change the next.
        """
        if entry.startswith(("__main__:", "__main__.")):
            raise Refusal(
                f"The transform {entry} is in the running script, where an edit to what it uses would not renew the "
                "cached rows. Move it to a file, and write data.transform=FILE.py:FUNCTION."
            )
        with redirect_stdout(sys.stderr):
            self._function = load_object(entry, "the transform", is_fresh=True)
        self._name = entry.rpartition(":")[2]
        try:
            inspect.signature(self._function).bind({})
        except TypeError:
            raise Refusal(f"The transform {entry} cannot be called with one row. Write `def NAME(row):`.") from None
        except ValueError:  # a function in C may have no signature
            pass

    def apply(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the rows that the function makes of a row. Raise RowError if it fails, or returns something else."""
        rows = []
        total_size = 0
        embedded = _Embedded()
        # Standard output may hold a command's JSON, which the function's prints must not mix with.
        with redirect_stdout(sys.stderr):
            for made in self._outputs(row):
                copier = _RowCopier(embedded)
                try:
                    rows.append(copier.copy_row(made))
                except RowError as error:
                    raise RowError(f"in what the transform {self._name} made of it, {error}") from None
                total_size += copier.size + copier.values
                if len(rows) > MAX_ROWS or total_size > MAX_TOTAL_SIZE:
                    raise RowError(
                        f"the transform {self._name} makes more than {MAX_ROWS:,} rows or {MAX_TOTAL_SIZE // 2**20} "
                        "MiB of it. Return fewer rows, or split the row in the file"
                    )
        return rows

    def _outputs(self, row: dict[str, Any]) -> Iterator[Any]:
        """Yield each value other than None that the function returns or yields. Raise RowError if it raises."""
        try:
            result = self._function(row)
            if isinstance(result, list | tuple | Iterator):
                yield from (made for made in result if made is not None)
            elif result is not None:
                yield result
        except (Exception, SystemExit) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")[:300]
            raise RowError(
                f"the transform {self._name} raised {cause}{_where_raised(error)}. Correct the function or the row"
            ) from None


def _where_raised(error: BaseException) -> str:
    """Return the last line of the function's own file that an error passed, as in " (clean.py, line 3)", or ""."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    if not frames:
        return ""
    last = [frame for frame in frames if frame.filename == frames[0].filename][-1]
    return f" ({Path(last.filename).name}, line {last.lineno})"


class _Embedded:
    """The bytes in the rows that are made of one row. Those that several hold, such as one image, count once."""

    def __init__(self) -> None:
        self._contents: dict[bytes, bytes] = {}
        self._size = 0

    def add(self, content: bytes) -> bytes:
        """Return the one copy of these bytes that the rows share. Raise RowError if all together are too many."""
        if content not in self._contents:
            self._size += len(content)
            if self._size > MAX_ROW_BYTES:
                raise RowError(TOO_MANY_BYTES)
        return self._contents.setdefault(content, content)


class _RowCopier:
    """Copies one returned row into plain values, within the limits on a row of a file.

    The copy does not change when the function goes on to change the object that it has yielded.
    """

    def __init__(self, embedded: _Embedded) -> None:
        self._embedded = embedded
        self.size = 0
        self.values = 0

    def copy_row(self, row: Any) -> dict[str, Any]:
        """Return a copy of the row. Raise RowError for anything that a file's row could not be."""
        if not isinstance(row, Mapping):
            raise RowError(f"a row is {excerpt(row)}. Return a dict, a list of dicts or None")
        copy: dict[str, Any] = self._copy(row, 0)
        return copy

    def _copy(self, value: Any, depth: int) -> Any:
        """Return a copy of a value that stands `depth` levels deep in the row."""
        self.values += 1
        if self.values > MAX_VALUES:
            raise RowError(TOO_MANY_VALUES)
        if depth > MAX_DEPTH:
            raise RowError(TOO_DEEP)
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        elif isinstance(value, PurePath):
            value = str(value)
        elif is_pil_image(value):
            value = bytes_or_address(value)

        if isinstance(value, bytes):
            return self._embedded.add(bytes(value))
        if isinstance(value, str):
            self.size += len(value)
            if self.size > MAX_ROW_SIZE:
                raise RowError(TOO_LARGE)
            return value[:]  # which is a plain string, also for a subclass
        if value is None or type(value) in _JSON_SCALARS or isinstance(value, _ARROW_SCALARS):
            return value
        if isinstance(value, list | tuple):
            return [self._copy(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {str(key): self._copy(item, depth + 1) for key, item in value.items()}
        raise RowError(f"a value is of type {type(value).__name__}. Use text, numbers, images, lists and dicts")
