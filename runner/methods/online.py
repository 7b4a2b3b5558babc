"""What the methods that sample their own completions have in common.

Rewards come as [prompts, samples, functions], with NaN where a function does not apply.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from runner.core.group import RowKind
from runner.core.options import option
from runner.methods.base import Method, Scores

if TYPE_CHECKING:
    from torch import Tensor

EPSILON = 1e-4  # TRL's, beside every standard deviation
REWARD_TIMEOUT = 600.0  # the seconds that one call of a reward may take, unless the user gives another limit
# The feed acts on these itself, on either engine.
FEED_KEYS = (
    "rewards",
    "reward_timeout",
    "max_eval_completions",
    "tools",
    "environment",
    "max_turns",
    "tool_timeout",
)


@dataclass(kw_only=True)
class OnlineMethod(Method):
    """An objective that is computed on completions which the model samples as it trains."""

    # The rewards.
    rewards: list[str] = option(list)
    reward_weights: list[float] | None = None  # None: 1 for each
    reward_timeout: float | None = option(REWARD_TIMEOUT, above=0, incidental=True)  # seconds for one call

    # Sampling.
    num_generations: int = 8  # the completions of each prompt
    max_completion_length: int = option(512, at_least=1)
    temperature: float = option(1.0, above=0)
    top_p: float = option(1.0, above=0, at_most=1)
    num_generations_eval: int | None = option(None, at_least=1, incidental=True)  # None: num_generations
    max_eval_completions: int | None = option(256, at_least=1, incidental=True)  # of one evaluation; None: no limit

    # Tools that the model may call between its turns.
    tools: list[str] = option(list)
    environment: str | None = None  # a class whose methods are tools, with an instance for each completion
    max_turns: int | None = option(None, at_least=1)  # of the assistant. None: as many as the length allows
    tool_timeout: float | None = option(60.0, above=0, incidental=True)  # seconds for one call

    # The loss.
    beta: float = option(0.0, at_least=0)  # the weight of the KL from the reference
    epsilon: float = option(0.2, above=0, below=1)  # how far below 1 the probability ratio is clipped
    epsilon_high: float | None = option(None, above=0)  # how far above 1; None: epsilon
    num_iterations: int = option(1, at_least=1)  # the updates that are made on one batch of samples
    mask_truncated_completions: bool = False  # leave out of the loss a completion that was cut off

    row_kind: ClassVar[RowKind] = "prompts"
    # The KL penalty is part of the reward, so it is needed before the advantages.
    penalises_reward: ClassVar[bool] = False
    learns_from_rewards: ClassVar[bool] = True  # otherwise any rewards are only logged

    @property
    def has_tools(self) -> bool:
        """True if the model may call tools or an environment."""
        return bool(self.tools or self.environment)

    @property
    def uses_reference(self) -> bool:
        """True if there is a KL penalty."""
        return self.beta > 0

    @property
    def reserved_tokens(self) -> int:
        """Return `max_completion_length`, which a prompt must leave free for sampling."""
        return self.max_completion_length

    @property
    def updates_per_batch(self) -> int:
        """Return `num_iterations`, the number of optimizer steps on one batch of samples."""
        return self.num_iterations

    @property
    def reuses_sampled_logps(self) -> bool:
        """True if later updates on a batch compare the policy with the one that sampled it."""
        return self.learns_from_rewards and self.num_iterations > 1

    @property
    def scoring_temperature(self) -> float:
        """Return the sampling temperature, so that tokens are scored under the distribution that sampled them."""
        return self.temperature

    def trl_arguments(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Return the keys without those for rewards, tools and evaluation (`FEED_KEYS`), which TRL is not given."""
        return {key: value for key, value in keys.items() if key not in FEED_KEYS}

    def evaluation_size(self, prompts: int) -> tuple[int, int]:
        """Return how many of the held-out prompts to sample, and how many completions of each."""
        budget = self.max_eval_completions or math.inf
        # More prompts tell more than more completions of the same ones.
        affordable = int(max(min(self.num_generations, budget / max(prompts, 1)), 1))
        group_size = self.num_generations_eval or affordable
        sampled_prompts = int(max(min(prompts, budget / group_size), 1))
        return sampled_prompts, group_size

    @property
    def can_skip_zero_advantage(self) -> bool:
        """True if a completion with zero advantage adds nothing to the loss, and so can be skipped."""
        return False

    def padded_reward_weights(self, rewards: int) -> list[float]:
        """Return `reward_weights` padded with 1 to the length `rewards`. An environment's reward comes last."""
        given = self.reward_weights or []
        return [*given, *[1.0] * (rewards - len(given))]

    def weighted_sum(self, rewards: Tensor) -> Tensor:
        """Return the weighted sum of the rewards as [prompts, samples], with NaN only where no function applies."""
        weights = rewards.new_tensor(self.padded_reward_weights(rewards.shape[-1]))
        return (rewards * weights).nansum(-1).masked_fill(rewards.isnan().all(-1), math.nan)

    def total_reward(self, rewards: Tensor) -> Tensor:
        """Return each sample's total reward as [prompts, samples], by default the weighted sum of its rewards."""
        return self.weighted_sum(rewards)

    def advantages(self, rewards: Tensor, log_ratio: Tensor) -> Tensor:
        """Return the advantages as [prompts, samples].

        If `penalises_reward`, `log_ratio` is each sample's log-prob less the reference's.
        """
        raise NotImplementedError

    def clipped_objective(self, ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """Return PPO's clipped surrogate objective, and a mask that is 1 where the clip was active."""
        clipped = ratio.clamp(1 - self.epsilon, 1 + (self.epsilon_high or self.epsilon)) * advantage
        return (ratio * advantage).minimum(clipped), (clipped < ratio * advantage).float()


def sampled_logps(sample: Scores) -> Tensor:
    """Return each token's log-prob under the policy as it was before the rollout's first update."""
    return sample.token_values.get("sampled", sample.logps.detach())


def rescale_for_skipped(sample: Scores, clipped: Tensor, unit: str) -> Tensor:
    """Scale the clipping metric so that completions skipped for their zero advantage count as unclipped in its mean.

    `unit` is what the mean is taken over: "tokens" or "rows".
    """
    share = sample.values.get(f"computed_{unit}")
    if share is None:
        return clipped
    return clipped * share[0]


def generator_metrics(sample: Scores) -> dict[str, Tensor | tuple[Tensor, Tensor]]:
    """Return metrics of the gap between vLLM's log-probs and the trainer's, or {} if vLLM did not sample."""
    if "generator" not in sample.token_values:
        return {}
    gap = (sampled_logps(sample) - sample.token_values["generator"]).abs()
    known = (~gap.isnan()).float()
    name = "sampling/sampling_logp_difference"
    return {f"{name}/mean": (gap.nan_to_num(), known), f"{name}/max": gap.nan_to_num()}


def centred(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Return the values less their mean along `dim`, ignoring NaN."""
    return values - values.nanmean(dim, keepdim=True)


def nan_std(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Return the sample standard deviation along `dim`, ignoring NaN."""
    count = (~values.isnan()).sum(dim, keepdim=True)
    return (centred(values, dim).square().nansum(dim, keepdim=True) / (count - 1)).sqrt()


def standardised(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """Return the values with a mean of 0 and a deviation of about 1 along `dim`, ignoring NaN."""
    return centred(values, dim) / (nan_std(values, dim) + EPSILON)
