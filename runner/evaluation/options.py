"""The options of a comparison: those that decide the runs' scores, and those that only decide their ranking."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.core.input_labels import with_input_labels
from runner.core.rankings import DEFAULT_ROWS
from runner.core.redaction import redact_url
from runner.core.urls import is_url
from runner.specs.data import DataSpec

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
    threshold: float | None = None  # in place of each run's own data.threshold
    # A round of a race answers only this many of the choosing prompts, and skips the log-probs unless it ranks by them.
    round_prompts: int | None = None
    log_probs: bool = True

    @property
    def data_name(self) -> str:
        """Return how messages name the file of `data`, which is without the credentials of a URL."""
        path = self.data or ""
        if is_url(path):
            return redact_url(path)
        return path

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ScoringOptions":
        """Rebuild the options from the result of `asdict`."""
        options = cls(**stored)
        if not stored["task"]:
            return options
        return replace(options, task=Task(**stored["task"]))


def shared_threshold(specs: Sequence[DataSpec]) -> float | None:
    """Return the `data.threshold` by which to score all these runs, or None if each keeps its own.

    Runs on the same data need the same references, though only some of their methods read a threshold. Of several, the
    highest is taken, so that no reference is a bad answer for any run.
    """
    paths = {tuple(with_input_labels(source.path) for source in spec.all_sources) for spec in specs}
    if len(paths) != 1 or len(specs[0].sources) > 1:  # the entries of a mix have thresholds of their own
        return None
    thresholds = [spec.sources[0].threshold for spec in specs]
    return max((threshold for threshold in thresholds if threshold is not None), default=None)


@dataclass(frozen=True, kw_only=True)
class RankingOptions:
    """How scored runs are ranked. No model has to be scored again when these change."""

    by: str | None = None  # None: the first of `RANKINGS` that the rows have
    allow_flagged: bool = False
    retain_limit: float | None = None  # None: each run's own retain.limit, or else the default for its start
