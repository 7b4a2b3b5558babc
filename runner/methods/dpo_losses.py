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
    """Holds the scores of a pack's pairs, with the settings that the losses read."""

    chosen: Scores
    rejected: Scores
    beta: float
    smoothing: float = 0.0
    discopop_tau: float = 0.05

    @property
    def rewards(self) -> tuple[Tensor, Tensor]:
        """Return the implicit rewards of the chosen and the rejected answers: beta times their log-ratios."""
        return self.beta * self.chosen.log_ratio, self.beta * self.rejected.log_ratio

    @property
    def margin(self) -> Tensor:
        """Return the chosen answer's reward less the rejected answer's."""
        chosen, rejected = self.rewards
        return chosen - rejected

    @property
    def gap_per_token(self) -> Tensor:
        """Return the chosen answer's log-ratio per token less the rejected answer's."""
        return self.chosen.log_ratio / self.chosen.tokens - self.rejected.log_ratio / self.rejected.tokens


def hinge(pairs: Pairs) -> Tensor:
    """Return the hinge loss of SLiC (Zhao et al. 2023)."""
    return (1 - pairs.margin).relu()


def ipo(pairs: Pairs) -> Tensor:
    """Return the squared loss of IPO (Azar et al. 2023, equation 17), on log-ratios per token."""
    return (pairs.gap_per_token - 1 / (2 * pairs.beta)).square()


def sigmoid_norm(pairs: Pairs) -> Tensor:
    """Return DPO's logistic loss on log-ratios per token."""
    return -log_sigmoid(pairs.beta * pairs.gap_per_token)


def robust(pairs: Pairs) -> Tensor:
    """Return a loss that is unbiased when labels are flipped at the smoothing's rate (Chowdhury et al. 2024)."""
    margin = pairs.margin
    flipped = pairs.smoothing
    return (flipped * log_sigmoid(-margin) - (1 - flipped) * log_sigmoid(margin)) / (1 - 2 * flipped)


def exo_pair(pairs: Pairs) -> Tensor:
    """Return the KL from the model's preference to the smoothed label (Ji et al. 2024, equation 16)."""
    wins, loses = log_sigmoid(pairs.margin), log_sigmoid(-pairs.margin)
    return wins.exp() * (wins - math.log1p(-pairs.smoothing)) + loses.exp() * (loses - math.log(pairs.smoothing))


def udpo(pairs: Pairs) -> Tensor:
    """Return a loss that is bounded on pairs that look mislabelled, and scaled so that its steepest slope is 1."""
    margin = pairs.margin
    odds = pairs.smoothing / (1 - pairs.smoothing)
    if not odds:
        return -log_sigmoid(margin)
    return -(1 + odds**0.5) / (1 - odds**0.5) * log_sigmoid(margin).logaddexp(math.log(odds) + log_sigmoid(-margin))


def nca_pair(pairs: Pairs) -> Tensor:
    """Return the loss of noise contrastive alignment (Chen et al. 2024)."""
    chosen, rejected = pairs.rewards
    return -log_sigmoid(chosen) - (log_sigmoid(-chosen) + log_sigmoid(-rejected)) / 2


def bco_pair(pairs: Pairs) -> Tensor:
    """Return the loss of a binary classifier whose logit is the reward (Jung et al. 2024)."""
    chosen, rejected = pairs.rewards
    return -log_sigmoid(chosen) - log_sigmoid(-rejected)


def sppo_hard(pairs: Pairs) -> Tensor:
    """Return SPPO's squared loss (Wu et al. 2024, equation 4.7), with a winner that is certain."""
    target = 1 / (2 * pairs.beta)
    return (pairs.chosen.log_ratio - target).square() + (pairs.rejected.log_ratio + target).square()


def apo_zero(pairs: Pairs) -> Tensor:
    """Return a loss that raises the chosen reward and lowers the rejected (D'Oosterlinck et al. 2024, equation 7)."""
    chosen, rejected = pairs.rewards
    return (-chosen).sigmoid() + rejected.sigmoid()


def apo_down(pairs: Pairs) -> Tensor:
    """Return a loss that lowers both rewards, the rejected one more (D'Oosterlinck et al. 2024, equation 8)."""
    return pairs.rewards[0].sigmoid() + (-pairs.margin).sigmoid()


def discopop(pairs: Pairs) -> Tensor:
    """Return DiscoPOP's blend of the logistic and the exponential loss (Lu et al. 2024, equation 5)."""
    margin = pairs.margin
    return (-log_sigmoid(margin)).lerp((-margin).exp(), (margin / pairs.discopop_tau).sigmoid())


_ALL = (hinge, ipo, sigmoid_norm, robust, exo_pair, udpo, nca_pair, bco_pair, sppo_hard, apo_zero, apo_down, discopop)
LOSSES: dict[str, Callable[[Pairs], Tensor]] = {loss.__name__: loss for loss in _ALL}
# These sort the pairs of a micro-batch, so their value depends on how a step is split.
BY_MICRO_BATCH = ("aot", "aot_unpaired")
SMOOTHED = ("sigmoid", "robust", "exo_pair", "udpo", *BY_MICRO_BATCH)
