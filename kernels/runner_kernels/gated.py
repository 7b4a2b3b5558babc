"""activation(gate) * up, the middle of a SwiGLU or GeGLU block."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels import native
from runner_kernels.dispatch import runs_triton

Activation = Literal["silu", "gelu_tanh"]


def gated_reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return _activate(gate, activation) * up


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """Keeps gate and up for the backward pass, and not the activation between them."""
    apply = _Gated.apply if torch.is_grad_enabled() else gated_forward
    rows: Tensor = apply(gate.reshape(-1, gate.shape[-1]), up.reshape(-1, up.shape[-1]), activation)
    return rows.view(gate.shape)


def gated_forward(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if runs_triton(gate):
        from runner_kernels.triton_ops import gated as triton_op

        return triton_op.forward(gate, up, activation == "gelu_tanh")
    if native.takes(gate, up) and gate.shape == up.shape:
        out = gate.new_empty(gate.shape)
        native.call("gated_forward", out.numel(), activation == "gelu_tanh", gate.contiguous(), up.contiguous(), out)
        return out
    return _activate(gate, activation).mul_(up)


def gated_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: Activation, *, overwrite_grad: bool, wants_result: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of gate and up, and if it is wanted the forward result again."""
    grad = grad.contiguous()
    grad_gate = grad if overwrite_grad else torch.empty_like(grad)
    if runs_triton(gate):
        from runner_kernels.triton_ops import gated as triton_op

        return grad_gate, *triton_op.backward(grad, gate, up, grad_gate, activation == "gelu_tanh", wants_result)
    if native.takes(grad, gate, up) and grad.shape == gate.shape == up.shape:
        outputs = grad_gate, torch.empty_like(grad), torch.empty_like(grad) if wants_result else None
        inputs = grad, gate.contiguous(), up.contiguous()
        native.call("gated_backward", grad.numel(), activation == "gelu_tanh", *inputs, *outputs)
        return outputs
    activated = _activate(gate, activation)
    result = activated * up if wants_result else None
    grad_up = activated.mul_(grad)
    torch.mul(grad, up, out=grad_gate)
    if activation == "silu":
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
    else:
        torch.ops.aten.gelu_backward.grad_input(grad_gate, gate, approximate="tanh", grad_input=grad_gate)
    return grad_gate, grad_up, result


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
        return *gated_backward(grad, gate, up, ctx.activation, overwrite_grad=False, wants_result=False)[:2], None
