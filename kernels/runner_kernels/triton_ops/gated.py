"""`activation(gate) * up` on matrices, whose rows may be strided as in the halves of a joint projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner_kernels.triton_ops.common import with_contiguous_rows

BLOCK = 1024


@triton.jit
def _activation(x: tl.tensor, gelu: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the activation and its derivative. Both SiLU and the tanh form of GELU are x * sigmoid(inner(x))."""
    if gelu:
        inner = 1.5957691216057308 * x * (1.0 + 0.044715 * x * x)
        inner_slope = 1.5957691216057308 * (1.0 + 0.134145 * x * x)
    else:
        inner = x
        inner_slope = 1.0
    sigmoid = tl.sigmoid(inner)
    return x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid) * inner_slope)


@triton.jit
def forward_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: int,
    gelu: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Compute `activation(gate) * up` for one block of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    gate = tl.load(gate_ptr + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + columns, inside, 0.0).to(tl.float32)
    activated, _ = _activation(gate, gelu)
    tl.store(out_ptr + row * width + columns, activated * up, inside)


@triton.jit
def backward_kernel(
    grad_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    grad_gate_ptr: tl.tensor,
    grad_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_stride: int,
    up_stride: int,
    width: int,
    wants_result: tl.constexpr,
    gelu: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Compute the gradients of gate and up for one block of one row, and with `wants_result` the output too."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    offsets = row * width + columns
    grad = tl.load(grad_ptr + offsets, inside, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + columns, inside, 0.0).to(tl.float32)
    activated, slope = _activation(gate, gelu)
    tl.store(grad_gate_ptr + offsets, grad * up * slope, inside)
    tl.store(grad_up_ptr + offsets, grad * activated, inside)
    if wants_result:
        tl.store(out_ptr + offsets, activated * up, inside)


def forward(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    """Return `activation(gate) * up`."""
    gate, up = with_contiguous_rows(gate), with_contiguous_rows(up)
    rows, width = gate.shape
    out = gate.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, BLOCK))
    forward_kernel[grid](gate, up, out, gate.stride(0), up.stride(0), width, gelu=gelu, block=BLOCK)
    return out


def backward(
    grad: Tensor, gate: Tensor, up: Tensor, grad_gate: Tensor, gelu: bool, wants_result: bool
) -> tuple[Tensor, Tensor | None]:
    """Fill `grad_gate`, and return up's gradient and, with `wants_result`, the forward result.

    `grad` and `grad_gate` are contiguous, and may be the same tensor.
    """
    gate, up = with_contiguous_rows(gate), with_contiguous_rows(up)
    rows, width = gate.shape
    grad_up = torch.empty_like(grad)
    result = None
    out = grad_up  # the kernel needs a pointer even if it stores no result
    if wants_result:
        result = out = torch.empty_like(grad)
    tensors = (grad, gate, up, grad_gate, grad_up, out)
    backward_kernel[(rows, triton.cdiv(width, BLOCK))](
        *tensors, gate.stride(0), up.stride(0), width, wants_result=wants_result, gelu=gelu, block=BLOCK
    )
    return grad_up, result
