"""Odds-ratio preference optimization (Hong et al. 2024). As in TRL, the NLL term includes the prompt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from runner.core.group import Group
from runner.core.options import option
from runner.core.row import Branch, Row
from runner.methods.base import Loss, Method, Scores, log_sigmoid
from runner.methods.pairs import pair_metrics

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class ORPO(Method):
    """Lowers the NLL of the prompt and the chosen answer, and raises that answer's odds above the rejected one's."""

    name: str = "orpo"
    lr_adapter: float = option(5e-5, above=0, below=1)
    lr_full: float = option(5e-6, above=0, below=1)
    beta: float = option(0.1, above=0)
    nll_on_prompt: bool = True  # False: the NLL is the mean over the chosen answer alone, as in LLaMA-Factory

    trl_trainer: ClassVar[str | None] = "ORPO"

    def trl_arguments(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of TRL's ORPOConfig, whose NLL always includes the prompt."""
        return {key: value for key, value in keys.items() if key != "nll_on_prompt"}

    def rows(self, groups: Sequence[Group], max_length: int) -> list[Row]:
        """Return the pairs' rows, each with a `transcript` branch that scores the prompt and the chosen answer."""
        if not self.nll_on_prompt:
            return super().rows(groups, max_length)
        return [
            replace(row, branches=[*row.branches, Branch("transcript", row.branches[0].ids, scores_prompt=True)])
            for row in super().rows(groups, max_length)
        ]

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        """Return the NLL of the prompt and the chosen answer, plus `beta` times the loss on the log odds ratio."""
        chosen, rejected = scores["chosen"], scores["rejected"]
        log_odds_ratio = log_odds(chosen.mean) - log_odds(rejected.mean)
        odds_loss = -self.beta * log_sigmoid(log_odds_ratio).sum()
        metrics = pair_metrics(chosen, rejected, self.beta * chosen.mean, self.beta * rejected.mean)
        if not self.nll_on_prompt:
            return Loss({"rows": odds_loss - chosen.mean.sum()}, metrics | {"nll_loss": -chosen.mean})

        transcript = scores["transcript"]
        terms = {"rows": odds_loss, "transcript_tokens": -transcript.total.sum()}
        return Loss(terms, metrics | {"nll_loss": -transcript.logps})


def log_odds(logp: Tensor) -> Tensor:
    """Return log(p / (1 - p)) for a log-prob."""
    # A probability that rounds to 1 has infinite odds, and would make the gradient NaN.
    logp = logp.clamp(max=-1e-12)
    return logp - (-logp.expm1()).log()
