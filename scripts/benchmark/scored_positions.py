"""Takes from a count of FLOPs what TRL's output head spends only on a CPU.

On a GPU that head computes the positions that have a label. On a CPU it computes every position, and masks the rest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from scripts.benchmark.flops import Flops

NO_LABEL = -100
ALL = Fraction(1)


class ScoredPositions:
    """Scales the head's FLOPs in a running count by the share of positions that each pass scores.

    TRL asks for its head by calling the model with `fused_lm_head=True`. The head's products are the last of that call.
    Products with the head between calls are the backward pass of the last call that had gradients.
    """

    def __init__(self, flops: Flops) -> None:
        self.flops = flops
        self._settled = flops.head
        self._share_in_backward = ALL

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Follow the calls of all modules during the block."""
        with (
            register_module_forward_pre_hook(lambda module, args: self.settle_backward()),
            register_module_forward_hook(self._settle_forward, with_kwargs=True),
        ):
            yield

    def settle_backward(self) -> None:
        """Scale the head's FLOPs since the last call of a module. Call this before reading the count."""
        self._settle(self._share_in_backward)

    def _settle_forward(self, module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Scale the head's FLOPs in a call that has just ended."""
        if not kwargs.get("fused_lm_head"):
            self._settle(ALL)
            return
        labels = kwargs.get("shift_labels")
        if labels is None:
            labels = kwargs["labels"][:, 1:]
        share = Fraction(int((labels != NO_LABEL).sum()), labels.numel())
        unscored = self._settle(share)
        if not torch.is_grad_enabled():
            return
        self._share_in_backward = share
        # The gradient of a trained head costs one more forward pass. It reads no weight, so it is not among `head`.
        if module.get_output_embeddings().weight.requires_grad:
            self.flops.products -= unscored

    def _settle(self, share: Fraction) -> int:
        """Keep this share of the head's FLOPs that have not been scaled yet, and return how many were taken off."""
        unscored = round((self.flops.head - self._settled) * (1 - share))
        self.flops.head -= unscored
        self.flops.products -= unscored
        self._settled = self.flops.head
        return unscored
