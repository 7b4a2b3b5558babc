"""What a comparison can be asked for."""

from dataclasses import dataclass, replace
from typing import Any

from runner.core.rankings import DEFAULT_ROWS

DEFAULT_ANSWERS = 3


@dataclass(frozen=True)
class Task:
    """The rewards that every run's answers are judged by."""

    rewards: list[str]
    weights: list[float]
    max_new_tokens: int


@dataclass(frozen=True, kw_only=True)
class Options:
    """All that a run's scores depend on, beside the run."""

    rows: int = DEFAULT_ROWS
    data: str | None = None
    task: Task | None = None
    trust_code: bool = False
    retain: str | None = None  # None: each run's own retain.path
    # A round of a race answers only this many of the choosing prompts, and skips the log-probs unless it ranks by them.
    round_prompts: int | None = None
    log_probs: bool = True

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Options":
        return replace(cls(**stored), task=Task(**stored["task"]) if stored["task"] else None)


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How scored runs are ranked. A change of these scores nothing again."""

    by: str | None = None  # None: the first of `RANKINGS` that the rows have
    allow_flagged: bool = False
    retain_limit: float | None = None  # None: each run's own retain.limit, or else the default for its start
