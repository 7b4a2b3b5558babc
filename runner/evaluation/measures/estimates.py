"""Measures that do not depend on the method, each under many resamplings of the held-out prompts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from runner.evaluation.answers.scores import ScoredRow, Side

RESAMPLES = 2000
# With fewer, even a clean sweep has a two-sided chance above 5%, which a bootstrap does not see.
MIN_DIFFERING_PROMPTS = 6
TIE = 1e-9
ROUNDING = 1e-5  # of a prompt's score, as between an adapter and its merged export


@dataclass(frozen=True)
class Measure:
    title: str
    meaning: str
    is_share: bool = False
    digits: int = 3

    @property
    def format_spec(self) -> str:
        return ".1%" if self.is_share else f".{self.digits}f"

    def show(self, value: float, sign: str = "") -> str:
        """With a `sign`, the value is a difference, and that of two shares is shown in points."""
        return format(value, f"{sign}z{self.format_spec}").removesuffix("%" if sign else "")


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
OF_ANSWERS = ("reward", "score")  # the rankings that say how good a model's own answers are
HABITS = ("length", "repetition", "unfinished")
OF_LOG_PROBS = ("accuracy", "ratio_accuracy", "logp", "drift")


@dataclass(frozen=True)
class Estimate:
    value: float
    resampled: np.ndarray
    per_prompt: np.ndarray

    @property
    def interval(self) -> tuple[float, float]:
        low, high = np.nanpercentile(self.resampled, [2.5, 97.5])
        return float(low), float(high)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Paired: both were measured under the same resamplings."""
        is_rounding = np.isclose(self.per_prompt, other.per_prompt, rtol=ROUNDING, atol=0)
        per_prompt = np.where(is_rounding, 0, self.per_prompt - other.per_prompt)
        return Estimate(self.value - other.value, self.resampled - other.resampled, per_prompt)

    @property
    def excludes_zero(self) -> bool:
        low, high = self.interval
        return low > 0 or high < 0

    def exceeds(self, errors: float) -> bool:
        """True if it is more than this many standard errors above zero."""
        return self.differing_prompts > 0 and self.value > errors * float(np.nanstd(self.resampled)) + TIE

    @property
    def differing_prompts(self) -> int:
        return int((np.abs(self.per_prompt) > TIE).sum())

    @property
    def differs_from_zero(self) -> bool:
        return self.excludes_zero and self.differing_prompts >= MIN_DIFFERING_PROMPTS


@lru_cache(maxsize=4)
def _resamplings(prompts: int) -> np.ndarray:
    """Return how often each prompt is drawn in each resampling. The first is the sample itself."""
    draws = np.random.default_rng(0).multinomial(prompts, np.full(prompts, 1 / prompts), RESAMPLES)
    return np.vstack([np.ones(prompts), draws])


class Bootstrap:
    """Resamples prompts, because the rows of one prompt are not independent."""

    def __init__(self, rows: Sequence[ScoredRow], *, across: bool | None = None) -> None:
        """`across` says how labelled answers meet, where these rows are part of more."""
        self.across = compares_across_prompts(rows) if across is None else across
        self.index = {prompt: index for index, prompt in enumerate(sorted({row.prompt for row in rows}))}
        self.weights = _resamplings(len(self.index))

    def measure(self, rows: Sequence[ScoredRow], *, is_reward_model: bool) -> dict[str, Estimate]:
        sides = [(row.prompt, side) for row in rows for side in row.sides]
        found = {"accuracy": self._accuracy(rows, lambda side: side.logp / max(side.tokens, 1))}
        if not is_reward_model:
            found |= {
                "ratio_accuracy": self._accuracy(rows, lambda side: side.logp - side.start_logp),
                "logp": self._ratio([(prompt, side.logp, side.tokens) for prompt, side in sides if side.good]),
                "drift": self._ratio([(prompt, side.drift, side.tokens) for prompt, side in sides]),
            }
        return {name: estimate for name in MEASURES if (estimate := found.get(name))}

    def mean(self, values: Mapping[str, float]) -> Estimate | None:
        """Return the mean of a value for each prompt, over those that are among these rows' prompts."""
        return self._ratio([(prompt, value, 1) for prompt, value in values.items() if prompt in self.index])

    def longer_wins(self, rows: Sequence[ScoredRow]) -> Estimate | None:
        """Return the accuracy of always taking the longer answer for the better one."""
        return self._accuracy(rows, lambda side: side.tokens)

    def _ratio(self, terms: Sequence[tuple[str, float, float]]) -> Estimate | None:
        """Of two sums over (prompt, numerator, denominator)."""
        sums = np.zeros((len(self.index), 2))
        for prompt, *values in terms:
            sums[self.index[prompt]] += values
        return _estimate(self.weights @ sums[:, 0], self.weights @ sums[:, 1], sums[:, 0])

    def _accuracy(self, rows: Sequence[ScoredRow], score: Callable[[Side], float]) -> Estimate | None:
        """A tie counts half. Labelled answers meet those of their own prompt, or of all where few have both labels."""
        if not self.across:
            contests = _contests(rows)
            return self._ratio([(prompt, float(_wins(score(a) - score(b))), 1) for prompt, a, b in contests])
        good, bad = ([(r.prompt, s) for r in rows for s in r.sides if s.good == wanted] for wanted in (True, False))
        if not (good and bad):
            return None
        wins = _wins(np.subtract.outer([score(side) for _, side in good], [score(side) for _, side in bad]))
        first, second = ([self.index[prompt] for prompt, _ in sides] for sides in (good, bad))
        left, right = self.weights[:, first], self.weights[:, second]
        per_prompt = np.bincount(first + second, [*wins.sum(1), *wins.sum(0)], len(self.index))
        return _estimate((left @ wins * right).sum(1), left.sum(1) * right.sum(1), per_prompt)


def _wins(margin: float | np.ndarray) -> np.ndarray:
    return np.where(np.abs(margin) <= TIE, 0.5, np.greater(margin, 0))


def _contests(rows: Sequence[ScoredRow]) -> list[tuple[str, Side, Side]]:
    """The better and the worse answer: of a pair, or among the labelled answers of one prompt."""
    pairs = [(row.prompt, row.sides[0], row.sides[1]) for row in rows if len(row.sides) == 2]
    singles: dict[str, list[Side]] = defaultdict(list)
    for row in rows:
        if len(row.sides) == 1:
            singles[row.prompt] += row.sides
    return pairs + [(p, a, b) for p, own in singles.items() for a in own for b in own if a.good and not b.good]


def compares_across_prompts(rows: Sequence[ScoredRow]) -> bool:
    has_both_labels = len({side.good for row in rows for side in row.sides}) == 2
    contested = {prompt for prompt, _, _ in _contests(rows)}
    return has_both_labels and 2 * len(contested) < len({row.prompt for row in rows})


def _estimate(numerators: np.ndarray, denominators: np.ndarray, per_prompt: np.ndarray) -> Estimate | None:
    if not denominators[0]:
        return None
    values = numerators / np.where(denominators > 0, denominators, np.nan)
    return Estimate(float(values[0]), values[1:], per_prompt)
