"""Runs that differ only in their seed as one contestant, measured on two separate halves of the held-out prompts."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from runner.evaluation.answers.scores import ModelScores, is_choosing
from runner.evaluation.entries import Entry
from runner.evaluation.measures.answers import PerPrompt
from runner.evaluation.measures.estimates import MEASURES, OF_ANSWERS, RESAMPLES, Bootstrap, Estimate
from runner.evaluation.measures.flags import Flag, reasons

SEED = "train.seed"
NET_GAIN = "net_gain"  # a line's gain in answers over its start, net of length


@dataclass
class Line:
    """A run, or a model that runs started from."""

    name: str
    entry: Entry | None
    scores: ModelScores
    per_prompt: PerPrompt = field(default_factory=dict)  # of its answers
    measures: dict[str, Estimate] = field(default_factory=dict)  # on all prompts
    start: "Line | None" = None
    rank: int | None = None
    gap: Estimate | None = None  # to the first
    flags: list[Flag] = field(default_factory=list)
    retain_limit: float | None = None
    is_tuned: bool = False  # of a start
    choosing: dict[str, Estimate] = field(default_factory=dict)
    reporting: dict[str, Estimate] = field(default_factory=dict)

    @property
    def flag(self) -> str | None:
        return reasons(self.flags)

    @property
    def forgetting(self) -> float | None:
        return self.scores.forgetting.kl if self.scores.forgetting else None

    @property
    def answer_measure(self) -> str | None:
        """Return the best measure of its answers that it has."""
        return next((name for name in OF_ANSWERS if name in self.per_prompt), None)

    @property
    def gain(self) -> Estimate | None:
        """Return how much better its answers are than its start's, on all prompts."""
        name = self.answer_measure
        return self.measures[name] - self.start.measures[name] if name and self.start else None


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
        run = self.entries[0].run
        return run.method.name if run else self.name

    @property
    def start(self) -> Line | None:
        return self.lines[0].start

    @property
    def flags(self) -> list[Flag]:
        """Return the flags of one of its seeds, if at least half of them are flagged."""
        flagged = [line for line in self.lines if line.flags]
        return flagged[0].flags if 2 * len(flagged) >= len(self.lines) else []

    @property
    def flag(self) -> str | None:
        return reasons(self.flags)

    @property
    def only_forgot(self) -> bool:
        """True if it is flagged, and for nothing but its forgetting."""
        return bool(self.flags) and all(flag.is_forgetting for flag in self.flags)

    @property
    def forgetting(self) -> float | None:
        values = [line.forgetting for line in self.lines if line.forgetting is not None]
        return float(np.mean(values)) if values else None

    def choosing(self, measure: str) -> Seeds:
        return Seeds([line.choosing[measure] for line in self.lines])

    def reporting(self, measure: str) -> Seeds:
        return Seeds([line.reporting[measure] for line in self.lines])

    def overall(self, measure: str) -> Seeds:
        return Seeds([line.measures[measure] for line in self.lines])


def contestants_of(runs: Sequence[Line]) -> list[Contestant]:
    """A second run with the same settings and the same seed is no further seed, and stands alone."""
    groups: dict[object, list[Line]] = defaultdict(list)
    seen: Counter[object] = Counter()
    for line in runs:
        assert line.entry is not None
        settings = dict(line.entry.training_keys) if line.entry.run else {"name": line.name}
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
    found = []
    for line in lines:
        measures = bootstrap.measure([line.scores.rows[key] for key in keys], is_reward_model=is_reward_model)
        measures |= {name: mean for name, values in line.per_prompt.items() if (mean := bootstrap.mean(values))}
        if line.entry and not line.start:  # these two are changes since a start
            measures = {name: value for name, value in measures.items() if name not in ("ratio_accuracy", "drift")}
        found.append({name: measures[name] for name in (*MEASURES, NET_GAIN) if name in measures})
    return found
