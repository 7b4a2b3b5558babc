"""`data.overlong=auto`: a few rows that are too long are dropped, and more than that are refused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.config.sections.data import MAX_OVERLONG_SHARE, DataConfig
from runner.core.errors import Refusal
from runner.core.wording import counted
from runner.data.sources import Source

# A stream is judged on this many rows before training, and from then on by all that a pass has read.
STREAM_SAMPLE_ROWS = 1000


@dataclass
class LengthCount:
    """How many rows of one source met the length limit, and how many lost an answer to it."""

    rows: int = 0
    # The rows that did, by the `data.max_length` that would keep them whole.
    needed: Counter[int] = field(default_factory=Counter)

    def add(self, needed: int | None) -> None:
        self.rows += 1
        if needed is not None:
            self.needed[needed] += 1

    @property
    def allowed(self) -> int:
        """Return how many rows may be dropped without being asked to."""
        return int(self.rows * MAX_OVERLONG_SHARE)

    def sufficient_length(self) -> int:
        """Return the least length at which only the allowed number is dropped, or 0 if that is so already."""
        lengths = sorted(self.needed.elements(), reverse=True)
        return lengths[self.allowed] if len(lengths) > self.allowed else 0

    def as_data(self) -> list[Any]:
        return [self.rows, [list(each) for each in self.needed.items()]]

    @classmethod
    def from_data(cls, stored: Sequence[Any]) -> "LengthCount":
        return cls(stored[0], Counter(dict(stored[1])))


def describe_limit(data: DataConfig, reserved_tokens: int) -> str:
    kept = f" less the {reserved_tokens} tokens kept for sampling" if reserved_tokens else ""
    return f"data.max_length={data.max_length}{kept}"


def refuse_if_many_are_overlong(
    data: DataConfig, reserved_tokens: int, sources: Sequence[Source], counts: Sequence[LengthCount]
) -> None:
    """Each source is judged alone, so that a small one of a mix cannot vanish beside a large one."""
    if data.overlong != "auto":
        return
    causes = [
        f"{source.name} would lose {count.needed.total():,} of {'the first ' if data.streaming else 'its '}"
        f"{counted(count.rows, 'row')} ({count.needed.total() / count.rows:.1%})"
        for source, count in zip(sources, counts, strict=True)
        if count.needed.total() > count.allowed
    ]
    if not causes:
        return
    longest = max(length for count in counts for length in count.needed)
    sufficient = max(count.sufficient_length() for count in counts)
    cheaper = f" A length of {sufficient} keeps {1 - MAX_OVERLONG_SHARE:.0%}." if sufficient < longest else ""
    raise Refusal(
        f"{', and '.join(causes)} for being longer than {describe_limit(data, reserved_tokens)}. "
        f"Set data.max_length={longest} to keep them all.{cheaper} "
        "Or cut them with data.overlong=truncate, or do without them with data.overlong=drop."
    )
