"""Contrastive preference optimization (Xu et al. 2024): no reference, and an NLL term on the chosen answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from runner.core.options import option
from runner.methods.base import Loss, Method, Scores
from runner.methods.pairs import logistic_loss, pair_metrics

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class CPO(Method):
    """Raises the chosen answer's log-prob above the rejected answer's, and adds `cpo_alpha` times its NLL."""

    name: str = "cpo"
    lr_adapter: float = option(2e-5, above=0, below=1)
    beta: float = option(0.1, above=0)
    label_smoothing: float = option(0.0, at_least=0, below=0.5)
    cpo_alpha: float = option(1.0, at_least=0)

    trl_trainer: ClassVar[str | None] = "CPO"

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        """Return the logistic loss on the gap between the answers' log-probs, plus the chosen one's weighted NLL."""
        chosen, rejected = scores["chosen"], scores["rejected"]
        chosen_reward, rejected_reward = self.beta * chosen.total, self.beta * rejected.total
        terms = {
            "rows": logistic_loss(chosen_reward - rejected_reward, self.label_smoothing).sum(),
            "chosen_tokens": -self.cpo_alpha * chosen.total.sum(),
        }
        return Loss(terms, pair_metrics(chosen, rejected, chosen_reward, rejected_reward))
