"""Documents into windows, and windows into full bins."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator

from runner.core.group import Completion, Group
from runner.core.prompt import Prompt

BUFFER_WINDOWS = 512


def windows(ids: list[int], length: int, overlap: int) -> list[Completion]:
    """Each token after the first is trained in exactly one window."""
    # A window's first token cannot be trained, so even without overlap it repeats the one before.
    overlap = max(overlap, 1)
    parts = [Completion(ids[:length])]
    for start in range(length - overlap, len(ids) - overlap, length - overlap):
        part = ids[start : start + length]
        parts.append(Completion(part, trained=[False] * overlap + [True] * (len(part) - overlap)))
    return parts


class BinPacker:
    """Opens each bin with the window that has waited longest, and fills it with the largest ones that fit."""

    def __init__(self, capacity: int, buffer: int = BUFFER_WINDOWS) -> None:
        self._capacity, self._buffer = capacity, buffer
        self._waiting: dict[int, Completion] = {}  # by arrival
        self._by_size: list[tuple[int, int]] = []  # (size, -arrival), so that the oldest of a size goes first
        self._arrivals = self._tokens = 0

    @property
    def waiting(self) -> list[Completion]:
        return list(self._waiting.values())

    def hold(self, window: Completion) -> None:
        self._arrivals += 1
        self._tokens += len(window.ids)
        self._waiting[self._arrivals] = window
        insort(self._by_size, (len(window.ids), -self._arrivals))

    def add(self, window: Completion) -> Iterator[Group]:
        self.hold(window)
        if len(self._waiting) >= self._buffer and self._tokens >= 4 * self._capacity:
            oldest = next(iter(self._waiting))
            yield self._bin(bisect_left(self._by_size, (len(self._waiting[oldest].ids), -oldest)))

    def flush(self) -> Iterator[Group]:
        while self._waiting:
            yield self._bin(len(self._by_size) - 1)

    def _bin(self, index: int) -> Group:
        room, arrivals = self._capacity, []
        while index >= 0:
            size, negated = self._by_size.pop(index)
            room -= size
            arrivals.append(-negated)
            index = bisect_right(self._by_size, (room, 0)) - 1
        self._tokens -= self._capacity - room
        return Group(Prompt([]), [self._waiting.pop(arrival) for arrival in sorted(arrivals)])
