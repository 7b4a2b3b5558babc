"""On-policy distillation (Agarwal et al. 2024): the student samples, and learns the teacher's whole distribution."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from runner.core.options import option
from runner.methods.base import Loss, Scores
from runner.methods.online import OnlineMethod

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Distill(OnlineMethod):
    """Lowers the divergence between the student's and the teacher's distributions on the student's own samples."""

    name: str = "distill"
    lr_adapter: float = option(1e-4, above=0, below=1)
    num_generations: int = 1
    beta: float = option(1.0, at_least=0, at_most=1)  # 0: forward KL. 1: reverse KL
    teacher: str | None = None
    teacher_quantization: str | None = option(None, choices=("nf4", "int8"))  # None: as it was trained or stored

    learns_from_rewards: ClassVar[bool] = False
    trl_trainer: ClassVar[str | None] = "Distillation"

    @property
    def uses_reference(self) -> bool:
        """False, because the loss compares the student with the teacher, and `beta` is no KL penalty here."""
        return False

    def trl_arguments(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Return only the keys that TRL's distillation trainer takes."""
        return {key: keys[key] for key in ("beta", "temperature", "top_p", "max_completion_length")}

    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Return the generalised Jensen-Shannon divergence of each row of two [tokens, vocabulary] logits."""
        student = (student / self.temperature).log_softmax(-1)
        teacher = (teacher / self.temperature).log_softmax(-1)
        if self.beta == 0:
            return _kl(teacher, student)
        if self.beta == 1:
            return _kl(student, teacher)
        mixture = (student + math.log1p(-self.beta)).logaddexp(teacher + math.log(self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        """Return the mean divergence per token. The scorer gives each token's `divergence` in place of its log-prob."""
        return Loss({"completion_tokens": scores["completion"].logps.sum()})


def _kl(first: Tensor, second: Tensor) -> Tensor:
    """Return KL(first || second) for each row of two log-probs."""
    return (first.exp() * (first - second)).sum(-1)
