"""Kahneman-Tversky optimization (Ethayarajh et al. 2024): single answers labelled desirable or not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from runner.core.group import Group, RowKind
from runner.core.options import option
from runner.core.row import Branch, Row
from runner.methods.base import Loss, Method, Scores

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class KTO(Method):
    name: str = "kto"
    lr_adapter: float = option(5e-5, above=0, below=1)
    beta: float = option(0.1, above=0)
    desirable_weight: float = option(1.0, above=0)
    undesirable_weight: float = option(1.0, above=0)

    row_kind: ClassVar[RowKind] = "labels"
    has_statistic: ClassVar[bool] = True
    trl_trainer: ClassVar[str | None] = "KTO"

    @property
    def uses_reference(self) -> bool:
        return True

    def rows(self, groups: Sequence[Group], max_length: int) -> list[Row]:
        """Each prompt also gets the previous row's completion, cut to fit. A lone row has none, and a KL of 0."""
        rows = []
        for index, group in enumerate(groups):
            own, other = group.completions[0], groups[index - 1].completions[0]
            branches = [Branch("completion", own.ids, own.trained, values={"desirable": bool(own.label)})]
            if len(groups) > 1:
                room = max_length - len(group.prompt)
                trained = other.trained and other.trained[:room]
                branches.append(Branch("mismatched", other.ids[:room], trained, detached=True))
            rows.append(Row(group.prompt, branches))
        return rows

    def statistic(self, scores: Mapping[str, Scores]) -> Tensor | None:
        return scores["mismatched"].log_ratio if "mismatched" in scores else None

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        assert statistic is not None
        kl, completion = statistic.clamp(min=0), scores["completion"]
        desirable = completion.values["desirable"]
        sign = 2 * desirable - 1
        weight = desirable * self.desirable_weight + (1 - desirable) * self.undesirable_weight
        losses = weight * (-sign * self.beta * (completion.log_ratio - kl)).sigmoid()
        reward = self.beta * completion.log_ratio
        return Loss(
            {"rows": losses.sum()},
            {
                "kl": kl.expand_as(reward),
                "rewards/chosen": (reward, desirable),
                "rewards/rejected": (reward, 1 - desirable),
                "rewards/accuracies": (sign * reward > 0).float(),
            },
        )

    def advice(self, desirable: int, undesirable: int) -> str | None:
        if not desirable or not undesirable:
            return f"Every training row is {'desirable' if desirable else 'undesirable'}; KTO works best with both."
        # The paper keeps the ratio of the weighted counts between 1 and 4/3. Chance may put an even split just below.
        if 0.9 <= self.desirable_weight * desirable / (self.undesirable_weight * undesirable) <= 4 / 3:
            return None
        balanced = self.undesirable_weight * undesirable / desirable
        counter_balanced = self.desirable_weight * desirable / undesirable
        return (
            f"The labels are imbalanced: {desirable} desirable and {undesirable} undesirable rows. Set either "
            f"rl_method.desirable_weight={balanced:.3g} (up to {balanced * 4 / 3:.3g}) or "
            f"rl_method.undesirable_weight={counter_balanced:.3g} (down to {counter_balanced * 3 / 4:.3g})."
        )
