"""Identity preference optimization (Azar et al. 2023, equation 17), per token as in TRL."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from runner.core.options import option
from runner.methods.base import Loss, Method, Scores
from runner.methods.dpo_losses import Pairs, ipo
from runner.methods.pairs import pair_metrics

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class IPO(Method):
    """Pulls the gap between the chosen and the rejected answer's log-ratios per token towards 1 / (2 beta)."""

    name: str = "ipo"
    lr_adapter: float = option(2e-5, above=0, below=1)
    beta: float = option(0.1, above=0)

    trl_trainer: ClassVar[str | None] = "DPO"

    @property
    def uses_reference(self) -> bool:
        """True, because the loss is on log-ratios to the reference."""
        return True

    def trl_arguments(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of TRL's DPOConfig, with its IPO loss selected."""
        return keys | {"loss_type": ["ipo"]}

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        """Return each pair's squared distance from the target gap, summed."""
        chosen, rejected = scores["chosen"], scores["rejected"]
        pairs = Pairs(chosen, rejected, self.beta)
        return Loss({"rows": ipo(pairs).sum()}, pair_metrics(chosen, rejected, *pairs.rewards))
