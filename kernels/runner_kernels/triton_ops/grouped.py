"""Matrix products of rows that are sorted by expert, each with its own expert's matrix.

`ends` [experts] says where each expert's rows end. Only the kernels read it, so the host never waits for it. The number
of rows sets the grid and is no argument, so a new number compiles nothing. One program computes each tile of a result
from start to end, so there are no atomics and every run gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

MIN_BLOCK = 16  # of each side of tl.dot
MAX_BLOCK = {2: 128, 4: 64}  # a tile's longest side, by the bytes of an element
# A step along the summed dimension is this long, and this many steps are loaded ahead. Two programs then fit in the
# shared memory of a consumer card's multiprocessor.
STEP = 32
STAGES = 4
FEW_ROWS = 32  # up to this many rows for each expert, as in decoding, tall tiles would mostly multiply padding
MAX_STRIDE = 1 << 23  # between the rows or columns of a matrix, so that offsets within a tile fit in 32 bits

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _expert_rows(ends_ptr: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return where an expert's rows start and end."""
    return tl.load(ends_ptr + expert - 1, expert > 0, 0), tl.load(ends_ptr + expert)


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """Return `total + left @ right`, in fp32."""
    if _IS_INTERPRETED:  # the interpreter cannot multiply bf16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=precision)


@triton.jit
def product_kernel(
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    row_stride: int,
    # Triton compiles in a stride of 1, and so loads 16 bytes at a time, only for an argument that is not typed `int`.
    expert_stride: tl.tensor,
    input_stride: tl.tensor,
    output_stride: tl.tensor,
    inputs: int,
    outputs: int,
    experts: tl.constexpr,
    expert_block: tl.constexpr,
    row_block: tl.constexpr,
    output_block: tl.constexpr,
    step: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """Compute one tile of `rows @ weights[expert] + bias[expert]`.

    The grid has a slot for each tile of rows. Expert e owns the slots from `start // row_block + e` on, which is enough
    for its rows wherever they start, and leaves it at most one slot without work.
    """
    output_tiles = tl.cdiv(outputs, output_block)
    slot = tl.program_id(0) // output_tiles
    candidates = tl.arange(0, expert_block)
    exists = candidates < experts
    last_slots = tl.load(ends_ptr + candidates, exists, 0) // row_block + candidates
    expert = tl.minimum(tl.sum((exists & (last_slots < slot)).to(tl.int32)), experts - 1)
    start, end = _expert_rows(ends_ptr, expert)
    first_row = start + (slot - start // row_block - expert) * row_block
    if first_row >= end:
        return

    # Only the tile's corner has a 64-bit offset. With one for each element, the registers would spill.
    first_column = tl.program_id(0) % output_tiles * output_block
    row, column, inner = tl.arange(0, row_block)[:, None], tl.arange(0, output_block)[None, :], tl.arange(0, step)
    has_row, has_column = row < end - first_row, column < outputs - first_column
    rows_ptr += first_row.to(tl.int64) * row_stride
    weights_ptr += expert.to(tl.int64) * expert_stride + first_column.to(tl.int64) * output_stride
    out_ptr += first_row.to(tl.int64) * outputs + first_column
    left_offsets = row * row_stride + inner[None, :]
    right_offsets = inner[:, None] * input_stride + column * output_stride

    total = tl.zeros((row_block, output_block), tl.float32)
    for first_input in range(0, inputs, step):
        has_input = inner < inputs - first_input
        left = tl.load(rows_ptr + left_offsets, has_row & has_input[None, :], 0.0)
        right = tl.load(weights_ptr + right_offsets, has_input[:, None] & has_column, 0.0)
        total = _add_product(total, left, right, precision)
        rows_ptr += step
        weights_ptr += step * input_stride
    if bias_ptr is not None:
        total += tl.load(bias_ptr + expert * outputs + first_column + column, has_column, 0.0).to(tl.float32)
    tl.store(out_ptr + row * outputs + column, total, has_row & has_column)


@triton.jit
def outer_product_kernel(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    left_stride: int,
    right_stride: int,
    left_width: int,
    right_width: int,
    left_block: tl.constexpr,
    right_block: tl.constexpr,
    step: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """Compute one tile of `left.T @ right` over one expert's rows. It is zero for an expert without rows."""
    expert = tl.program_id(2)
    start, end = _expert_rows(ends_ptr, expert)
    left_column = tl.program_id(1) * left_block + tl.arange(0, left_block)
    right_column = tl.program_id(0) * right_block + tl.arange(0, right_block)
    has_left, has_right = (left_column < left_width)[:, None], (right_column < right_width)[None, :]

    total = tl.zeros((left_block, right_block), tl.float32)
    for first_row in range(start, end, step):
        row = first_row + tl.arange(0, step)
        has_row = row < end
        row = row.to(tl.int64)
        left = tl.load(left_ptr + row[None, :] * left_stride + left_column[:, None], has_left & has_row[None, :], 0.0)
        right = tl.load(
            right_ptr + row[:, None] * right_stride + right_column[None, :], has_row[:, None] & has_right, 0.0
        )
        total = _add_product(total, left, right, precision)
    out_row = expert.to(tl.int64) * left_width + left_column
    tl.store(out_ptr + out_row[:, None] * right_width + right_column[None, :], total, has_left & has_right)


def product(rows: Tensor, weights: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
    """Return [rows, outputs] for `weights` [experts, inputs, outputs] of any strides, and `bias` [experts, outputs].

    `rows` and `bias` are contiguous.
    """
    experts, inputs, outputs = weights.shape
    if max(weights.stride()[1:]) > MAX_STRIDE:
        weights = weights.contiguous()
    out = rows.new_empty(len(rows), outputs)
    row_block = MAX_BLOCK[rows.itemsize]
    if len(rows) <= FEW_ROWS * experts:
        row_block = FEW_ROWS
    output_block = _block(outputs, MAX_BLOCK[rows.itemsize])
    slots = len(rows) // row_block + experts
    product_kernel[(slots * triton.cdiv(outputs, output_block),)](
        *(rows, weights, bias, out, ends),
        *(rows.stride(0), *weights.stride(), inputs, outputs),
        experts=experts,
        expert_block=triton.next_power_of_2(experts),
        row_block=row_block,
        output_block=output_block,
        step=_block(inputs, STEP),
        precision=_precision(rows.dtype),
        num_stages=STAGES,
    )
    return out


def outer_product(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each expert's `left.T @ right`, as [experts, left's width, right's width] in `dtype`.

    The elements of a row must be adjacent.
    """
    left_width, right_width = left.shape[1], right.shape[1]
    out = left.new_empty(len(ends), left_width, right_width, dtype=dtype)
    left_block, right_block = (_block(width, MAX_BLOCK[left.itemsize]) for width in (left_width, right_width))
    grid = (triton.cdiv(right_width, right_block), triton.cdiv(left_width, left_block), len(ends))
    outer_product_kernel[grid](
        *(left, right, out, ends),
        *(left.stride(0), right.stride(0), left_width, right_width),
        left_block=left_block,
        right_block=right_block,
        step=STEP,
        precision=_precision(left.dtype),
        num_stages=STAGES,
    )
    return out


def _block(size: int, limit: int) -> int:
    """Return a tile's side along a dimension of this size. It is short for a narrow one, such as an adapter's rank."""
    return min(max(triton.next_power_of_2(size), MIN_BLOCK), limit)


def _precision(dtype: torch.dtype) -> str:
    """Return how `tl.dot` treats fp32, which is as PyTorch's own products do now. Its default would be TF32."""
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "ieee"
