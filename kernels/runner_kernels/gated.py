"""`activation(gate) * up`, the middle of a SwiGLU or GeGLU block.

The backward pass keeps `gate` and `up`, and computes their product again.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels import native
from runner_kernels.dispatch import runs_triton

Activation = Literal["silu", "gelu_tanh"]


def gated_reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Return `activation(gate) * up` in plain PyTorch."""
    return _activate(gate, activation) * up


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Return `activation(gate) * up`. The backward pass keeps gate and up, but not the activation."""
    gate_rows, up_rows = gate.reshape(-1, gate.shape[-1]), up.reshape(-1, up.shape[-1])
    if not torch.is_grad_enabled():
        return gated_forward(gate_rows, up_rows, activation).view(gate.shape)
    rows: Tensor = _Gated.apply(gate_rows, up_rows, activation)
    return rows.view(gate.shape)


def gated_forward(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Return `activation(gate) * up` for two matrices, outside autograd."""
    is_gelu = activation == "gelu_tanh"
    if runs_triton(gate):
        from runner_kernels.triton_ops import gated as triton_op

        return triton_op.forward(gate, up, is_gelu)
    if native.supports(gate, up) and gate.shape == up.shape:
        out = gate.new_empty(gate.shape)
        native.call("gated_forward", out.numel(), is_gelu, gate.contiguous(), up.contiguous(), out)
        return out
    return _activate(gate, activation).mul_(up)


def gated_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: Activation, *, overwrite_grad: bool, wants_result: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of gate and up, and with `wants_result` the forward result again.

    With `overwrite_grad`, gate's gradient takes the memory of `grad`.
    """
    is_gelu = activation == "gelu_tanh"
    grad = grad.contiguous()
    grad_gate = grad if overwrite_grad else torch.empty_like(grad)
    result = None
    if runs_triton(gate):
        from runner_kernels.triton_ops import gated as triton_op

        grad_up, result = triton_op.backward(grad, gate, up, grad_gate, is_gelu, wants_result)
    elif native.supports(grad, gate, up) and grad.shape == gate.shape == up.shape:
        grad_up = torch.empty_like(grad)
        if wants_result:
            result = torch.empty_like(grad)
        inputs = (grad, gate.contiguous(), up.contiguous())
        native.call("gated_backward", grad.numel(), is_gelu, *inputs, grad_gate, grad_up, result)
    else:
        activated = _activate(gate, activation)
        if wants_result:
            result = activated * up
        grad_up = activated.mul_(grad)
        torch.mul(grad, up, out=grad_gate)
        if is_gelu:
            torch.ops.aten.gelu_backward.grad_input(grad_gate, gate, approximate="tanh", grad_input=grad_gate)
        else:
            torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
    return grad_gate, grad_up, result


def _activate(gate: Tensor, activation: Activation) -> Tensor:
    """Return SiLU, or GELU in its tanh approximation, of `gate`."""
    if activation == "silu":
        return F.silu(gate)
    return F.gelu(gate, approximate="tanh")


class _Gated(torch.autograd.Function):
    """The autograd node of `gated`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """Return `activation(gate) * up`, and save gate and up for the backward pass."""
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return gated_forward(gate, up, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of gate and up, recomputing the activation."""
        gate, up = ctx.saved_tensors
        grad_gate, grad_up, _ = gated_backward(grad, gate, up, ctx.activation, overwrite_grad=False, wants_result=False)
        return grad_gate, grad_up, None
