"""What the methods on pairs have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.methods.base import log_sigmoid

if TYPE_CHECKING:
    from torch import Tensor

    from runner.methods.base import Scores


def logistic_loss(margin: Tensor, label_smoothing: float) -> Tensor:
    """Return the cross-entropy of "chosen wins" when that label is wrong with probability `label_smoothing`."""
    return -(1 - label_smoothing) * log_sigmoid(margin) - label_smoothing * log_sigmoid(-margin)


def pair_metrics(
    chosen: Scores, rejected: Scores, chosen_reward: Tensor, rejected_reward: Tensor
) -> dict[str, Tensor | tuple[Tensor, Tensor]]:
    """Return the metrics that every method on pairs logs, with one value for each pair."""
    return {
        "rewards/chosen": chosen_reward,
        "rewards/rejected": rejected_reward,
        "rewards/margins": chosen_reward - rejected_reward,
        "rewards/accuracies": (chosen_reward > rejected_reward).float(),
        # Unlike the rewards, this one means the same for every method and for the untrained model.
        "preference_accuracy": (chosen.mean > rejected.mean).float(),
    }
