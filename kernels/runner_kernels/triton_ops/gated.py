"""activation(gate) * up on matrices, whose rows may be strided as in the halves of a joint projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner_kernels.triton_ops.common import dense_rows

BLOCK = 1024


@triton.jit
def _activation(x: tl.tensor, gelu: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Value and derivative. Both activations are x * sigmoid(inner(x))."""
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
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    here = row * width + columns
    grad = tl.load(grad_ptr + here, inside, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + row * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + columns, inside, 0.0).to(tl.float32)
    activated, slope = _activation(gate, gelu)
    tl.store(grad_gate_ptr + here, grad * up * slope, inside)
    tl.store(grad_up_ptr + here, grad * activated, inside)
    if wants_result:
        tl.store(out_ptr + here, activated * up, inside)


def forward(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    gate, up, (rows, width) = dense_rows(gate), dense_rows(up), gate.shape
    out = gate.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, BLOCK))
    forward_kernel[grid](gate, up, out, gate.stride(0), up.stride(0), width, gelu=gelu, block=BLOCK)
    return out


def backward(
    grad: Tensor, gate: Tensor, up: Tensor, grad_gate: Tensor, gelu: bool, wants_result: bool
) -> tuple[Tensor, Tensor | None]:
    """Fills `grad_gate`, which may be `grad` itself. Both are contiguous."""
    gate, up, (rows, width) = dense_rows(gate), dense_rows(up), gate.shape
    grad_up = torch.empty_like(grad)
    result = torch.empty_like(grad) if wants_result else None
    tensors = (grad, gate, up, grad_gate, grad_up, grad_up if result is None else result)
    backward_kernel[(rows, triton.cdiv(width, BLOCK))](
        *tensors, gate.stride(0), up.stride(0), width, wants_result=wants_result, gelu=gelu, block=BLOCK
    )
    return grad_up, result
