"""RMSNorm as one autograd node that keeps one activation instead of two."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels import native
from runner_kernels.dispatch import is_bound_by_calls, runs_triton

# Dividing by a gain above this gives the normalized input back to within rounding.
_SMALLEST_INVERTIBLE_GAIN = 1e-12


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float, *, unit_offset: bool = False) -> Tensor:
    """Llama's form, or with `unit_offset` Gemma's, whose gain is 1 + weight and whose result has x's dtype."""
    normalized = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)
    return (normalized * (1 + weight.float())).to(x.dtype) if unit_offset else weight * normalized.to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, unit_offset: bool = False) -> Tensor:
    if is_bound_by_calls(x) and x.dtype == weight.dtype == torch.float32:
        return torch.rms_norm(x, weight.shape, weight + 1 if unit_offset else weight, eps)
    out: Tensor = _RMSNorm.apply(x, weight, eps, unit_offset)
    return out


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, unit_offset: bool) -> Tensor:
        dtype = x.dtype if unit_offset else torch.promote_types(x.dtype, weight.dtype)
        ctx.unit_offset, ctx.keeps_output = unit_offset, False
        if runs_triton(x):
            from runner_kernels.triton_ops import rms_norm as triton_op

            out, inverse_rms = triton_op.forward(x, weight, eps, unit_offset, dtype)
        else:
            gain = weight.float() + unit_offset
            if native.takes(x, weight) and len(gain) == x.shape[-1]:
                out, inverse_rms = x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1)
                sizes = inverse_rms.numel(), len(gain)
                native.call("rms_norm_forward", *sizes, float(eps), x.contiguous(), gain, out, inverse_rms)
            else:
                norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
                inverse_rms = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
                out = (x * inverse_rms).mul_(gain).to(dtype)
            # The next layer keeps the output anyway, so working from it frees the input.
            ctx.keeps_output = x.is_cpu and dtype == torch.float32 and gain.abs().min() > _SMALLEST_INVERTIBLE_GAIN
        ctx.save_for_backward(out if ctx.keeps_output else x, weight, inverse_rms)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight, inverse_rms = ctx.saved_tensors
        wants_weight = ctx.needs_input_grad[1]
        if runs_triton(kept):
            from runner_kernels.triton_ops import rms_norm as triton_op

            return *triton_op.backward(grad, kept, weight, inverse_rms, ctx.unit_offset, wants_weight), None, None
        gain = weight.float() + ctx.unit_offset
        if native.takes(grad) and ctx.keeps_output and not wants_weight and len(gain) == grad.shape[-1]:
            grad_x = grad.new_empty(grad.shape)
            inputs = grad.contiguous(), kept.contiguous(), gain, 1 / gain, inverse_rms.contiguous()
            native.call("rms_norm_backward", inverse_rms.numel(), len(gain), *inputs, grad_x)
            return grad_x, None, None, None
        normalized = kept / gain if ctx.keeps_output else kept * inverse_rms
        grad_x = grad * normalized
        grad_weight = grad_x.reshape(-1, len(gain)).sum(0) if wants_weight else None
        along_input = grad_x.mul_(gain).mean(-1, keepdim=True)
        torch.mul(grad, gain, out=grad_x).addcmul_(normalized, along_input, value=-1).mul_(inverse_rms)
        return grad_x, grad_weight, None, None
