"""Runs that differ only in their seed as one contestant, measured on two separate halves of the held-out prompts."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from runner.use.compare.entries import Entry
from runner.use.compare.measures import RESAMPLES, Bootstrap, Estimate
from runner.use.compare.provenance import training_keys
from runner.use.compare.scores import ModelScores, is_choosing

SEED = "train.seed"


@dataclass
class Line:
    """A run, or a model that runs started from."""

    name: str
    entry: Entry | None
    scores: ModelScores
    measures: dict[str, Estimate] = field(default_factory=dict)  # on all prompts
    start: "Line | None" = None
    rank: int | None = None
    gap: Estimate | None = None  # to the first
    flag: str | None = None  # how it has wrecked its model
    is_tuned: bool = False  # of a start
    choosing: dict[str, Estimate] = field(default_factory=dict)
    reporting: dict[str, Estimate] = field(default_factory=dict)
    shortfall: float = 0.0  # on the choosing prompts


@dataclass(frozen=True)
class Seeds:
    """One measure of each seed of a setting."""

    each: list[Estimate]

    @property
    def value(self) -> float:
        return float(np.mean([estimate.value for estimate in self.each]))

    @property
    def range(self) -> tuple[float, float]:
        return min(estimate.value for estimate in self.each), max(estimate.value for estimate in self.each)

    @property
    def mean(self) -> Estimate:
        """Its interval covers the prompts only."""
        resampled, per_prompt = ([getattr(e, name) for e in self.each] for name in ("resampled", "per_prompt"))
        return Estimate(self.value, np.mean(resampled, 0), np.mean(per_prompt, 0))

    def over(self, other: "Seeds | Estimate") -> Estimate:
        """The paired difference. Its interval covers the prompts, and the seeds too where there are several."""
        sides = [self, other] if isinstance(other, Seeds) else [self]
        gap = self.mean - (other.mean if isinstance(other, Seeds) else other)
        if not (freedom := sum(len(side.each) - 1 for side in sides)):
            return gap
        pooled = sum((estimate.value - side.value) ** 2 for side in sides for estimate in side.each) / freedom
        error = (pooled * sum(1 / len(side.each) for side in sides)) ** 0.5
        luck = error * np.random.default_rng(1).standard_t(freedom, RESAMPLES // 2)
        return Estimate(gap.value, gap.resampled + np.concatenate([luck, -luck]), gap.per_prompt)


@dataclass(eq=False)
class Contestant:
    """One setting."""

    name: str
    lines: list[Line]

    @property
    def entries(self) -> list[Entry]:
        return [line.entry for line in self.lines if line.entry]

    @property
    def method(self) -> str:
        config = self.entries[0].config
        return config.rl_method.name if config else self.name

    @property
    def start(self) -> Line | None:
        return self.lines[0].start

    @property
    def flag(self) -> str | None:
        return next((line.flag for line in self.lines if line.flag), None)

    def choosing(self, measure: str) -> Seeds:
        return Seeds([line.choosing[measure] for line in self.lines])

    def reporting(self, measure: str) -> Seeds:
        return Seeds([line.reporting[measure] for line in self.lines])

    def standing(self, order: Sequence[str], *, allow_flagged: bool) -> list[float]:
        """Lowest first. Few prompts give many equal accuracies, which the size of the misses tells apart."""
        first, *others = (-self.choosing(name).value for name in order)
        shortfall = float(np.mean([line.shortfall for line in self.lines])) if order[0] == "accuracy" else 0.0
        return [bool(self.flag) and not allow_flagged, round(first, 9), shortfall, *others]


def contestants_of(runs: Sequence[Line]) -> list[Contestant]:
    """A second run with the same settings and the same seed is no further seed, and stands alone."""
    groups: dict[object, list[Line]] = defaultdict(list)
    seen: Counter[object] = Counter()
    for line in runs:
        assert line.entry is not None
        settings = training_keys(line.entry.config) if line.entry.config else {"name": line.name}
        seed = settings.pop(SEED, None)
        key = (repr(settings), id(line.start), line.entry.step)
        seen[key, seed] += 1
        groups[key, seen[key, seed]].append(line)
    return [Contestant(_name(lines), lines) for lines in groups.values()]


def _name(lines: Sequence[Line]) -> str:
    if len(lines) == 1:
        return lines[0].name
    names = {re.sub(rf"\+?{re.escape(SEED)}-\d+", "", line.name).lstrip("+") for line in lines}
    return f"{(len(names) == 1 and names.pop()) or lines[0].name} ({len(lines)} seeds)"


def halves(line: Line, keys: Sequence[str]) -> tuple[list[str], list[str]]:
    """The rows to choose on, and those to report on. The first are all if the second would be."""
    choosing = [key for key in keys if is_choosing(line.scores.rows[key].prompt)]
    reporting = sorted(set(keys) - set(choosing))
    return (choosing, reporting) if choosing else (reporting, [])


def measure_all(
    lines: Sequence[Line], keys: Sequence[str], *, is_reward_model: bool, across: bool
) -> list[dict[str, Estimate]]:
    """Each line's measures on these rows, under the same resamplings."""
    if not keys:
        return [{} for _ in lines]
    bootstrap = Bootstrap([lines[0].scores.rows[key] for key in keys], across=across)
    # Models may have answered different prompts, and a reward need not apply to every answer.
    rewarded = [key for key in keys if all(line.scores.rows[key].reward is not None for line in lines)]
    found = []
    for line in lines:
        measures = bootstrap.measure([line.scores.rows[key] for key in keys], is_reward_model=is_reward_model)
        if reward := bootstrap.reward([line.scores.rows[key] for key in rewarded]):
            measures = {"reward": reward, **measures}
        if line.entry and not line.start:  # these two are changes since a start
            measures = {name: value for name, value in measures.items() if name not in ("ratio_accuracy", "drift")}
        found.append(measures)
    return found
