"""Defines the measures that runs are compared by, and estimates each under many resamplings of the held-out prompts.

Related prompts, such as the turns of one chat, are drawn together. All models are measured on the same resamplings, so
the gap between two of them is a paired difference.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from runner.evaluation.measures.scores import ScoredRow, Side

RESAMPLES = 2000
# With fewer, even a clean sweep has a two-sided chance above 5%, which a bootstrap does not see.
MIN_DIFFERING_PROMPTS = 6
TIE_TOLERANCE = 1e-9
ROUNDING_TOLERANCE = 1e-5  # relative to a prompt's score, as between an adapter and its merged export


@dataclass(frozen=True)
class Measure:
    """How a measure is named, explained and formatted for the user."""

    title: str
    meaning: str
    is_share: bool = False
    digits: int = 3

    @property
    def format_spec(self) -> str:
        """Return the specification that `format` takes for a value of this measure."""
        if self.is_share:
            return ".1%"
        return f".{self.digits}f"

    def format_value(self, value: float, sign: str = "") -> str:
        """Format a value. With `sign="+"` it is a difference, and that of two shares is shown in points."""
        text = format(value, f"{sign}z{self.format_spec}")
        if sign:
            return text.removesuffix("%")
        return text


MEASURES = {
    "reward": Measure(
        "task reward",
        "The weighted rewards of the model's own greedy answers. A judge gives its win rate against the start.",
    ),
    "score": Measure(
        "answer score",
        "How well the model's own greedy answers match the chosen ones, and how a reward model of the data rates them.",
        is_share=True,
    ),
    "match": Measure(
        "match", "The part of the answer score that is overlap with the chosen answer, beyond chance.", is_share=True
    ),
    "length": Measure("length", "Tokens in an answer.", digits=1),
    "repetition": Measure("repeats", "The share of an answer's runs of three words that repeat.", is_share=True),
    "unfinished": Measure("no stop", "The share of answers that were cut off at the limit of length.", is_share=True),
    "degenerate": Measure("degenerate", "The share of answers that are empty, stutter or loop.", is_share=True),
    "accuracy": Measure(
        "accuracy",
        "How often the better answer has the higher log-prob per token (a reward model: the higher score).",
        is_share=True,
    ),
    "ratio_accuracy": Measure(
        "ratio accuracy",
        "How often training raised the better answer's log-prob more than the worse one's. At the start, it is 50%.",
        is_share=True,
    ),
    "logp": Measure("log-likelihood", "Log-prob per token of the chosen answers. It falls when a model unlearns them."),
    "drift": Measure("drift", "Mean absolute change per token of the given answers' log-probs since the start."),
}
ANSWER_MEASURES = ("reward", "score")  # the rankings that say how good a model's own answers are
HABIT_MEASURES = ("length", "repetition", "unfinished")
LOG_PROB_MEASURES = ("accuracy", "ratio_accuracy", "logp", "drift")


@dataclass(frozen=True)
class Estimate:
    """The value of a measure, or of a difference between two models, with its bootstrap distribution."""

    value: float
    resampled: np.ndarray  # [RESAMPLES]: the value under each resampling
    per_prompt: np.ndarray  # [prompts]: what each prompt, or cluster of related prompts, adds to it

    @property
    def interval(self) -> tuple[float, float]:
        """Return the bounds of the 95% interval."""
        low, high = np.nanpercentile(self.resampled, [2.5, 97.5])
        return float(low), float(high)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Return the paired difference. Both must have been measured under the same resamplings."""
        is_rounding = np.isclose(self.per_prompt, other.per_prompt, rtol=ROUNDING_TOLERANCE, atol=0)
        per_prompt = np.where(is_rounding, 0, self.per_prompt - other.per_prompt)
        return Estimate(self.value - other.value, self.resampled - other.resampled, per_prompt)

    @property
    def excludes_zero(self) -> bool:
        """True if the 95% interval lies on one side of zero."""
        low, high = self.interval
        return low > 0 or high < 0

    def exceeds(self, standard_errors: float) -> bool:
        """True if the value is more than this many bootstrap standard errors above zero."""
        if self.differing_prompts == 0:
            return False
        return self.value > standard_errors * float(np.nanstd(self.resampled)) + TIE_TOLERANCE

    @property
    def differing_prompts(self) -> int:
        """Return the number of prompts on which the two compared models differ."""
        return int((np.abs(self.per_prompt) > TIE_TOLERANCE).sum())

    @property
    def differs_from_zero(self) -> bool:
        """True if the 95% interval excludes zero and at least `MIN_DIFFERING_PROMPTS` prompts differ."""
        return self.excludes_zero and self.differing_prompts >= MIN_DIFFERING_PROMPTS


class WeightedSide(NamedTuple):
    """A model's scores for one given answer, with the answer's prompt and its weight in a mean."""

    prompt: str
    side: Side
    weight: float


class Bootstrap:
    """Estimates measures by resampling prompts, because the rows and the pairs of one prompt are not independent.

    Related prompts, such as the turns of one chat, are drawn together. A list weighs as much as one pair, however many
    answers it has.
    """

    def __init__(self, rows: Sequence[ScoredRow], *, across_prompts: bool | None = None) -> None:
        """Draw the resamplings of these rows' prompts.

        `across_prompts` computes accuracy as an AUC. Pass it when `rows` are a subset, so that all subsets agree.
        """
        if across_prompts is None:
            across_prompts = compares_across_prompts(rows)
        self.across_prompts = across_prompts
        unit_index = {unit: index for index, unit in enumerate(sorted({row.sampling_unit for row in rows}))}
        self.prompt_index = {row.prompt: unit_index[row.sampling_unit] for row in rows}
        self.units = len(unit_index)
        self.draw_counts = _draw_counts(self.units)

    def measure(self, rows: Sequence[ScoredRow], *, is_reward_model: bool) -> dict[str, Estimate]:
        """Estimate each log-prob measure that applies to one model's rows, and return the estimates by name."""
        estimates = {"accuracy": self._accuracy(rows, lambda side: side.logp / max(side.tokens, 1))}
        if not is_reward_model:
            references = _weighted_sides(rows, lambda side: side.good)
            sides = _weighted_sides(rows, lambda side: True)
            estimates["ratio_accuracy"] = self._accuracy(rows, lambda side: side.logp - side.start_logp)
            estimates["logp"] = self._per_token(references, lambda side: side.logp)
            estimates["drift"] = self._per_token(sides, lambda side: side.drift)
        return {name: estimate for name, estimate in estimates.items() if estimate}

    def mean(self, values: Mapping[str, float]) -> Estimate | None:
        """Estimate the mean of per-prompt values over this bootstrap's prompts, or return None if none has one."""
        return self._ratio([(prompt, value, 1) for prompt, value in values.items() if prompt in self.prompt_index])

    def length_baseline_accuracy(self, rows: Sequence[ScoredRow]) -> Estimate | None:
        """Estimate the accuracy of a baseline that always prefers the longer answer, or return None without pairs."""
        return self._accuracy(rows, lambda side: side.tokens)

    def _per_token(self, sides: Sequence[WeightedSide], total: Callable[[Side], float]) -> Estimate | None:
        """Estimate the mean for each token of a quantity, of which `total` gives an answer's sum."""
        return self._ratio([(prompt, weight * total(side), weight * side.tokens) for prompt, side, weight in sides])

    def _ratio(self, terms: Sequence[tuple[str, float, float]]) -> Estimate | None:
        """Estimate the ratio of two sums, given as terms of (prompt, numerator, denominator)."""
        if not terms:
            return None
        prompts, numerators, denominators = zip(*terms, strict=True)
        indices = [self.prompt_index[prompt] for prompt in prompts]
        above = np.bincount(indices, numerators, self.units)
        below = np.bincount(indices, denominators, self.units)
        return _ratio_estimate(self.draw_counts @ above, self.draw_counts @ below, per_prompt=above)

    def _accuracy(self, rows: Sequence[ScoredRow], score: Callable[[Side], float]) -> Estimate | None:
        """Estimate how often the better answer has the higher `score`. A tie counts half."""
        if self.across_prompts:
            return self._auc(rows, score)
        prompts = []
        margins = []
        weights = []
        for prompt, pairs in _comparisons(rows):
            for better, worse in pairs:
                prompts.append(prompt)
                margins.append(score(better) - score(worse))
                weights.append(1 / len(pairs))
        wins = _win_credit(np.array(margins)) * weights
        return self._ratio(list(zip(prompts, wins.tolist(), weights, strict=True)))

    def _auc(self, rows: Sequence[ScoredRow], score: Callable[[Side], float]) -> Estimate | None:
        """Estimate the AUC: how often a desirable answer outscores an undesirable one, pairing across prompts."""
        sides = _weighted_sides(rows, lambda side: side.is_desirable is not None)
        good = [each for each in sides if each.side.is_desirable]
        bad = [each for each in sides if not each.side.is_desirable]
        if not (good and bad):
            return None

        margins = np.subtract.outer([score(each.side) for each in good], [score(each.side) for each in bad])
        good_weights = np.array([each.weight for each in good])
        bad_weights = np.array([each.weight for each in bad])
        wins = _win_credit(margins) * np.outer(good_weights, bad_weights)  # [good, bad]
        good_prompts = [self.prompt_index[each.prompt] for each in good]
        bad_prompts = [self.prompt_index[each.prompt] for each in bad]
        per_prompt = np.bincount(good_prompts + bad_prompts, [*wins.sum(1), *wins.sum(0)], self.units)

        # In a resampling, a pair counts as often as the product of the draws of its two prompts.
        good_counts = self.draw_counts[:, good_prompts]
        bad_counts = self.draw_counts[:, bad_prompts]
        pairs_won = (good_counts @ wins * bad_counts).sum(1)
        return _ratio_estimate(pairs_won, (good_counts @ good_weights) * (bad_counts @ bad_weights), per_prompt)


def compares_across_prompts(rows: Sequence[ScoredRow]) -> bool:
    """True if accuracy has to be an AUC: both labels occur, but fewer than half the prompts have a pair."""
    has_both_labels = {side.is_desirable for row in rows for side in row.sides} >= {True, False}
    paired_prompts = {prompt for prompt, _ in _comparisons(rows)}
    return has_both_labels and 2 * len(paired_prompts) < len({row.prompt for row in rows})


@lru_cache(maxsize=4)
def _draw_counts(prompts: int) -> np.ndarray:
    """Return how often each prompt is drawn, as [1 + RESAMPLES, prompts]. The first row is the sample itself."""
    draws = np.random.default_rng(0).multinomial(prompts, np.full(prompts, 1 / prompts), RESAMPLES)
    return np.vstack([np.ones(prompts), draws])


def _weighted_sides(rows: Sequence[ScoredRow], is_wanted: Callable[[Side], bool]) -> list[WeightedSide]:
    """Return the wanted answers of these rows. Each weighs one, except that those of a list share that weight."""
    weighted = []
    for row in rows:
        sides = [side for side in row.sides if is_wanted(side)]
        weight = 1.0
        if sides and row.is_list:
            weight /= len(sides)
        weighted += [WeightedSide(row.prompt, side, weight) for side in sides]
    return weighted


def _comparisons(rows: Sequence[ScoredRow]) -> list[tuple[str, list[tuple[Side, Side]]]]:
    """Return what weighs one in an accuracy: a prompt, with one or more pairs of a better and a worse answer.

    That is a row that is a pair, all the untied pairs of a list, or two labelled rows of one prompt that differ.
    """
    comparisons = []
    labelled: dict[str, list[Side]] = defaultdict(list)
    for row in rows:
        if row.is_list:
            pairs = [(one, other) for one, other in permutations(row.sides, 2) if (one.score or 0) > (other.score or 0)]
            if pairs:
                comparisons.append((row.prompt, pairs))
        elif len(row.sides) == 2:
            comparisons.append((row.prompt, [(row.sides[0], row.sides[1])]))
        else:
            labelled[row.prompt] += row.sides

    for prompt, sides in labelled.items():
        for better, worse in product(sides, sides):
            if better.good and not worse.good:
                comparisons.append((prompt, [(better, worse)]))
    return comparisons


def _win_credit(margin: np.ndarray) -> np.ndarray:
    """Return 1 where the margin is positive, 0 where it is negative, and 0.5 for a tie."""
    return np.where(np.abs(margin) <= TIE_TOLERANCE, 0.5, np.greater(margin, 0))


def _ratio_estimate(numerators: np.ndarray, denominators: np.ndarray, per_prompt: np.ndarray) -> Estimate | None:
    """Return the estimate of a ratio from its sums in the sample and in each resampling, or None if it has no terms."""
    if not denominators[0]:
        return None
    values = numerators / np.where(denominators > 0, denominators, np.nan)
    return Estimate(float(values[0]), values[1:], per_prompt)
