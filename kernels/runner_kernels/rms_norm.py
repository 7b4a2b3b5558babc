"""RMSNorm as one autograd node, which keeps one activation instead of two.

In fp32 on a CPU, the kept activation is the one that the next layer keeps anyway.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels import native
from runner_kernels.dispatch import is_overhead_bound, runs_triton

# Dividing by a gain above this gives the normalized input back to within rounding.
_MIN_INVERTIBLE_GAIN = 1e-12


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float, *, unit_offset: bool = False) -> Tensor:
    """Compute RMSNorm in plain PyTorch.

    This is Llama's form, or with `unit_offset` Gemma's, whose gain is `1 + weight` and whose result has x's dtype.
    """
    normalized = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)
    if unit_offset:
        return (normalized * (1 + weight.float())).to(x.dtype)
    return weight * normalized.to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, unit_offset: bool = False) -> Tensor:
    """Compute what `rms_norm_reference` does, in less time and memory."""
    if is_overhead_bound(x) and x.dtype == weight.dtype == torch.float32:
        gain = weight + 1 if unit_offset else weight
        return torch.rms_norm(x, weight.shape, gain, eps)
    out: Tensor = _RMSNorm.apply(x, weight, eps, unit_offset)
    return out


def _forward_without_triton(
    x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype, in_c: bool
) -> tuple[Tensor, Tensor]:
    """Compute RMSNorm, in C if `in_c` and else in PyTorch. Return it in `dtype`, and each row's 1 / RMS."""
    if in_c:
        out, inverse_rms = x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1)
        rows, width = inverse_rms.numel(), len(gain)
        native.call("rms_norm_forward", rows, width, float(eps), x.contiguous(), gain, out, inverse_rms)
        return out, inverse_rms
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    inverse_rms = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * inverse_rms).mul_(gain).to(dtype), inverse_rms


class _RMSNorm(torch.autograd.Function):
    """The autograd node of `rms_norm`. It keeps its input, or in fp32 on a CPU its output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, unit_offset: bool) -> Tensor:
        """Return the RMSNorm of x, and save either x or the result for the backward pass."""
        dtype = x.dtype
        if not unit_offset:
            dtype = torch.promote_types(x.dtype, weight.dtype)
        ctx.unit_offset = unit_offset
        ctx.keeps_output = False
        if runs_triton(x):
            from runner_kernels.triton_ops import rms_norm as triton_op

            out, inverse_rms = triton_op.forward(x, weight, eps, unit_offset, dtype)
        else:
            gain = weight.float() + unit_offset
            in_c = native.supports(x, weight) and len(gain) == x.shape[-1]
            out, inverse_rms = _forward_without_triton(x, gain, eps, dtype, in_c)
            # The next layer keeps the output anyway, so working from it frees the input.
            ctx.keeps_output = x.is_cpu and dtype == torch.float32 and gain.abs().min() > _MIN_INVERTIBLE_GAIN
        ctx.save_for_backward(out if ctx.keeps_output else x, weight, inverse_rms)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of x, and that of the weight if it is trained."""
        kept, weight, inverse_rms = ctx.saved_tensors
        wants_weight = ctx.needs_input_grad[1]
        if runs_triton(kept):
            from runner_kernels.triton_ops import rms_norm as triton_op

            grad_x, grad_weight = triton_op.backward(grad, kept, weight, inverse_rms, ctx.unit_offset, wants_weight)
            return grad_x, grad_weight, None, None

        gain = weight.float() + ctx.unit_offset
        if native.supports(grad) and ctx.keeps_output and not wants_weight and len(gain) == grad.shape[-1]:
            grad_x = grad.new_empty(grad.shape)
            inputs = (grad.contiguous(), kept.contiguous(), gain, 1 / gain, inverse_rms.contiguous())
            native.call("rms_norm_backward", inverse_rms.numel(), len(gain), *inputs, grad_x)
            return grad_x, None, None, None

        if ctx.keeps_output:
            normalized = kept / gain
        else:
            normalized = kept * inverse_rms
        buffer = grad * normalized  # one temporary serves for each step below, and ends as x's gradient
        grad_weight = None
        if wants_weight:
            grad_weight = buffer.reshape(-1, len(gain)).sum(0)
        # Scaling a row changes nothing, so the part of the gradient that lies along the input is taken out.
        along_input = buffer.mul_(gain).mean(-1, keepdim=True)
        grad_x = torch.mul(grad, gain, out=buffer).addcmul_(normalized, along_input, value=-1).mul_(inverse_rms)
        return grad_x, grad_weight, None, None
