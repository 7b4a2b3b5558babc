"""Supervised fine-tuning and pretraining: the mean NLL of the step's trained tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from runner.core.group import RowKind
from runner.core.options import option
from runner.methods.base import Loss, Method, Scores

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class SFT(Method):
    """Lowers the NLL of the completions' trained tokens."""

    name: str = "sft"
    lr_adapter: float = option(2e-4, above=0, below=1)
    lr_full: float = option(2e-5, above=0, below=1)

    row_kind: ClassVar[RowKind] = "completions"
    trl_trainer: ClassVar[str | None] = "SFT"

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        """Return the NLL of the completions' trained tokens, to be averaged over the step's tokens."""
        return Loss({"completion_tokens": -scores["completion"].total.sum()})


@dataclass(kw_only=True)
class Pretrain(SFT):
    """Lowers the NLL of plain documents, which have no prompt."""

    name: str = "pretrain"

    row_kind: ClassVar[RowKind] = "text"
    trl_trainer: ClassVar[str | None] = "SFT"
