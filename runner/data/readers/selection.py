"""Selects which of a source's rows are read: a slice of its split, such as train[:2%], and the first `max_rows`."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from runner.core.errors import Refusal

_SLICED = re.compile(r"([\w.-]*)\[\s*(-?\d[\d_]*%?)?\s*:\s*(-?\d[\d_]*%?)?\s*\]")

# The first row to take of one file, and the row to stop before, or None for the file's end.
RowRange = tuple[int, int | None]


@dataclass(frozen=True)
class Selection:
    """The bounds of a slice as they were written, such as "2%", and a limit on the rows within it."""

    start: str = ""  # empty only if there is no slice
    stop: str = ""
    max_rows: int | None = None

    @classmethod
    def parse(cls, split: str | None, max_rows: int | None) -> "tuple[str | None, Selection]":
        """Parse a split such as "train[:2%]" into its name and a `Selection`. Refuse a malformed slice."""
        if split is None or not set(split) & set("[]"):
            return split, cls(max_rows=max_rows)
        found = _SLICED.fullmatch(split.strip())
        if found:
            name, start, stop = found.groups("")
            bounds = [start.replace("_", "") or "0", stop.replace("_", "")]
            if all(abs(int(bound[:-1])) <= 100 for bound in bounds if bound.endswith("%")):
                return name or None, cls(bounds[0], bounds[1], max_rows)
        raise Refusal(f"The split {split} has no slice that can be read. Write one as in train[:2%] or train[100:200].")

    @property
    def is_sliced(self) -> bool:
        """True if the split was written with a slice."""
        return bool(self.start)

    @property
    def needs_total(self) -> bool:
        """True if a bound is a share of all the rows, or counts from their end."""
        return any("%" in bound or "-" in bound for bound in (self.start, self.stop))

    @property
    def settings(self) -> list[tuple[str, object]]:
        """Return the fields that are set, with their values, for a source's identity."""
        fields = [("start", self.start), ("stop", self.stop), ("max_rows", self.max_rows)]
        return [(name, value) for name, value in fields if value not in ("", None)]

    def row_ranges(self, parts: Sequence[Callable[[], Iterator[object]]]) -> list[RowRange]:
        """Return the (start, stop) rows to take of each file. `parts` has a function for each that yields its rows.

        Files are read to count their rows, but no further than needed.
        """
        sizes = []
        if self.needs_total:
            sizes = [sum(1 for _ in read()) for read in parts]
        start, stop = self._bounds(sum(sizes))

        ranges: list[RowRange] = []
        for index, read in enumerate(parts):
            ranges.append((start, stop))
            # The bounds are moved past this part, unless they no longer depend on its size.
            furthest = stop
            if furthest is None:
                furthest = start
            if not furthest or index == len(parts) - 1:
                continue
            if sizes:
                size = sizes[index]
            else:
                size = sum(1 for _ in islice(read(), furthest))
            start = max(start - size, 0)
            if stop is not None:
                stop = max(stop - size, 0)
        return ranges

    def _bounds(self, total: int) -> RowRange:
        """Return the (start, stop) rows over all files together. `total` matters only with `needs_total`."""
        start = _row_number(self.start or "0", total)
        stops = []
        if self.stop:
            stops.append(_row_number(self.stop, total))
        if self.max_rows is not None:
            stops.append(start + self.max_rows)
        return start, min(stops, default=None)


def _row_number(bound: str, total: int) -> int:
    """Convert a slice bound such as "100", "-5" or "2%" to a row index, rounding as `datasets` does."""
    if bound.endswith("%"):
        row = round(int(bound[:-1]) * total / 100)
    else:
        row = int(bound)
    if row < 0:
        return max(total + row, 0)
    return row
