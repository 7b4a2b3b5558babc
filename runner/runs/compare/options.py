"""What a comparison can be asked for."""

from dataclasses import dataclass

DEFAULT_ROWS = 500
DEFAULT_ANSWERS = 3
ANSWER_TOKENS = 64
REWARD_PROMPTS = 100
RANKINGS = ("reward", "accuracy", "ratio_accuracy", "logp")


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
