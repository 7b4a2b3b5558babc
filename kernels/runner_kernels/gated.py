"""activation(gate) * up, the middle of a SwiGLU or GeGLU block."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels.dispatch import runs_triton

Activation = Literal["silu", "gelu_tanh"]


def gated_reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return _activate(gate, activation) * up


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Keeps gate and up for the backward pass, and not the activation between them."""
    rows: Tensor = _Gated.apply(gate.reshape(-1, gate.shape[-1]), up.reshape(-1, up.shape[-1]), activation)
    return rows.view(gate.shape)


def gated_forward(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if runs_triton(gate):
        from runner_kernels.triton_ops import gated as triton_op

        return triton_op.forward(gate, up, activation == "gelu_tanh")
    return _activate(gate, activation).mul_(up)


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of gate and up, and the forward result again. Overwrites `grad`."""
    if runs_triton(gate):
        from runner_kernels.triton_ops import gated as triton_op

        return triton_op.backward(grad, gate, up, activation == "gelu_tanh")
    activated = _activate(gate, activation)
    grad_up = grad * activated
    if activation == "silu":
        torch.ops.aten.silu_backward.grad_input(grad.mul_(up), gate, grad_input=grad)
    else:
        torch.ops.aten.gelu_backward.grad_input(grad.mul_(up), gate, approximate="tanh", grad_input=grad)
    return grad, grad_up, activated.mul_(up)


def _activate(gate: Tensor, activation: Activation) -> Tensor:
    return F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return gated_forward(gate, up, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        own_grad = grad.clone(memory_format=torch.contiguous_format)
        return *gated_backward(own_grad, gate, up, ctx.activation)[:2], None
