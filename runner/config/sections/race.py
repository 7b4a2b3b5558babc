"""The `race` section."""

import re
from dataclasses import dataclass

from runner.core.options import option
from runner.core.rankings import DEFAULT_ROWS, RANKINGS

UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
TIME_PART = r"(\d+(?:\.\d+)?)([dhms])"


@dataclass(kw_only=True)
class RaceConfig:
    """How long a race may take, which learning rates it tries, and how it ranks its jobs."""

    budget: str | None = None  # a time, such as 2h or 1h30m
    rates: int = option(5, at_least=1, below=41)  # how many learning rates a method starts with, unless train.lr is set
    extensions: int = option(3, at_least=0)  # how many more it may get, while its best lies at an edge

    # These mean what the flags of `compare` mean.
    by: str | None = option(None, choices=RANKINGS)
    rewards: list[str] = option(list)
    rows: int = option(DEFAULT_ROWS, at_least=2)
    allow_flagged: bool = False

    @property
    def budget_seconds(self) -> float | None:
        """None if there is no budget, or it is not a time."""
        if not re.fullmatch(f"(?:{TIME_PART})+", self.budget or ""):
            return None
        return sum(float(number) * UNIT_SECONDS[unit] for number, unit in re.findall(TIME_PART, self.budget or ""))
