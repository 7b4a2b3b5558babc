"""Unpacks a stack of experts from bitsandbytes' 4-bit codes, in one launch and without copying the codes."""

import triton
import triton.language as tl
from torch import Tensor

BLOCKS_PER_PROGRAM = 64


@triton.jit
def dequantize_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    codes_stride: int,
    scales_stride: int,
    blocks: int,
    block_size: tl.constexpr,
    blocks_per_program: tl.constexpr,
) -> None:
    """Unpack some blocks of one expert, unless it has no rows. A byte holds two codes, the first in its upper half."""
    expert = tl.program_id(1).to(tl.int64)
    if tl.load(ends_ptr + expert - 1, expert > 0, 0) == tl.load(ends_ptr + expert):
        return
    block = tl.program_id(0).to(tl.int64) * blocks_per_program + tl.arange(0, blocks_per_program)[:, None]
    exists = block < blocks
    byte = block * (block_size // 2) + tl.arange(0, block_size // 2)[None, :]
    pairs = tl.load(codes_ptr + expert * codes_stride + byte, exists, 0).to(tl.int32)
    scales = tl.load(scales_ptr + expert * scales_stride + block, exists, 0.0).to(tl.float32)
    first = (tl.load(values_ptr + (pairs >> 4)) * scales).to(out_ptr.dtype.element_ty)
    second = (tl.load(values_ptr + (pairs & 15)) * scales).to(out_ptr.dtype.element_ty)
    offsets = (expert * blocks + block) * block_size + tl.arange(0, block_size)[None, :]
    tl.store(out_ptr + offsets, tl.interleave(first, second), exists)


def dequantize(codes: Tensor, scales: Tensor, values: Tensor, ends: Tensor, out: Tensor) -> None:
    """Fill the contiguous stack `out` with the weights of the experts that have rows, and leave the others unwritten.

    `codes` is [experts, bytes] and `scales` [experts, blocks]. `values` [16] is what each code stands for.
    """
    experts, blocks = scales.shape
    dequantize_kernel[(triton.cdiv(blocks, BLOCKS_PER_PROGRAM), experts)](
        *(codes, scales, values, out, ends),
        *(codes.stride(0), scales.stride(0), blocks),
        block_size=2 * codes.shape[1] // blocks,
        blocks_per_program=BLOCKS_PER_PROGRAM,
    )
