"""Group relative policy optimization (Shao et al. 2024), and GDPO, which normalises each reward by itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.config.fields import option
from runner.methods.base import Loss, Scores
from runner.methods.online import EPSILON, OnlineMethod, centred, deviation, standardised

if TYPE_CHECKING:
    from torch import Tensor

AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")
GROUP, STEP = 1, (0, 1)


@dataclass
class GRPO(OnlineMethod):
    name: str = "grpo"
    loss_type: str = option("dapo", choices=("grpo", "dapo", "dr_grpo"))
    scale_rewards: str = option("group", choices=("group", "batch", "none"))
    multi_objective_aggregation: str = option("sum_then_normalize", choices=AGGREGATIONS)

    @property
    def normalises_first(self) -> bool:
        return self.multi_objective_aggregation == "normalize_then_sum"

    def combined(self, rewards: Tensor) -> Tensor:
        if not self.normalises_first:
            return self.weighted_sum(rewards)
        # A function that applies to one sample alone has no deviation. It counts as 0, not as "does not apply".
        return self.weighted_sum(standardised(rewards, GROUP).nan_to_num().where(~rewards.isnan(), rewards))

    def advantages(self, rewards: Tensor, log_ratio: Tensor) -> Tensor:
        combined = self.combined(rewards)
        if self.normalises_first:
            return standardised(combined, STEP).nan_to_num()
        advantages = centred(combined, GROUP)
        if self.scale_rewards != "none":
            advantages = advantages / (deviation(combined, GROUP if self.scale_rewards == "group" else STEP) + EPSILON)
        return advantages.nan_to_num()

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        sample = scores["completion"]
        ratio = (sample.logps - sample.token_values.get("sampled", sample.logps.detach())).exp()
        objective, clipped = self.clipped_objective(ratio, sample.values["advantage"][sample.owner])
        losses = -objective
        metrics: dict[str, Tensor | tuple[Tensor, Tensor]] = {"clip_ratio": clipped}
        if self.beta:
            gap = sample.token_values["reference"] - sample.logps
            metrics["kl"] = kl = (gap.exp() - gap - 1) * ratio
            losses = losses + self.beta * kl
        if self.loss_type == "dapo":
            return Loss({"completion_tokens": losses.sum()}, metrics)
        lengths = sample.tokens.clamp(min=1) if self.loss_type == "grpo" else self.max_completion_length
        return Loss({"rows": (sample.per_branch(losses) / lengths).sum()}, metrics)


@dataclass
class GDPO(GRPO):
    name: str = "gdpo"
    multi_objective_aggregation: str = option("normalize_then_sum", choices=AGGREGATIONS)
