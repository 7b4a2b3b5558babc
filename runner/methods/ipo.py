"""Identity preference optimization (Azar et al. 2023, equation 17), per token as in TRL."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.config.fields import option
from runner.methods.base import Loss, Method, Scores
from runner.methods.pairs import pair_metrics

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class IPO(Method):
    name: str = "ipo"
    lr_adapter: float = option(2e-5, above=0, below=1)
    beta: float = option(0.1, above=0)

    @property
    def uses_reference(self) -> bool:
        return True

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        chosen, rejected = scores["chosen"], scores["rejected"]
        gap = chosen.log_ratio / chosen.tokens - rejected.log_ratio / rejected.tokens
        metrics = pair_metrics(chosen, rejected, self.beta * chosen.log_ratio, self.beta * rejected.log_ratio)
        return Loss({"rows": (gap - 1 / (2 * self.beta)).square().sum()}, metrics)
