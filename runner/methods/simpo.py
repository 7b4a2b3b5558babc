"""Simple preference optimization (Meng et al. 2024): length-normalised log-probs and a target margin."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from runner.core.options import option
from runner.methods.base import Loss, Method, Scores
from runner.methods.pairs import logistic_loss, pair_metrics

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class SimPO(Method):
    """Raises the chosen answer's mean log-prob above the rejected answer's, with no reference model."""

    name: str = "simpo"
    lr_adapter: float = option(2e-5, above=0, below=1)
    beta: float = option(2.0, above=0)
    gamma: float = option(0.5, at_least=0)
    label_smoothing: float = option(0.0, at_least=0, below=0.5)
    cpo_alpha: float = option(0.0, at_least=0)

    trl_trainer: ClassVar[str | None] = "CPO"

    def trl_arguments(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of TRL's CPOConfig for the SimPO loss. `gamma` is popped and becomes `simpo_gamma`."""
        return {"loss_type": "simpo", "simpo_gamma": keys.pop("gamma"), **keys}

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        """Return the logistic loss on the gap in mean log-probs less `gamma`, plus the chosen one's weighted NLL."""
        chosen, rejected = scores["chosen"], scores["rejected"]
        chosen_reward, rejected_reward = self.beta * chosen.mean, self.beta * rejected.mean
        terms = {
            "rows": logistic_loss(chosen_reward - rejected_reward - self.gamma, self.label_smoothing).sum(),
            "chosen_tokens": -self.cpo_alpha * chosen.total.sum(),
        }
        return Loss(terms, pair_metrics(chosen, rejected, chosen_reward, rejected_reward))
