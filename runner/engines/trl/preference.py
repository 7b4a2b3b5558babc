"""Held-out `preference_accuracy`, which compares runs of different methods and which TRL does not report."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from trl.trainer.utils import selective_log_softmax

from runner.engines.trl.batch_formats import IGNORED, Batch


@contextmanager
def watching_preferences(model: nn.Module, batch: Batch) -> Iterator[list[float]]:
    """Yields a list that gets, for each pair, 1 if the policy gives the chosen answer more log-prob per token."""
    preferred: list[float] = []

    def read(module: nn.Module, inputs: Any, output: Any) -> None:
        if not preferred:  # the reference's pass comes second
            chosen, rejected = _mean_logps(output, batch).chunk(2)
            preferred.extend((chosen > rejected).float().tolist())

    has_pairs = "chosen_labels" in batch or ("completion_mask" in batch and "label" not in batch)
    handle = model.register_forward_hook(read) if has_pairs else None
    yield preferred
    if handle:
        handle.remove()


def _mean_logps(output: Any, batch: Batch) -> Tensor:
    if "chosen_labels" not in batch:
        return output.log_probs.sum(1) / output.label_mask.sum(1)
    logits = output.logits[:, :-1]
    labels = logits.new_zeros(logits.shape[:2], dtype=batch["chosen_labels"].dtype)
    for half, side in zip(labels.chunk(2), ("chosen_labels", "rejected_labels"), strict=True):
        half.copy_(F.pad(batch[side][:, 1:], (0, logits.shape[1] + 1 - batch[side].shape[1]), value=IGNORED))
    is_target = labels != IGNORED
    return (selective_log_softmax(logits, labels.clamp(min=0)) * is_target).sum(1) / is_target.sum(1)
