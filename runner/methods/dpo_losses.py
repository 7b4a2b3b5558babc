"""The losses that DPO can put on a pair's log-ratios, under TRL's names. Each gives one value for each pair."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.methods.base import Scores, log_sigmoid

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Pairs:
    chosen: Scores
    rejected: Scores
    beta: float
    smoothing: float = 0.0
    discopop_tau: float = 0.05

    @property
    def rewards(self) -> tuple[Tensor, Tensor]:
        return self.beta * self.chosen.log_ratio, self.beta * self.rejected.log_ratio

    @property
    def margin(self) -> Tensor:
        chosen, rejected = self.rewards
        return chosen - rejected

    @property
    def gap_per_token(self) -> Tensor:
        return self.chosen.log_ratio / self.chosen.tokens - self.rejected.log_ratio / self.rejected.tokens


def hinge(pairs: Pairs) -> Tensor:
    """SLiC (Zhao et al. 2023)."""
    return (1 - pairs.margin).relu()


def ipo(pairs: Pairs) -> Tensor:
    """Azar et al. 2023, equation 17, per token."""
    return (pairs.gap_per_token - 1 / (2 * pairs.beta)).square()


def sigmoid_norm(pairs: Pairs) -> Tensor:
    return -log_sigmoid(pairs.beta * pairs.gap_per_token)


def robust(pairs: Pairs) -> Tensor:
    """Unbiased when labels are flipped at the smoothing's rate (Chowdhury et al. 2024)."""
    margin, flipped = pairs.margin, pairs.smoothing
    return (flipped * log_sigmoid(-margin) - (1 - flipped) * log_sigmoid(margin)) / (1 - 2 * flipped)


def exo_pair(pairs: Pairs) -> Tensor:
    """The KL from the model's preference to the smoothed label (Ji et al. 2024, equation 16)."""
    wins, loses = log_sigmoid(pairs.margin), log_sigmoid(-pairs.margin)
    return wins.exp() * (wins - math.log1p(-pairs.smoothing)) + loses.exp() * (loses - math.log(pairs.smoothing))


def udpo(pairs: Pairs) -> Tensor:
    """Bounded on pairs that look mislabelled, and scaled so that its steepest slope is 1."""
    margin, odds = pairs.margin, pairs.smoothing / (1 - pairs.smoothing)
    if not odds:
        return -log_sigmoid(margin)
    return -(1 + odds**0.5) / (1 - odds**0.5) * log_sigmoid(margin).logaddexp(math.log(odds) + log_sigmoid(-margin))


def nca_pair(pairs: Pairs) -> Tensor:
    """Chen et al. 2024."""
    chosen, rejected = pairs.rewards
    return -log_sigmoid(chosen) - (log_sigmoid(-chosen) + log_sigmoid(-rejected)) / 2


def bco_pair(pairs: Pairs) -> Tensor:
    """Jung et al. 2024."""
    chosen, rejected = pairs.rewards
    return -log_sigmoid(chosen) - log_sigmoid(-rejected)


def sppo_hard(pairs: Pairs) -> Tensor:
    """Wu et al. 2024, equation 4.7, with a winner that is certain."""
    target = 1 / (2 * pairs.beta)
    return (pairs.chosen.log_ratio - target).square() + (pairs.rejected.log_ratio + target).square()


def apo_zero(pairs: Pairs) -> Tensor:
    """D'Oosterlinck et al. 2024, equation 7."""
    chosen, rejected = pairs.rewards
    return (-chosen).sigmoid() + rejected.sigmoid()


def apo_down(pairs: Pairs) -> Tensor:
    """D'Oosterlinck et al. 2024, equation 8."""
    return pairs.rewards[0].sigmoid() + (-pairs.margin).sigmoid()


def discopop(pairs: Pairs) -> Tensor:
    """Lu et al. 2024, equation 5."""
    margin = pairs.margin
    return (-log_sigmoid(margin)).lerp((-margin).exp(), (margin / pairs.discopop_tau).sigmoid())


_ALL = (hinge, ipo, sigmoid_norm, robust, exo_pair, udpo, nca_pair, bco_pair, sppo_hard, apo_zero, apo_down, discopop)
LOSSES: dict[str, Callable[[Pairs], Tensor]] = {loss.__name__: loss for loss in _ALL}
# These sort the pairs of a micro-batch, so their value depends on how a step is split.
BY_MICRO_BATCH = ("aot", "aot_unpaired")
SMOOTHED = ("sigmoid", "robust", "exo_pair", "udpo", *BY_MICRO_BATCH)
