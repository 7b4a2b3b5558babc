"""RMSNorm, one row at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner_kernels.triton_ops.common import row_launch_options

# A backward program sums the weight's gradient over this many rows, so that no atomics are needed.
ROWS_PER_PROGRAM = 16


@triton.jit
def forward_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    inverse_rms_ptr: tl.tensor,
    width: int,
    eps: float,
    offset: float,
    block: tl.constexpr,
) -> None:
    """Normalize one row, and store its 1 / RMS for the backward pass."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block)
    inside = columns < width
    x = tl.load(x_ptr + row * width + columns, inside, 0.0).to(tl.float32)
    gain = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32) + offset
    inverse_rms = tl.rsqrt(tl.sum(x * x) / width + eps)
    tl.store(inverse_rms_ptr + row, inverse_rms)
    tl.store(out_ptr + row * width + columns, x * inverse_rms * gain, inside)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    inverse_rms_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    rows: int,
    width: int,
    offset: float,
    wants_weight: tl.constexpr,
    rows_per_program: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Compute the input's gradient for some rows, and their share of the weight's gradient."""
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block)
    gain = tl.load(weight_ptr + columns, columns < width, 0.0).to(tl.float32) + offset
    partial_sum = tl.zeros([block], tl.float32)
    for step in range(rows_per_program):
        row = program * rows_per_program + step
        inside = (columns < width) & (row < rows)
        inverse_rms = tl.load(inverse_rms_ptr + row, row < rows, 0.0)
        normalized = tl.load(x_ptr + row * width + columns, inside, 0.0).to(tl.float32) * inverse_rms
        grad = tl.load(grad_ptr + row * width + columns, inside, 0.0).to(tl.float32)
        along_input = tl.sum(grad * gain * normalized) / width
        tl.store(grad_x_ptr + row * width + columns, (grad * gain - normalized * along_input) * inverse_rms, inside)
        if wants_weight:
            partial_sum += grad * normalized
    if wants_weight:
        tl.store(partial_sums_ptr + program * width + columns, partial_sum, columns < width)


def forward(x: Tensor, weight: Tensor, eps: float, unit_offset: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the RMSNorm of x in `dtype`, and each row's 1 / RMS."""
    x = x.contiguous()
    width = x.shape[-1]
    out = torch.empty_like(x, dtype=dtype)
    inverse_rms = x.new_empty(x.shape[:-1], dtype=torch.float32)
    forward_kernel[(inverse_rms.numel(),)](
        x, weight.contiguous(), out, inverse_rms, width, float(eps), float(unit_offset), **row_launch_options(width)
    )
    return out, inverse_rms


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, unit_offset: bool, wants_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of x, and with `wants_weight` that of the weight."""
    x = x.contiguous()
    rows, width = inverse_rms.numel(), x.shape[-1]
    if wants_weight:
        rows_per_program = ROWS_PER_PROGRAM
        partial_sums = inverse_rms.new_empty(triton.cdiv(rows, rows_per_program), width)
    else:
        rows_per_program = 1
        partial_sums = inverse_rms.new_empty(1, width)  # the kernel needs a pointer even if it stores no sums
    grad_x = torch.empty_like(x)
    tensors = (grad.contiguous(), x, weight.contiguous(), inverse_rms, grad_x, partial_sums)
    backward_kernel[(triton.cdiv(rows, rows_per_program),)](
        *tensors,
        rows,
        width,
        float(unit_offset),
        wants_weight=wants_weight,
        rows_per_program=rows_per_program,
        **row_launch_options(width),
    )
    if not wants_weight:
        return grad_x, None
    return grad_x, partial_sums.sum(0)
