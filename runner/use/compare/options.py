"""What a comparison can be asked for."""

from dataclasses import dataclass, replace
from typing import Any

from runner.config.race import DEFAULT_ROWS, RANKINGS

__all__ = ["ANSWER_TOKENS", "DEFAULT_ANSWERS", "DEFAULT_ROWS", "RANKINGS", "REWARD_PROMPTS", "Options", "Task"]

DEFAULT_ANSWERS = 3
ANSWER_TOKENS = 64
REWARD_PROMPTS = 100


@dataclass(frozen=True)
class Task:
    """The rewards that every run's answers are judged by."""

    rewards: list[str]
    weights: list[float]
    max_new_tokens: int


@dataclass(frozen=True)
class Options:
    """All that a run's scores depend on, beside the run."""

    rows: int
    answers: int
    data: str | None
    task: Task | None
    trust_code: bool

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Options":
        return replace(cls(**stored), task=Task(**stored["task"]) if stored["task"] else None)
