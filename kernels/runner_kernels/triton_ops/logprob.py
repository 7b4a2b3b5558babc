"""The softmax statistics of a tile of logits, in one pass. `_Tile` in runner_kernels/logprob.py describes them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner_kernels.triton_ops.common import row_launch_options, tanh


@triton.jit
def exponentiate_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    top_ptr: tl.tensor,
    total_ptr: tl.tensor,
    target_score_ptr: tl.tensor,
    width: int,
    inner: float,
    cap: float,
    capped: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Store the softmax statistics of one row, and overwrite its logits with `_Tile.others`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block)
    inside = columns < width
    scores = tl.load(logits_ptr + row * width + columns, inside, 0.0).to(tl.float32) * inner
    if capped:
        scores = cap * tanh(scores)
    is_target = inside & (columns == tl.load(targets_ptr + row).to(tl.int32))
    tl.store(target_score_ptr + row, tl.sum(tl.where(is_target, scores, 0.0)))
    # It stays finite, so that a tile whose tokens are all banned gives zeros and not NaN.
    top = tl.maximum(tl.max(tl.where(inside, scores, float("-inf"))), -3e38)
    others = tl.exp(tl.where(inside, scores - top, float("-inf")))
    tl.store(top_ptr + row, top)
    tl.store(total_ptr + row, tl.sum(others))
    if capped:
        others *= cap - scores * scores / cap
    tl.store(logits_ptr + row * width + columns, tl.where(is_target, 0.0, others), inside)


def exponentiate(
    logits: Tensor, targets: Tensor, inner: float, cap: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the softmax statistics of a tile of logits: `_Tile`'s `top`, `total`, `target_score` and `others`.

    `others` overwrites `logits`.
    """
    logits = logits.contiguous()
    rows, width = logits.shape
    top, total, target_score = (logits.new_empty(rows, dtype=torch.float32) for _ in range(3))
    tensors = (logits, targets.contiguous(), top, total, target_score)
    exponentiate_kernel[(rows,)](
        *tensors, width, float(inner), float(cap or 1), capped=cap is not None, **row_launch_options(width)
    )
    return top, total, target_score, logits
