"""A reward model: a scalar head under the Bradley-Terry loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from runner.core.group import Group
from runner.core.options import option
from runner.core.row import Row
from runner.methods.base import Loss, Method, Scores, log_sigmoid

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Reward(Method):
    """Trains a scalar head to score the chosen answer above the rejected one by at least a margin."""

    name: str = "reward"
    lr_adapter: float = option(1e-4, above=0, below=1)
    lr_full: float = option(1e-5, above=0, below=1)
    margin: float = option(0.0, at_least=0)  # added to a row's own `margin` column
    center_rewards_coefficient: float = option(0.0, at_least=0)

    scalar_head: ClassVar[bool] = True
    trl_trainer: ClassVar[str | None] = "Reward"

    def row_margin(self, group: Group) -> float:
        """Return the margin of one pair: the method's, plus any in its row."""
        return self.margin + (group.extras.get("margin") or 0.0)

    def rows(self, groups: Sequence[Group], max_length: int) -> list[Row]:
        """Return the pairs' rows, with each pair's margin on its chosen branch."""
        rows = super().rows(groups, max_length)
        for row, group in zip(rows, groups, strict=True):
            row.branches[0].values["margin"] = self.row_margin(group)
        return rows

    def trl_arguments(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Remove `margin` from `keys`, because TRL's trainer does not take it, and return them."""
        del keys["margin"]  # the rows carry it
        return keys

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        """Return the Bradley-Terry loss with a margin, plus the penalty that centres the rewards on 0."""
        chosen, rejected = scores["chosen"].total, scores["rejected"].total
        losses = -log_sigmoid(chosen - rejected - scores["chosen"].values["margin"])
        centring = self.center_rewards_coefficient * (chosen + rejected).square()
        metrics: dict[str, Tensor | tuple[Tensor, Tensor]] = {
            "accuracy": (chosen > rejected).float(),
            "margin": chosen - rejected,
            "mean_reward": (chosen + rejected) / 2,
        }
        return Loss({"rows": (losses + centring).sum()}, metrics)
