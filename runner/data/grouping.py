"""Turns a sequence of encoded rows into a method's groups, for cached data and for streams alike.

fitting.py looks at one row at a time, and lists/ at the rows of one prompt. This adds what depends on their neighbours:
the bins that windows of raw text are packed into, and the order of the sides of pairs that are taken apart.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from runner.core.group import Completion, Group
from runner.core.prompt import Prompt
from runner.data.encode import Encoded
from runner.data.lists.fitting import ListFitter
from runner.data.overlong import LengthCount
from runner.data.records import Place, Tally
from runner.data.sources import Source

# Where nothing is shuffled, pairs are unpaired in blocks of this many, chosen sides first, as TRL does.
UNPAIR_BLOCK = 1000
BUFFER_WINDOWS = 512


class Origin(NamedTuple):
    """Where a row stands in the data."""

    source: Source
    place: Place


class RankedGroup(NamedTuple):
    """A finished group, with its sort rank and the origins of the rows that it was made from."""

    rank: int
    group: Group
    origins: list[Origin]  # in file order


# A bin, with the origins of its documents.
_Bin = tuple[Group, list[Origin]]


class BinPacker:
    """Packs windows of text into bins. A bin takes the largest that fit, after the oldest until `flush`."""

    def __init__(self, capacity: int, buffer: int = BUFFER_WINDOWS) -> None:
        self._capacity = capacity
        self._buffer = buffer
        self._waiting: dict[int, Completion] = {}  # by arrival
        self._origins: dict[int, Origin] = {}  # of the windows' documents, by arrival
        self._by_size: list[tuple[int, int]] = []  # (size, -arrival), so that the oldest of a size goes first
        self._arrivals = 0
        self._waiting_tokens = 0

    @property
    def waiting(self) -> list[Completion]:
        """Return the windows that are in no bin yet, oldest first."""
        return list(self._waiting.values())

    def hold(self, window: Completion, origin: Origin | None = None) -> None:
        """Add a window to the buffer, without emitting a bin."""
        self._arrivals += 1
        if origin is not None:
            self._origins[self._arrivals] = origin
        self._waiting_tokens += len(window.ids)
        self._waiting[self._arrivals] = window
        insort(self._by_size, (len(window.ids), -self._arrivals))

    def add(self, window: Completion, origin: Origin | None = None) -> Iterator[_Bin]:
        """Add a window to the buffer, and yield a bin if enough windows are waiting to fill it well."""
        self.hold(window, origin)
        if len(self._waiting) >= self._buffer and self._waiting_tokens >= 4 * self._capacity:
            oldest = next(iter(self._waiting))
            yield self._fill_bin(bisect_left(self._by_size, (len(self._waiting[oldest].ids), -oldest)))

    def flush(self) -> Iterator[_Bin]:
        """Yield bins until no window is waiting."""
        while self._waiting:
            yield self._fill_bin(len(self._by_size) - 1)

    def _fill_bin(self, index: int) -> _Bin:
        """Remove the window at `index` of `_by_size` and the largest that fit with it, and return them as a bin."""
        room = self._capacity
        arrivals = []
        while index >= 0:
            size, negated_arrival = self._by_size.pop(index)
            room -= size
            arrivals.append(-negated_arrival)
            index = bisect_right(self._by_size, (room, 0)) - 1
        self._waiting_tokens -= self._capacity - room
        arrivals.sort()
        origins = [self._origins.pop(arrival) for arrival in arrivals if arrival in self._origins]
        return Group(Prompt([]), [self._waiting.pop(arrival) for arrival in arrivals]), list(dict.fromkeys(origins))


class Grouper:
    """Turns a sequence of encoded rows into a method's groups, and packs raw text into bins.

    Each group comes with a rank. A stable sort by rank gives the order in which unshuffled data is trained on: the
    chosen sides of a block of pairs, then their rejected sides, then the next block.
    """

    def __init__(self, lists: ListFitter, lengths: LengthCount) -> None:
        """Every row to which the length limit applies is counted in `lengths`."""
        self._lists = lists
        self._fitter = lists.fitter
        self.lengths = lengths
        self.packer = BinPacker(self._fitter.limits.max_length)
        self.kept_rows = 0  # the rows that have given a group

    @property
    def next_rank(self) -> int:
        """Return the lowest rank that a group can still get."""
        return 2 * (self.kept_rows // UNPAIR_BLOCK)

    def add(self, rows: Sequence[Encoded], source: Source, tally: Tally) -> list[RankedGroup]:
        """Add a row, or the gathered rows of one prompt, and return the groups that are now complete."""
        row = rows[0]
        if self._lists.takes(row):
            placed = self._lists.fit(rows, source, tally, self.lengths)
        else:
            placed = [(group, [row.place]) for group in self._fitter.fit(row, source, tally, self.lengths)]

        ranked = []
        for group, places in placed:
            origins = [Origin(source, place) for place in sorted(set(places))]
            if self._fitter.kind == "text":
                ranked += [RankedGroup(0, *full_bin) for full_bin in self.packer.add(group.completions[0], origins[0])]
            elif _is_rejected_side(row, group):
                ranked.append(RankedGroup(self.next_rank + 1, group, origins))
            else:
                ranked.append(RankedGroup(self.next_rank, group, origins))
        if placed:
            self.kept_rows += 1
        return ranked

    def flush(self) -> list[RankedGroup]:
        """Pack the text that is still buffered, and return those last bins."""
        return [RankedGroup(0, *last_bin) for last_bin in self.packer.flush()]

    def add_all(self, prompts: Iterable[Sequence[Encoded]], source: Source, tally: Tally) -> Iterator[RankedGroup]:
        """Add the rows of each prompt and then flush, yielding every group."""
        for rows in prompts:
            yield from self.add(rows, source, tally)
        yield from self.flush()


def _is_rejected_side(row: Encoded, group: Group) -> bool:
    """True if the group is the rejected half of a pair, or an undesirable answer of a list, that was taken apart."""
    return row.form in ("pairs", "scored") and bool(group.completions) and group.completions[0].label is False
