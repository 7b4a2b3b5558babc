"""Counts the rows that are dropped for their length, and refuses a source that would lose more than a few."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.core.errors import Refusal, counted
from runner.data.sources import Source
from runner.specs.data import LengthSpec

MAX_OVERLONG_SHARE = 0.02


@dataclass
class LengthCount:
    """Counts the rows of one source that were checked against the length limit, and those that were too long."""

    rows: int = 0
    # The rows that did, by the `data.max_length` that would keep them whole.
    needed: Counter[int] = field(default_factory=Counter)
    counts_answers: bool = False  # the source has lists, and each of their answers is counted as a row

    def add(self, needed: int | None) -> None:
        """Count a row. `needed` is the `max_length` that would have kept a dropped answer, or None if none was."""
        self.rows += 1
        if needed is not None:
            self.needed[needed] += 1

    @property
    def noun(self) -> str:
        """Return the word for what is counted."""
        if self.counts_answers:
            return "answer"
        return "row"

    @property
    def dropped(self) -> int:
        """Return how many rows had an answer dropped for its length."""
        return self.needed.total()

    @property
    def allowed(self) -> int:
        """Return how many rows the policy `drop_few` may drop before the data is refused."""
        return int(self.rows * MAX_OVERLONG_SHARE)

    def sufficient_length(self) -> int:
        """Return the smallest `max_length` that drops at most `allowed` rows, or 0 if the current one does."""
        if self.dropped <= self.allowed:
            return 0
        return sorted(self.needed.elements(), reverse=True)[self.allowed]

    def as_data(self) -> list[Any]:
        """Return the counts as JSON-serializable lists."""
        return [self.rows, [list(pair) for pair in self.needed.items()], self.counts_answers]

    @classmethod
    def from_data(cls, stored: Sequence[Any]) -> "LengthCount":
        """Rebuild the counts from the result of `as_data`."""
        return cls(stored[0], Counter(dict(stored[1])), *stored[2:])


def describe_limit(limits: LengthSpec) -> str:
    """Return the length limit as text for a message, with any tokens that are reserved for sampling."""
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
                f"{source.name} would lose {count.dropped:,} of {scope} {counted(count.rows, count.noun)} "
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
