"""Brings together the rows of a source that share a prompt: from anywhere in it, or on a stream as they come."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from runner.data.encode import Encoded
from runner.data.serialization import encoded_from_bytes, encoded_to_bytes

# A stream holds a prompt's rows until the next prompt comes, and so does each checkpoint.
MAX_ADJACENT_ROWS = 4096
_SPILL_AFTER_BYTES = 2**24

# Whether a row has to wait for the other rows of its prompt.
NeedsGathering = Callable[[Encoded], bool]


def gather(
    rows: Iterable[tuple[Encoded, bool]], needs_gathering: NeedsGathering, folder: str | None = None
) -> Iterator[tuple[list[Encoded], bool]]:
    """Take (row, is held out) for one source, and yield (the rows of a prompt, is held out).

    A row that need not be gathered is passed on at once. The others follow in the order of each prompt's first row.
    They wait in a temporary file, in `folder` if given, so memory holds only a few numbers for each.
    """
    numbers = array("q")  # for each waiting row: its prompt's id, its side of the split, its key, its offset, its size
    with SpooledTemporaryFile(_SPILL_AFTER_BYTES, dir=folder) as spill:
        for row, is_held in rows:
            if row.prompt_id is not None and needs_gathering(row):
                blob = encoded_to_bytes(row)
                numbers.extend([row.prompt_id, is_held, row.key, spill.tell(), len(blob)])
                spill.write(blob)
            else:
                yield [row], is_held

        waiting = np.frombuffer(numbers, np.int64).reshape(-1, 5)
        for indices in _equal_rows(waiting[:, :2]):
            gathered: list[Encoded] = []
            for key, offset, size in waiting[indices, 2:].tolist():
                spill.seek(offset)
                gathered.append(encoded_from_bytes(key, spill.read(size)))
            yield gathered, bool(waiting[indices[0], 1])


def _equal_rows(table: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices of each set of equal rows of a table, in the order in which the sets first appear."""
    if len(table) == 0:
        return
    order = np.lexsort(table.T)  # a stable sort, so that equal rows stay in order
    changes = np.flatnonzero(np.diff(table[order], axis=0).any(axis=1)) + 1
    edges = np.concatenate([[0], changes, [len(table)]])
    for index in np.argsort(order[edges[:-1]]):
        yield order[edges[index] : edges[index + 1]]


class AdjacentRows:
    """Gathers the rows of a stream that share a prompt and follow each other."""

    def __init__(self, needs_gathering: NeedsGathering) -> None:
        self._needs_gathering = needs_gathering
        self._waiting: list[Encoded] = []

    def add(self, row: Encoded) -> list[list[Encoded]]:
        """Add the stream's next row, and return the rows of each prompt that is now complete."""
        if row.group is None:
            return []
        if row.prompt_id is None or not self._needs_gathering(row):
            return [*self.flush(), [row]]
        complete = []
        if self._waiting and (self._waiting[0].prompt_id != row.prompt_id or len(self._waiting) == MAX_ADJACENT_ROWS):
            complete = self.flush()
        self._waiting.append(row)
        return complete

    def flush(self) -> list[list[Encoded]]:
        """Return the rows that are waiting, in the form of `add`, and forget them."""
        if not self._waiting:
            return []
        complete = [self._waiting]
        self._waiting = []
        return complete

    def add_all(self, rows: Iterable[Encoded]) -> Iterator[list[Encoded]]:
        """Add all the rows and then flush, yielding the rows of each prompt."""
        for row in rows:
            yield from self.add(row)
        yield from self.flush()

    def state(self) -> list[Any]:
        """Return the waiting rows as plain data and bytes, for `restore`."""
        return [[row.key, encoded_to_bytes(row)] for row in self._waiting]

    def restore(self, state: list[Any]) -> None:
        """Load the waiting rows from a result of `state`."""
        self._waiting = [encoded_from_bytes(key, blob) for key, blob in state]
