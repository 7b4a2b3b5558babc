"""The rewards that score a model's answers."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class RewardSpec:
    """Which rewards are called, how they read an answer, and what those that are models or judges run with."""

    entries: tuple[str, ...]  # as the user wrote them, such as math:solution, judge:rubric.yaml or a folder
    timeout: float | None = None  # seconds for one call of one reward; None: no limit
    # The rewards read a completion just as it was sampled, thought included, and a column's cell as it is printed.
    verbatim: bool = False

    # For reward models.
    compute_dtype: str = "fp32"
    trust_remote_code: bool = False

    # For judges.
    cache_dir: Path | None = None  # where verdicts are kept; None: they are not
