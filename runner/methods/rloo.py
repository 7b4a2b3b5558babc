"""REINFORCE leave-one-out (Ahmadian et al. 2024): a whole completion is one action."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from runner.core.options import option
from runner.methods.base import Loss, Scores
from runner.methods.online import OnlineMethod, generator_metrics, rescale_for_skipped, sampled_logps, standardised

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class RLOO(OnlineMethod):
    """Raises the probability of the completions whose reward is above the mean of the others in their group."""

    name: str = "rloo"
    num_generations: int = 2
    beta: float = option(0.05, at_least=0)
    normalize_advantages: bool = False

    penalises_reward: ClassVar[bool] = True
    trl_trainer: ClassVar[str | None] = "RLOO"

    @property
    def can_skip_zero_advantage(self) -> bool:
        """True if a completion with zero advantage can be skipped: there is no KL penalty, and no subclass's loss."""
        return not self.beta and type(self).loss is RLOO.loss

    def advantages(self, rewards: Tensor, log_ratio: Tensor) -> Tensor:
        """Return each sample's KL-penalised reward less the mean of the others in its group, standardised if asked."""
        penalised = self.total_reward(rewards) - self.beta * log_ratio
        others = (~penalised.isnan()).sum(1, keepdim=True) - 1
        advantages = penalised - (penalised.nansum(1, keepdim=True) - penalised) / others
        if self.normalize_advantages:
            advantages = standardised(advantages, (0, 1))
        return advantages.nan_to_num()

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        """Return PPO's clipped loss, with one probability ratio for each whole completion."""
        sample = scores["completion"]
        sampled = sampled_logps(sample)
        ratio = sample.per_branch(sample.logps - sampled).exp()
        objective, clipped = self.clipped_objective(ratio, sample.values["advantage"])
        metrics = generator_metrics(sample)
        metrics["clip_ratio"] = rescale_for_skipped(sample, clipped, "rows")
        if self.beta:
            metrics["kl"] = sampled - sample.token_values["reference"]
        return Loss({"rows": -objective.sum()}, metrics)
