"""Which of a source's rows are read: a slice of its split, such as train[:2%], and the first `data.max_rows`."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from runner.core.errors import Refusal

_SLICED = re.compile(r"([\w.-]*)\[\s*(-?\d[\d_]*%?)?\s*:\s*(-?\d[\d_]*%?)?\s*\]")

Window = tuple[int, int | None]


@dataclass(frozen=True)
class Selection:
    start: str = ""
    stop: str = ""
    max_rows: int | None = None

    @classmethod
    def of(cls, split: str | None, max_rows: int | None) -> "tuple[str | None, Selection]":
        """The split's own name, and the rows to take of it."""
        if split is None or not set(split) & set("[]"):
            return split, cls(max_rows=max_rows)
        found = _SLICED.fullmatch(split.strip())
        bounds = [(bound or "").replace("_", "") for bound in found.groups()[1:]] if found else []
        if not found or any(bound.endswith("%") and abs(int(bound[:-1])) > 100 for bound in bounds):
            raise Refusal(
                f"The split {split} has no slice that can be read. Write one as in train[:2%] or train[100:200]."
            )
        return found[1] or None, cls(bounds[0] or "0", bounds[1], max_rows)

    @property
    def is_sliced(self) -> bool:
        return bool(self.start)

    @property
    def needs_total(self) -> bool:
        return any("%" in bound or "-" in bound for bound in (self.start, self.stop))

    def windows(self, parts: Sequence[Callable[[], Iterator[object]]]) -> list[Window]:
        """For each part, given as a way to read it, the rows to take. It counts no further than it must."""
        sizes = [sum(1 for _ in rows()) for rows in parts] if self.needs_total else []
        start, stop = _row(self.start or "0", sum(sizes)), _row(self.stop, sum(sizes)) if self.stop else None
        if self.max_rows is not None:
            stop = start + self.max_rows if stop is None else min(stop, start + self.max_rows)
        windows: list[Window] = []
        for index, rows in enumerate(parts):
            windows.append((start, stop))
            if (needed := start if stop is None else stop) and index < len(parts) - 1:
                size = sizes[index] if sizes else sum(1 for _ in islice(rows(), needed))
                start, stop = max(start - size, 0), None if stop is None else max(stop - size, 0)
        return windows


def _row(bound: str, total: int) -> int:
    """Rounded as `datasets` does."""
    row = round(int(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
    return max(total + row, 0) if row < 0 else row
