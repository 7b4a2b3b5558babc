"""Counts the rows that are dropped for their length, and refuses a source that would lose more than a few."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.core.errors import Refusal
from runner.core.wording import counted
from runner.data.sources import Source
from runner.specs.data import LengthSpec

MAX_OVERLONG_SHARE = 0.02


@dataclass
class LengthCount:
    """How many rows of one source met the length limit, and how many lost an answer to it."""

    rows: int = 0
    # The rows that did, by the `data.max_length` that would keep them whole.
    needed: Counter[int] = field(default_factory=Counter)

    def add(self, needed: int | None) -> None:
        """Count a row, with the length that it would need if it lost an answer."""
        self.rows += 1
        if needed is not None:
            self.needed[needed] += 1

    @property
    def dropped(self) -> int:
        """Return how many rows lost an answer."""
        return self.needed.total()

    @property
    def allowed(self) -> int:
        """Return how many rows may be dropped without being asked to."""
        return int(self.rows * MAX_OVERLONG_SHARE)

    def sufficient_length(self) -> int:
        """Return the least length at which only the allowed number is dropped, or 0 if that is so already."""
        if self.dropped <= self.allowed:
            return 0
        return sorted(self.needed.elements(), reverse=True)[self.allowed]

    def as_data(self) -> list[Any]:
        """Return the counts as JSON can hold them."""
        return [self.rows, [list(pair) for pair in self.needed.items()]]

    @classmethod
    def from_data(cls, stored: Sequence[Any]) -> "LengthCount":
        """Return the counts that `as_data` gave."""
        return cls(stored[0], Counter(dict(stored[1])))


def describe_limit(limits: LengthSpec) -> str:
    """Return the length limit as a message names it."""
    if limits.reserved_tokens:
        return f"data.max_length={limits.max_length} less the {limits.reserved_tokens} tokens kept for sampling"
    return f"data.max_length={limits.max_length}"


def refuse_if_many_are_overlong(limits: LengthSpec, sources: Sequence[Source], counts: Sequence[LengthCount]) -> None:
    """Refuse the data if a source loses more rows than the policy `drop_few` allows.

    Each source is judged alone, so that a small one of a mix cannot vanish beside a large one.
    """
    if limits.overlong != "drop_few":
        return
    causes = []
    for source, count in zip(sources, counts, strict=True):
        if count.dropped > count.allowed:
            scope = "its"
            if source.spec.streaming:
                scope = "the first"
            causes.append(
                f"{source.name} would lose {count.dropped:,} of {scope} {counted(count.rows, 'row')} "
                f"({count.dropped / count.rows:.1%})"
            )
    if not causes:
        return

    longest = max(max(count.needed, default=0) for count in counts)
    sufficient = max(count.sufficient_length() for count in counts)
    cheaper = ""
    if sufficient < longest:
        cheaper = f" A length of {sufficient} keeps {1 - MAX_OVERLONG_SHARE:.0%}."
    raise Refusal(
        f"{', and '.join(causes)} for being longer than {describe_limit(limits)}. "
        f"Set data.max_length={longest} to keep them all.{cheaper} "
        "Or cut them with data.overlong=truncate, or do without them with data.overlong=drop."
    )
