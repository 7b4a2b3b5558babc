"""Rotary position embedding in the rotate-half form.

x is [batch, heads, tokens, width]. cos and sin are [batch or 1, tokens, rotated width], looked up at whatever
positions the tokens have, so packed rows need nothing more.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels.dispatch import is_overhead_bound, runs_triton


def rope_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x in plain PyTorch. Columns beyond the tables' width stay as they are."""
    rotated, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = rotated.chunk(2, -1)
    return torch.cat([rotated * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None], rest], -1)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return x with the rotary embedding applied, as `rope_reference` does but without its temporaries."""
    width = x.shape[-1]
    if is_overhead_bound(x) and width == cos.shape[-1]:
        return (x * cos.unsqueeze(1)).addcmul_(x.roll(width // 2, -1), sin.unsqueeze(1) * _signs(width, sin.dtype))
    if not torch.is_grad_enabled():
        return _rotate(x, cos, sin, transposed=False)
    if cos.requires_grad or sin.requires_grad:  # the node below gives no gradient to learned frequencies
        return rope_reference(x, cos, sin)
    out: Tensor = _Rope.apply(x, cos, sin)
    return out


@cache
def _signs(width: int, dtype: torch.dtype) -> Tensor:
    """Return -1 for the first half of a head and 1 for the second."""
    return torch.tensor([-1, 1], dtype=dtype, device="cpu").repeat_interleave(width // 2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, strides: tuple[int, ...] | None = None) -> Tensor:
    """Apply the rotation, or its transpose, which is its backward pass. The result has `strides`, or else x's order."""
    if x.stride(-1) != 1:
        x = x.contiguous()
    dtype = torch.promote_types(x.dtype, cos.dtype)
    if strides is None:
        out = torch.empty_like(x, dtype=dtype)
    else:
        out = x.new_empty_strided(x.shape, strides, dtype=dtype)
    width = cos.shape[-1]
    if width < x.shape[-1]:
        out[..., width:] = x[..., width:]
    if runs_triton(x):
        from runner_kernels.triton_ops import rope as triton_op

        triton_op.rotate(x, cos, sin, out, transposed)
        return out

    first, second = x[..., :width].chunk(2, -1)
    sin_first, sin_second = sin[:, None].chunk(2, -1)
    out_first, out_second = torch.mul(x[..., :width], cos[:, None], out=out[..., :width]).chunk(2, -1)
    if transposed:
        out_first.addcmul_(second, sin_second)
        out_second.addcmul_(first, sin_first, value=-1)
    else:
        out_first.addcmul_(second, sin_first, value=-1)
        out_second.addcmul_(first, sin_second)
    return out


class _Rope(torch.autograd.Function):
    """The autograd node of `rope`. It keeps only the tables."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Return x with the rotary embedding applied."""
        ctx.save_for_backward(cos, sin)
        out = _rotate(x, cos, sin, transposed=False)
        # Tokens come before heads in a projection's memory. A gradient in another order would have to be copied.
        ctx.strides = out.stride()
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of x, by applying the transposed rotation."""
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, transposed=True, strides=ctx.strides), None, None
