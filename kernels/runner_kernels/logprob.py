"""The output head and its log-softmax at given targets, without holding all the logits unless asked to.

The fused path walks the vocabulary in tiles with a running maximum and sum, as flash attention walks keys.
A *logit* is the head's output, and a *score* is what the softmax takes: the logit after scaling and soft-capping.

For a frozen head, the input's gradient is formed in the forward pass. A large trained head keeps its tiles for the
backward pass, unless the run recomputes layers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from runner_kernels import products
from runner_kernels.dispatch import matmul_dtype, runs_triton

# The logits in a tile: what a CPU's cache holds, and enough to hide the time of a GPU's launches.
CPU_TILE = 2**21
GPU_TILE = 2**26
MIN_TILE_WIDTH = 256
MAX_TILE_WIDTH = 16384  # a Triton program holds one row of a tile in registers
REFERENCE_ROWS = 256  # the rows whose logits the plain path holds at once


def linear_logprob(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    fused: bool = True,
    keep_tiles: bool = False,
) -> Tensor:
    """Return `log_softmax(softcap(scale * (hidden @ weight.T + bias)) / temperature)` at `targets`, as fp32 [rows].

    With `keep_tiles`, a trained head on the fused path keeps a value for each logit, and does not compute it again.
    """
    if softcap is None:
        transform = _Transform(scale / temperature, None)
    else:
        transform = _Transform(scale / softcap, softcap / temperature)
    if not fused or len(hidden) == 0:
        return _reference(hidden, weight, bias, targets, transform)
    hidden = hidden.to(matmul_dtype(hidden))
    grad_enabled = torch.is_grad_enabled()
    logprobs: Tensor = _LinearLogprob.apply(hidden, weight, bias, targets, transform, grad_enabled, keep_tiles)
    return logprobs


@dataclass(frozen=True)
class _Transform:
    """Turns a logit into a score, which is `inner * logit`, or with a cap `cap * tanh(inner * logit)`."""

    inner: float
    cap: float | None

    def scores(self, logits: Tensor) -> Tensor:
        """Return the scores of these logits, in fp32."""
        scaled = logits.float() * self.inner
        if self.cap is None:
            return scaled
        return self.cap * scaled.tanh()

    def slope(self, scores: Tensor) -> Tensor:
        """Return the derivative of each score with respect to its logit."""
        if self.cap is None:
            return torch.full_like(scores, self.inner)
        return (self.cap - scores.square() / self.cap) * self.inner


def _reference(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: _Transform) -> Tensor:
    """Compute the log-probs in plain PyTorch, in checkpointed chunks of rows."""

    def logprobs(rows: Tensor, wanted: Tensor) -> Tensor:
        """Return the log-probs of the tokens `wanted` for one chunk of hidden states."""
        return transform.scores(F.linear(rows, weight, bias)).log_softmax(-1).gather(1, wanted[:, None])[:, 0]

    chunks = zip(hidden.split(REFERENCE_ROWS), targets.split(REFERENCE_ROWS), strict=True)
    return torch.cat([checkpoint(logprobs, rows, wanted, use_reentrant=False) for rows, wanted in chunks])


@dataclass(frozen=True)
class _Tile:
    """The softmax's statistics over some columns of the vocabulary."""

    columns: slice
    weight: Tensor
    top: Tensor  # each row's largest score
    total: Tensor  # each row's sum of exp(score - top)
    target_score: Tensor  # zero where the target is in another tile
    # exp(score - top) * slope / inner. The target's own entry is zero: its term of the gradient is added in
    # fp32, because for a confident prediction two rounded terms would cancel to noise.
    others: Tensor


def _tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: _Transform
) -> Iterator[_Tile]:
    """Yield the softmax statistics of each tile, a slice of the vocabulary, computing one tile at a time."""
    width = _tile_width(hidden)
    for start in range(0, len(weight), width):
        columns = slice(start, start + width)
        tile_weight = weight[columns].to(hidden.dtype)
        tile_bias = None
        if bias is not None:
            tile_bias = bias[columns].to(hidden.dtype)
        logits = products.linear(hidden, tile_weight, tile_bias)
        if runs_triton(logits):
            from runner_kernels.triton_ops import logprob as triton_op

            statistics = triton_op.exponentiate(logits, targets - start, transform.inner, transform.cap)
        else:
            statistics = _exponentiate(logits, targets - start, transform.inner, transform.cap)
        yield _Tile(columns, tile_weight, *statistics)


def _tiles_for_backward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: _Transform, kept: list[Tensor]
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield each tile's `columns`, `weight`, `top` and `others`. They are computed again unless they were kept.

    `kept` is empty, or holds `top` and `others` of each tile in turn. The caller may overwrite the `others` it gets.
    """
    if not kept:
        for tile in _tiles(hidden, weight, bias, targets, transform):
            yield tile.columns, tile.weight, tile.top, tile.others
        return
    start = 0
    for top, others in zip(kept[::2], kept[1::2], strict=True):
        columns = slice(start, start + others.shape[1])
        yield columns, weight[columns].to(hidden.dtype), top, others.clone()
        start = columns.stop


def _tile_width(hidden: Tensor) -> int:
    """Return how many vocabulary columns a tile has for this many rows, as a power of two."""
    logits_per_tile = GPU_TILE if hidden.is_cuda else CPU_TILE
    width = max(logits_per_tile // len(hidden), MIN_TILE_WIDTH)
    return min(1 << (width.bit_length() - 1), MAX_TILE_WIDTH)


def _exponentiate(
    logits: Tensor, targets: Tensor, inner: float, cap: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the softmax statistics of a tile of logits: `_Tile`'s `top`, `total`, `target_score` and `others`.

    It may overwrite `logits`.
    """
    scores = logits.float()
    slope = None
    if inner != 1:
        scores.mul_(inner)
    if cap is not None:
        slope = scores.tanh_().square().mul_(-cap).add_(cap)
        scores.mul_(cap)
    column, is_inside = _locate_targets(targets, scores.shape[1])
    target_score = torch.where(is_inside, scores.gather(1, column), 0.0)
    # It stays finite, so that a tile whose tokens are all banned gives zeros and not NaN.
    top = scores.amax(1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
    # exp2 is several times faster than MKL's exp, most of all where the result underflows.
    others = scores.sub_(top).mul_(math.log2(math.e)).exp2_()
    total = others.sum(1)
    others.scatter_(1, column, others.gather(1, column).masked_fill_(is_inside, 0.0))
    if slope is not None:
        others.mul_(slope)
    return top[:, 0], total, target_score[:, 0], others.to(logits.dtype)


def _locate_targets(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return each target's column, clamped into a tile of this width, and whether it lies in the tile."""
    column = targets.clamp(0, width - 1)
    return column[:, None], (column == targets)[:, None]


class _LinearLogprob(torch.autograd.Function):
    """The autograd node of `linear_logprob`.

    A trained head keeps its tiles or computes them again in the backward pass. A frozen head needs only
    d(logprob)/d(hidden), which is as small as `hidden`, so the forward pass forms it and the backward pass has no
    product left to do.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: _Transform,
        grad_enabled: bool,
        keep_tiles: bool,
    ) -> Tensor:
        """Return the targets' log-probs, by an online softmax over the vocabulary's tiles."""
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        ctx.is_frozen = not (wants_weight or wants_bias)
        top = torch.full_like(targets, -torch.inf, dtype=torch.float32)
        total, target_score = torch.zeros_like(top), torch.zeros_like(top)
        jacobian = None  # during the loop, the other tokens' rows of `weight`, each weighted by its entry of `others`
        if grad_enabled and ctx.is_frozen and wants_hidden:
            jacobian = torch.zeros_like(hidden, dtype=torch.float32)

        kept: list[Tensor] = []
        for tile in _tiles(hidden, weight, bias, targets, transform):
            if keep_tiles and grad_enabled and not ctx.is_frozen:
                kept += (tile.top, tile.others)
            new_top = torch.maximum(top, tile.top)
            old_factor, tile_factor = (top - new_top).exp(), (tile.top - new_top).exp()
            top = new_top
            total = total * old_factor + tile.total * tile_factor
            target_score = target_score + tile.target_score
            if jacobian is not None:
                jacobian.mul_(old_factor[:, None])
                jacobian.addcmul_(products.matmul(tile.others, tile.weight), tile_factor[:, None])

        logprobs = (target_score - top) - total.log()
        target_slope = -logprobs.expm1() * transform.slope(target_score)  # d(logprob)/d(the target's logit)
        if jacobian is not None:
            jacobian.mul_((-transform.inner / total)[:, None])
            jacobian.addcmul_(weight.index_select(0, targets), target_slope[:, None])
            ctx.save_for_backward(jacobian)
        elif grad_enabled:
            ctx.transform = transform
            ctx.save_for_backward(hidden, weight, bias, targets, top, total, target_slope, *kept)
        return logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of `hidden`, and for a trained head those of its weight and bias."""
        if ctx.is_frozen:
            (jacobian,) = ctx.saved_tensors
            return jacobian * grad[:, None], None, None, None, None, None, None

        hidden, weight, bias, targets, top, total, target_slope, *kept = ctx.saved_tensors
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_hidden = grad_weight = grad_bias = None
        if wants_hidden:
            grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        if wants_weight:
            grad_weight = torch.empty_like(weight)
        if wants_bias:
            grad_bias = torch.empty_like(bias)

        others_factor = grad * -ctx.transform.inner / total
        grad_target = (grad * target_slope)[:, None]
        tiles = _tiles_for_backward(hidden, weight, bias, targets, ctx.transform, kept)
        for columns, tile_weight, tile_top, others in tiles:
            grad_logits = others.mul_((others_factor * (tile_top - top).exp())[:, None])
            column, is_inside = _locate_targets(targets - columns.start, len(tile_weight))
            grad_logits.scatter_add_(1, column, (grad_target * is_inside).to(grad_logits.dtype))
            if grad_hidden is not None:
                grad_hidden += products.matmul(grad_logits, tile_weight)
            if grad_weight is not None:
                grad_weight[columns] = products.weight_gradient(grad_logits, hidden)
            if grad_bias is not None:
                grad_bias[columns] = grad_logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None
