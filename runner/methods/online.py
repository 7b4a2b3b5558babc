"""What the methods that sample their own completions have in common.

Rewards come as [prompts, samples, functions], with NaN where a function does not apply.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from runner.config.fields import option
from runner.group import RowKind
from runner.methods.base import Method

if TYPE_CHECKING:
    from torch import Tensor

EPSILON = 1e-4  # TRL's, beside every standard deviation


@dataclass
class OnlineMethod(Method):
    rewards: list[str] = option(list)
    reward_weights: list[float] | None = None
    num_generations: int = 8
    num_generations_eval: int | None = option(None, at_least=1, incidental=True)  # None: num_generations
    max_completion_length: int = option(512, at_least=1)
    temperature: float = option(1.0, above=0)
    top_p: float = option(1.0, above=0, at_most=1)
    beta: float = option(0.0, at_least=0)
    epsilon: float = option(0.2, above=0, below=1)
    epsilon_high: float | None = option(None, above=0)  # None: epsilon
    num_iterations: int = option(1, at_least=1)
    mask_truncated_completions: bool = False

    row_kind: ClassVar[RowKind] = "prompts"
    # The KL penalty is part of the reward, so it is needed before the advantages.
    penalises_reward: ClassVar[bool] = False

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    @property
    def reserved_tokens(self) -> int:
        return self.max_completion_length

    @property
    def updates_per_batch(self) -> int:
        return self.num_iterations

    @property
    def scoring_temperature(self) -> float:
        return self.temperature

    def weighted_sum(self, rewards: Tensor) -> Tensor:
        """[prompts, samples]; NaN only where no function applies."""
        weights = rewards.new_tensor(self.reward_weights or [1.0] * rewards.shape[-1])
        return (rewards * weights).nansum(-1).masked_fill(rewards.isnan().all(-1), math.nan)

    def combined(self, rewards: Tensor) -> Tensor:
        """The one number that a sample is judged by, against the others of its group."""
        return self.weighted_sum(rewards)

    def advantages(self, rewards: Tensor, log_ratio: Tensor) -> Tensor:
        """[prompts, samples]. `log_ratio` is each sample's log-prob less the reference's, if `penalises_reward`."""
        raise NotImplementedError

    def clipped_objective(self, ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """PPO's pessimistic objective, and whether the clip was active."""
        clipped = ratio.clamp(1 - self.epsilon, 1 + (self.epsilon_high or self.epsilon)) * advantage
        return (ratio * advantage).minimum(clipped), (clipped < ratio * advantage).float()


def centred(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    return values - values.nanmean(dim, keepdim=True)


def deviation(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    """The sample standard deviation of what is not NaN."""
    count = (~values.isnan()).sum(dim, keepdim=True)
    return (centred(values, dim).square().nansum(dim, keepdim=True) / (count - 1)).sqrt()


def standardised(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    return centred(values, dim) / (deviation(values, dim) + EPSILON)
