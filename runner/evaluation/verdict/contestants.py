"""Groups the runs that differ only in their seed into contestants, and puts those in order.

The held-out prompts fall into two halves. Contestants are ordered on the choosing half, and claims about them are
tested on the reporting half. The start competes too, and a tie goes to the model that has changed least.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from runner.evaluation.entries import Entry
from runner.evaluation.measures.answers import PerPrompt
from runner.evaluation.measures.estimates import ANSWER_MEASURES, RESAMPLES, Estimate
from runner.evaluation.measures.flags import Flag, has_substantial_match, join_reasons
from runner.evaluation.measures.scores import ModelScores

SEED_KEY = "train.seed"
NET_GAIN = "net_gain"  # the name of a model's gain in answers over its start, net of length


@dataclass
class RankedModel:
    """One row of a ranking: a run, or a model that runs started from."""

    name: str
    entry: Entry | None  # None for a start
    scores: ModelScores
    start: "RankedModel | None" = None
    is_tuned: bool = False  # of a start

    # Its measures, by name.
    per_prompt: PerPrompt = field(default_factory=dict)  # of its answers
    measures: dict[str, Estimate] = field(default_factory=dict)  # on all prompts
    choosing: dict[str, Estimate] = field(default_factory=dict)
    reporting: dict[str, Estimate] = field(default_factory=dict)

    # How it stands.
    rank: int | None = None
    gap: Estimate | None = None  # to the first run
    flags: list[Flag] = field(default_factory=list)
    retain_limit: float | None = None

    @property
    def flag(self) -> str | None:
        """Return the reasons for the model's flags as one string, or None if it has no flags."""
        return join_reasons(self.flags)

    @property
    def forgetting(self) -> float | None:
        """Return the model's KL from the start on the retained prompts, or None if that was not measured."""
        if self.scores.forgetting is None:
            return None
        return self.scores.forgetting.kl

    @property
    def answer_measure(self) -> str | None:
        """Return the measure that rates the model's answers: "reward" if it has one, else "score", else None."""
        return next((name for name in ANSWER_MEASURES if name in self.per_prompt), None)

    @property
    def gain(self) -> Estimate | None:
        """Return the model's `answer_measure` minus its start's on all prompts, or None if it lacks either."""
        name = self.answer_measure
        if name is None or self.start is None:
            return None
        return self.measures[name] - self.start.measures[name]


@dataclass(frozen=True)
class SeedEstimates:
    """The estimates of one measure for each seed of a setting."""

    estimates: list[Estimate]

    @property
    def value(self) -> float:
        """Return the mean of the seeds' values."""
        return float(np.mean([estimate.value for estimate in self.estimates]))

    @property
    def range(self) -> tuple[float, float]:
        """Return the lowest and the highest of the seeds' values."""
        values = [estimate.value for estimate in self.estimates]
        return min(values), max(values)

    @property
    def mean(self) -> Estimate:
        """Return the estimate of the mean over the seeds. Its interval covers the choice of prompts only."""
        resampled = np.mean([estimate.resampled for estimate in self.estimates], 0)
        per_prompt = np.mean([estimate.per_prompt for estimate in self.estimates], 0)
        return Estimate(self.value, resampled, per_prompt)

    def minus(self, other: "SeedEstimates | Estimate") -> Estimate:
        """Return the paired difference. Its interval covers the prompts, and the seeds too where there are several."""
        if isinstance(other, SeedEstimates):
            gap = self.mean - other.mean
            settings = [self, other]
        else:
            gap = self.mean - other
            settings = [self]

        degrees_of_freedom = sum(len(setting.estimates) - 1 for setting in settings)
        if not degrees_of_freedom:
            return gap

        # Add the uncertainty of the means to each resampling, by Student's t with the seeds' pooled variance.
        squares = []
        for setting in settings:
            squares += [(estimate.value - setting.value) ** 2 for estimate in setting.estimates]
        pooled_variance = sum(squares) / degrees_of_freedom
        standard_error = (pooled_variance * sum(1 / len(setting.estimates) for setting in settings)) ** 0.5
        noise = standard_error * np.random.default_rng(1).standard_t(degrees_of_freedom, RESAMPLES // 2)
        return Estimate(gap.value, gap.resampled + np.concatenate([noise, -noise]), gap.per_prompt)


@dataclass(eq=False)
class Contestant:
    """A group of runs that differ only in their seed, and are ranked as one."""

    name: str
    models: list[RankedModel]

    @property
    def entries(self) -> list[Entry]:
        """Return the entry of each seed."""
        return [model.entry for model in self.models if model.entry]

    @property
    def method(self) -> str:
        """Return the name of the training method, or the contestant's own name for an external model."""
        return self.entries[0].method or self.name

    @property
    def start(self) -> RankedModel | None:
        """Return the model that all its seeds started from."""
        return self.models[0].start

    @property
    def flags(self) -> list[Flag]:
        """Return the first flagged seed's flags if at least half of the seeds are flagged, and else an empty list."""
        flagged = [model for model in self.models if model.flags]
        if 2 * len(flagged) < len(self.models):
            return []
        return flagged[0].flags

    @property
    def flag(self) -> str | None:
        """Return the reasons for the contestant's flags as one string, or None if it has no flags."""
        return join_reasons(self.flags)

    @property
    def only_forgot(self) -> bool:
        """True if the contestant is flagged for forgetting and for nothing else."""
        return bool(self.flags) and all(flag.is_forgetting for flag in self.flags)

    @property
    def forgetting(self) -> float | None:
        """Return the mean forgetting of its seeds, if that was measured."""
        values = [model.forgetting for model in self.models if model.forgetting is not None]
        if not values:
            return None
        return float(np.mean(values))

    def is_barred(self, allow_flagged: bool) -> bool:
        """True if the contestant cannot win, because it is flagged and flagged runs are not allowed."""
        return bool(self.flags) and not allow_flagged

    def choosing(self, measure: str) -> SeedEstimates:
        """Return each seed's estimate of a measure on the half of the prompts that winners are chosen on."""
        return SeedEstimates([model.choosing[measure] for model in self.models])

    def reporting(self, measure: str) -> SeedEstimates:
        """Return each seed's estimate of a measure on the half of the prompts that results are reported on."""
        return SeedEstimates([model.reporting[measure] for model in self.models])

    def overall(self, measure: str) -> SeedEstimates:
        """Return each seed's estimate of a measure on all the prompts."""
        return SeedEstimates([model.measures[measure] for model in self.models])

    def has_net_gain(self, measure: str) -> bool:
        """True if a length-adjusted gain in this measure is available on the reporting prompts."""
        first = self.models[0]
        return measure == first.answer_measure and NET_GAIN in first.reporting


def group_seeds(runs: Sequence[RankedModel]) -> list[Contestant]:
    """Group the runs that differ only in their seed into contestants. A duplicate seed starts a new contestant."""
    groups: dict[object, list[RankedModel]] = defaultdict(list)
    repeats: Counter[object] = Counter()
    for model in runs:
        assert model.entry is not None
        if model.entry.run:
            keys = dict(model.entry.training_keys)
        else:
            keys = {"name": model.name}
        seed = keys.pop(SEED_KEY, None)
        setting = (repr(keys), id(model.start), model.entry.step)
        repeats[setting, seed] += 1
        groups[setting, repeats[setting, seed]].append(model)
    return [Contestant(_contestant_name(models), models) for models in groups.values()]


def _contestant_name(models: Sequence[RankedModel]) -> str:
    """Return the name that the seeds share once the seed is taken out of it, or else that of the first."""
    name = models[0].name
    if len(models) == 1:
        return name
    seedless = [re.sub(rf"\+?{re.escape(SEED_KEY)}-\d+", "", model.name).lstrip("+") for model in models]
    if len(set(seedless)) == 1 and seedless[0]:
        name = seedless[0]
    return f"{name} ({len(models)} seeds)"


def order_contestants(contestants: Sequence[Contestant], by: str, *, allow_flagged: bool) -> list[Contestant]:
    """Return the contestants best first: those that beat their start, those that do not, and the barred ones."""
    gaining = []
    not_gaining = []
    barred = []
    for contestant in contestants:
        if contestant.is_barred(allow_flagged):
            barred.append(contestant)
        elif beats_start(contestant, by):
            gaining.append(contestant)
        else:
            not_gaining.append(contestant)

    ordered = []
    for remaining in (gaining, not_gaining, barred):
        while remaining:
            best = least_changed_of_the_best(remaining, by)
            ordered.append(best)
            remaining.remove(best)
    return ordered


def choose_run(leader: Contestant, by: str, *, allow_flagged: bool) -> RankedModel | None:
    """Return the leader's best seed, or None if the leader is barred or does not beat its start."""
    if leader.is_barred(allow_flagged) or not beats_start(leader, by):
        return None
    allowed = [model for model in leader.models if allow_flagged or not model.flags]
    return max(allowed, key=lambda model: model.choosing[by].value)


def beats_start(contestant: Contestant, by: str) -> bool:
    """True if the contestant is significantly ahead of its start on all held-out prompts, or has no start.

    Of many runs that have learned nothing, one is usually a standard error ahead. That does no harm where the measure
    would also show damage. Where it would not, the gain has to be clear.
    """
    start = contestant.start
    if start is None:
        return True
    gain = contestant.overall(by).mean - start.measures[by]
    shows_damage = by == "reward" or (by == "score" and has_substantial_match(start.measures))
    if shows_damage:
        return gain.exceeds(standard_errors=1)
    return gain.exceeds(standard_errors=2)


def is_tied(top: Contestant, other: Contestant, by: str, errors: float = 1.0) -> bool:
    """True if `other` is within this many standard errors of `top` on the choosing prompts."""
    lead = top.choosing(by).mean - other.choosing(by).mean
    return not lead.exceeds(errors)


def least_changed_of_the_best(contestants: Sequence[Contestant], by: str, errors: float = 1.0) -> Contestant:
    """Return the contestant that has changed least, of those within this many standard errors of the best."""
    top = max(contestants, key=lambda contestant: contestant.choosing(by).value)
    tied = [contestant for contestant in contestants if is_tied(top, contestant, by, errors)]
    return min(tied, key=lambda contestant: max(map(distance_from_start, contestant.models)))


def distance_from_start(model: RankedModel) -> tuple[float, float, float]:
    """Return a model's forgetting, drift and learning rate, to sort by. A reward model has only the last."""
    drift = 0.0
    if "drift" in model.measures:
        drift = model.measures["drift"].value
    learning_rate = 0.0
    if model.entry and model.entry.run:
        learning_rate = model.entry.run.optimizer.learning_rate
    return model.forgetting or 0.0, drift, learning_rate
