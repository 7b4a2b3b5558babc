"""The rotary embedding and its transpose, for some heads of one token at a time."""

import triton
import triton.language as tl
from torch import Tensor

HEADS_PER_PROGRAM = 8


@triton.jit(do_not_specialize=["tokens"])
def rotate_kernel(
    x_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_batch_stride: int,
    x_head_stride: int,
    x_token_stride: int,
    out_batch_stride: int,
    out_head_stride: int,
    out_token_stride: int,
    table_batch_stride: int,
    tokens: int,
    heads: int,
    half: int,
    transposed: tl.constexpr,
    head_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Rotate a block of one token's heads."""
    index = tl.program_id(0).to(tl.int64)
    batch, token = index // tokens, index % tokens
    head = (tl.program_id(1) * head_block + tl.arange(0, head_block)).to(tl.int64)[:, None]
    columns = tl.arange(0, block)[None, :]
    in_table = columns < half
    inside = in_table & (head < heads)
    table = batch * table_batch_stride + token * 2 * half + columns
    cos_first = tl.load(cos_ptr + table, in_table, 0.0).to(tl.float32)
    cos_second = tl.load(cos_ptr + table + half, in_table, 0.0).to(tl.float32)
    sin_first = tl.load(sin_ptr + table, in_table, 0.0).to(tl.float32)
    sin_second = tl.load(sin_ptr + table + half, in_table, 0.0).to(tl.float32)
    if transposed:
        sin_first, sin_second = -sin_second, -sin_first
    source = x_ptr + batch * x_batch_stride + head * x_head_stride + token * x_token_stride + columns
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + half, inside, 0.0).to(tl.float32)
    target = out_ptr + batch * out_batch_stride + head * out_head_stride + token * out_token_stride + columns
    tl.store(target, first * cos_first - second * sin_first, inside)
    tl.store(target + half, second * cos_second + first * sin_second, inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, transposed: bool) -> None:
    """Apply the rotary embedding, or its transpose, to x, and write the rotated columns into `out`.

    Both tensors must have a stride of 1 in their last dimension.
    """
    batch, heads, tokens, _ = x.shape
    half = cos.shape[-1] // 2
    cos, sin = (table.expand(-1, tokens, -1).contiguous() for table in (cos, sin))
    table_batch_stride = cos.stride(0) if len(cos) > 1 else 0  # one table may serve the whole batch
    strides = (*x.stride()[:3], *out.stride()[:3], table_batch_stride)
    rotate_kernel[(batch * tokens, triton.cdiv(heads, HEADS_PER_PROGRAM))](
        *(x, cos, sin, out, *strides, tokens, heads, half),
        transposed=transposed,
        head_block=HEADS_PER_PROGRAM,
        block=triton.next_power_of_2(half),
    )
