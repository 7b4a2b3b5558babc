"""The output head and its log-softmax at given targets, without ever holding all the logits.

The fused path walks the vocabulary in tiles with a running maximum and sum, as flash attention walks keys.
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

# Logits held at once: what a CPU's cache holds, and enough to hide a GPU's launches.
CPU_TILE = 2**21
GPU_TILE = 2**26
NARROWEST_TILE = 256
WIDEST_TILE = 16384  # a Triton program holds one row of a tile in registers
REFERENCE_ROWS = 256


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
) -> Tensor:
    """log_softmax(softcap(scale * (hidden @ weight.T + bias)) / temperature) at `targets`, as fp32 [N]."""
    if softcap is None:
        transform = _Transform(scale / temperature, None)
    else:
        transform = _Transform(scale / softcap, softcap / temperature)
    if not fused or len(hidden) == 0:
        return _reference(hidden, weight, bias, targets, transform)
    hidden = hidden.to(matmul_dtype(hidden))
    logprobs: Tensor = _LinearLogprob.apply(hidden, weight, bias, targets, transform, torch.is_grad_enabled())
    return logprobs


@dataclass(frozen=True)
class _Transform:
    """score = inner * logit, or cap * tanh(inner * logit)."""

    inner: float
    cap: float | None

    def scores(self, logits: Tensor) -> Tensor:
        scaled = logits.float() * self.inner
        return scaled if self.cap is None else self.cap * scaled.tanh()

    def slope(self, scores: Tensor) -> Tensor:
        if self.cap is None:
            return torch.full_like(scores, self.inner)
        return (self.cap - scores.square() / self.cap) * self.inner


def _reference(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: _Transform) -> Tensor:
    def chunk(rows: Tensor, wanted: Tensor) -> Tensor:
        return transform.scores(F.linear(rows, weight, bias)).log_softmax(-1).gather(1, wanted[:, None])[:, 0]

    chunks = zip(hidden.split(REFERENCE_ROWS), targets.split(REFERENCE_ROWS), strict=True)
    return torch.cat([checkpoint(chunk, rows, wanted, use_reentrant=False) for rows, wanted in chunks])


@dataclass(frozen=True)
class _Tile:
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
    fits = (GPU_TILE if hidden.is_cuda else CPU_TILE) // len(hidden)
    width = min(1 << (max(fits, NARROWEST_TILE).bit_length() - 1), WIDEST_TILE)
    for start in range(0, len(weight), width):
        columns = slice(start, start + width)
        part = weight[columns].to(hidden.dtype)
        logits = products.linear(hidden, part, None if bias is None else bias[columns].to(hidden.dtype))
        if runs_triton(logits):
            from runner_kernels.triton_ops.logprob import exponentiate

            yield _Tile(columns, part, *exponentiate(logits, targets - start, transform.inner, transform.cap))
        else:
            yield _Tile(columns, part, *_exponentiate(logits, targets - start, transform.inner, transform.cap))


def _exponentiate(
    logits: Tensor, targets: Tensor, inner: float, cap: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scores, slope = logits.float(), None
    if inner != 1:
        scores.mul_(inner)
    if cap is not None:
        slope = scores.tanh_().square().mul_(-cap).add_(cap)
        scores.mul_(cap)
    column, inside = _locate(targets, scores.shape[1])
    target_score = torch.where(inside, scores.gather(1, column), 0.0)
    top = scores.amax(1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
    # exp2 is several times faster than MKL's exp, most of all where the result underflows.
    others = scores.sub_(top).mul_(math.log2(math.e)).exp2_()
    total = others.sum(1)
    others.scatter_(1, column, others.gather(1, column).masked_fill_(inside, 0.0))
    if slope is not None:
        others.mul_(slope)
    return top[:, 0], total, target_score[:, 0], others.to(logits.dtype)


def _locate(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    column = targets.clamp(0, width - 1)
    return column[:, None], (column == targets)[:, None]


class _LinearLogprob(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: _Transform,
        grad_enabled: bool,
    ) -> Tensor:
        # A frozen head needs only d(logprob)/d(hidden), which is as small as `hidden` and is formed right here.
        ctx.frozen = not any(ctx.needs_input_grad[1:3])
        wants_jacobian = grad_enabled and ctx.frozen and ctx.needs_input_grad[0]
        top = torch.full_like(targets, -torch.inf, dtype=torch.float32)
        total, score = torch.zeros_like(top), torch.zeros_like(top)
        expected = torch.zeros_like(hidden, dtype=torch.float32) if wants_jacobian else None
        for tile in _tiles(hidden, weight, bias, targets, transform):
            new_top = torch.maximum(top, tile.top)
            old_share, new_share = (top - new_top).exp(), (tile.top - new_top).exp()
            top, total, score = new_top, total * old_share + tile.total * new_share, score + tile.target_score
            if expected is not None:
                expected.mul_(old_share[:, None])
                expected.addcmul_(products.matmul(tile.others, tile.weight), new_share[:, None])
        logprobs = (score - top) - total.log()
        target_slope = -logprobs.expm1() * transform.slope(score)
        if expected is not None:
            expected.mul_((-transform.inner / total)[:, None])
            ctx.save_for_backward(expected.addcmul_(weight.index_select(0, targets), target_slope[:, None]))
        elif grad_enabled:
            ctx.transform = transform
            ctx.save_for_backward(hidden, weight, bias, targets, top, total, target_slope)
        return logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.frozen:
            return ctx.saved_tensors[0] * grad[:, None], None, None, None, None, None
        hidden, weight, bias, targets, top, total, target_slope = ctx.saved_tensors
        wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32) if wants_hidden else None
        grad_weight = torch.empty_like(weight) if wants_weight else None
        grad_bias = torch.empty_like(bias) if wants_bias else None
        of_others, of_target = grad * -ctx.transform.inner / total, (grad * target_slope)[:, None]
        for tile in _tiles(hidden, weight, bias, targets, ctx.transform):
            grad_logits = tile.others.mul_((of_others * (tile.top - top).exp())[:, None])
            column, inside = _locate(targets - tile.columns.start, len(tile.weight))
            grad_logits.scatter_add_(1, column, (of_target * inside).to(grad_logits.dtype))
            if grad_hidden is not None:
                grad_hidden += products.matmul(grad_logits, tile.weight)
            if grad_weight is not None:
                grad_weight[tile.columns] = products.weight_gradient(grad_logits, hidden)
            if grad_bias is not None:
                grad_bias[tile.columns] = grad_logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None
