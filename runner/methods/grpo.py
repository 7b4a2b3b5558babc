"""Group relative policy optimization (Shao et al. 2024), and GDPO, which normalises each reward by itself."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from runner.core.options import option
from runner.methods.base import Loss, Scores
from runner.methods.online import (
    EPSILON,
    OnlineMethod,
    centred,
    generator_metrics,
    nan_std,
    rescale_for_skipped,
    sampled_logps,
    standardised,
)

if TYPE_CHECKING:
    from torch import Tensor

AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")
# The dimensions of a [prompts, samples] tensor that make up a group, and the whole step.
GROUP = 1
STEP = (0, 1)
BY_TOKENS = ("dapo", "bnpo", "cispo")  # the losses that divide by the step's tokens
CORRECTIONS = ("sequence_mask", "sequence_truncate", "token_mask", "token_truncate")
CORRECTION_KEYS = [f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_min", "clip_max")]
SAPO_KEYS = ["sapo_temperature_pos", "sapo_temperature_neg"]
# TRL's default multiplies the tokens' weights over a completion, so a small gap on each token leaves no gradient.
TRL_CORRECTION = "sequence_mask"
DEFAULT_CORRECTION = "token_truncate"
MEAN_WEIGHT = "sampling/importance_sampling_ratio/mean"  # the metric, as TRL names it
DEFAULT_CISPO_CAP = 5.0  # ScaleRL's (Khatri et al. 2025)


@dataclass(kw_only=True)
class GRPO(OnlineMethod):
    """Raises the probability of the completions whose reward is above the mean of their prompt's group."""

    name: str = "grpo"

    # How rewards become advantages.
    scale_rewards: str = option("group", choices=("group", "batch", "none"))  # whose standard deviation divides them
    multi_objective_aggregation: str = option("sum_then_normalize", choices=AGGREGATIONS)

    # The loss, and the keys that only one of its types reads.
    loss_type: str = option("dapo", choices=("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo"))
    importance_sampling_level: str = option("token", choices=("token", "sequence"))
    cispo_cap: float = option(DEFAULT_CISPO_CAP, above=0)
    sapo_temperature_pos: float = option(1.0, above=0)
    sapo_temperature_neg: float = option(1.05, above=0)

    # The importance weights that correct for vLLM's log-probs differing from the trainer's.
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = option(DEFAULT_CORRECTION, choices=CORRECTIONS)
    vllm_importance_sampling_clip_min: float | None = option(None, at_least=0, below=1)
    vllm_importance_sampling_clip_max: float | None = option(3.0, at_least=1)

    trl_trainer: ClassVar[str | None] = "GRPO"

    @property
    def normalises_first(self) -> bool:
        """True if each reward is standardised within its group before the rewards are summed, as in GDPO."""
        return self.multi_objective_aggregation == "normalize_then_sum"

    @property
    def can_skip_zero_advantage(self) -> bool:
        """True if a completion with zero advantage can be skipped: there is no KL penalty, and no subclass's loss."""
        return not self.beta and type(self).loss is GRPO.loss

    @property
    def ratio_cap(self) -> float:
        """Return CISPO's upper bound on the probability ratio. TRL's configs give it as `epsilon_high`."""
        return self.epsilon_high or self.cispo_cap

    def changed_correction_keys(self) -> list[str]:
        """Return the `vllm_importance_sampling_*` keys whose values are neither our default nor TRL's."""
        chosen = [key for key in CORRECTION_KEYS if getattr(self, key) != getattr(GRPO, key)]
        return [key for key in chosen if getattr(self, key) != TRL_CORRECTION]

    def trl_arguments(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of TRL's GRPOConfig, without optional keys at their defaults.

        `engine.args` may then set those keys.
        """
        unset = {key for key in ("importance_sampling_level", *SAPO_KEYS) if getattr(self, key) == getattr(GRPO, key)}
        unset |= set(CORRECTION_KEYS) - set(self.changed_correction_keys())
        arguments = {key: value for key, value in super().trl_arguments(keys).items() if key not in unset}
        del arguments["cispo_cap"]
        if self.loss_type == "cispo":
            arguments["epsilon_high"] = self.ratio_cap
        return arguments

    def total_reward(self, rewards: Tensor) -> Tensor:
        """Return the weighted sum of each sample's rewards, which GDPO first standardises within the group."""
        if not self.normalises_first:
            return self.weighted_sum(rewards)
        # A function that applies to one sample alone has no deviation. It counts as 0, not as "does not apply".
        return self.weighted_sum(standardised(rewards, GROUP).nan_to_num().where(~rewards.isnan(), rewards))

    def advantages(self, rewards: Tensor, log_ratio: Tensor) -> Tensor:
        """Return each reward less its group's mean, scaled as `scale_rewards` says. GDPO standardises over the step."""
        combined = self.total_reward(rewards)
        if self.normalises_first:
            return standardised(combined, STEP).nan_to_num()
        advantages = centred(combined, GROUP)
        if self.scale_rewards == "group":
            advantages = advantages / (nan_std(combined, GROUP) + EPSILON)
        elif self.scale_rewards != "none":
            advantages = advantages / (nan_std(combined, STEP) + EPSILON)
        return advantages.nan_to_num()

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        """Return the policy-gradient loss of `loss_type`, plus `beta` times the KL from the reference."""
        sample = scores["completion"]
        log_ratio = sample.logps - sampled_logps(sample)
        metrics = generator_metrics(sample)
        losses = -self._objective(sample, log_ratio, metrics)
        if "generator" in sample.token_values and self.vllm_importance_sampling_correction:
            losses = losses * self._importance_weights(sample, metrics)
        if self.beta:
            gap = sample.token_values["reference"] - sample.logps
            kl = (gap.exp() - gap - 1) * log_ratio.exp()
            metrics["kl"] = kl
            losses = losses + self.beta * kl

        if self.loss_type in BY_TOKENS:
            return Loss({"completion_tokens": losses.sum()}, metrics)
        lengths: Tensor | int
        if self.loss_type == "dr_grpo":
            lengths = self.max_completion_length
        else:
            lengths = sample.tokens.clamp(min=1)
        return Loss({"rows": (sample.per_branch(losses) / lengths).sum()}, metrics)

    def _objective(self, sample: Scores, log_ratio: Tensor, metrics: dict[str, Any]) -> Tensor:
        """Return each token's surrogate objective, to be maximized, and add how often it was clipped to `metrics`."""
        advantage = sample.values["advantage"]
        per_token: Tensor | slice  # the index that spreads a ratio's objective over its tokens
        if self.importance_sampling_level == "sequence":  # GSPO (Zheng et al. 2025)
            ratio = (sample.per_branch(log_ratio) / sample.tokens.clamp(min=1)).exp()
            unit = "rows"
            per_token = sample.owner
        else:
            ratio = log_ratio.exp()
            advantage = advantage[sample.owner]
            unit = "tokens"
            per_token = slice(None)
        if self.loss_type == "sapo":  # Gao et al. 2025
            temperature = advantage.new_full((), self.sapo_temperature_pos).where(
                advantage > 0, self.sapo_temperature_neg
            )
            return ((temperature * (ratio - 1)).sigmoid() * 4 / temperature * advantage)[per_token]
        if self.loss_type == "cispo":  # MiniMax 2025
            cap = self.ratio_cap
            clipped = ((ratio > cap) & (advantage > 0)).float()
            metrics["cispo_clip_ratio"] = rescale_for_skipped(sample, clipped, unit)
            return (ratio.detach().clamp(max=cap) * advantage)[per_token] * sample.logps
        objective, clipped = self.clipped_objective(ratio, advantage)
        metrics["clip_ratio"] = rescale_for_skipped(sample, clipped, unit)
        return objective[per_token]

    def _importance_weights(self, sample: Scores, metrics: dict[str, Any]) -> Tensor:
        """Return each token's importance weight for the gap between vLLM's log-probs and the trainer's.

        The weights, and which of them were clipped, are added to `metrics`.
        """
        level, _, action = self.vllm_importance_sampling_mode.partition("_")
        gap = (sampled_logps(sample) - sample.token_values["generator"]).nan_to_num()
        if level == "sequence":
            gap = sample.per_branch(gap)
        ratio = gap.exp()
        bounded = ratio.clamp(
            self.vllm_importance_sampling_clip_min or 0.0, self.vllm_importance_sampling_clip_max or math.inf
        )
        if action == "truncate":
            weight = bounded
        else:
            weight = bounded * (bounded == ratio)
        metrics[MEAN_WEIGHT] = weight
        metrics["sampling/frac_modified_importance_sampling_ratio"] = (bounded != ratio).float()
        if level == "sequence":
            return weight[sample.owner]
        return weight


@dataclass(kw_only=True)
class GDPO(GRPO):
    """GRPO that standardises each reward within its group before it sums them."""

    name: str = "gdpo"
    multi_objective_aggregation: str = option("normalize_then_sum", choices=AGGREGATIONS)

    trl_trainer: ClassVar[str | None] = "GRPO"
