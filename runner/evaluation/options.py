"""The options of a comparison: those that decide the runs' scores, and those that only decide their ranking."""

from dataclasses import dataclass, replace
from typing import Any

from runner.core.rankings import DEFAULT_ROWS

DEFAULT_ANSWERS = 3


@dataclass(frozen=True)
class Task:
    """The weighted rewards that score every run's answers, and the maximum length of an answer."""

    rewards: list[str]
    weights: list[float]
    max_new_tokens: int


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """The options that a run's scores depend on. The fields are part of the cache key of stored scores."""

    rows: int = DEFAULT_ROWS
    data: str | None = None  # None: each run's held-out rows
    task: Task | None = None
    trust_code: bool = False
    retain: str | None = None  # None: each run's own retain.path
    # A round of a race answers only this many of the choosing prompts, and skips the log-probs unless it ranks by them.
    round_prompts: int | None = None
    log_probs: bool = True

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ScoringOptions":
        """Rebuild the options from the result of `asdict`."""
        options = cls(**stored)
        if not stored["task"]:
            return options
        return replace(options, task=Task(**stored["task"]))


@dataclass(frozen=True, kw_only=True)
class RankingOptions:
    """How scored runs are ranked. No model has to be scored again when these change."""

    by: str | None = None  # None: the first of `RANKINGS` that the rows have
    allow_flagged: bool = False
    retain_limit: float | None = None  # None: each run's own retain.limit, or else the default for its start
