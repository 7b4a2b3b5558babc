"""Dequantizes one weight of an MXFP4 or FP8 checkpoint, in pieces that are written straight into the result."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from runner.models.base.pieces import Pieces

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
FP4_DTYPES = (torch.int8, torch.float4_e2m1fn_x2)  # an FP8 checkpoint may hold its experts so, two values to a byte


def dequantize_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype, device: torch.device, pieces: Pieces) -> Tensor:
    """Return a stack as [experts, inputs, outputs], from its codes of [experts, outputs, inputs / 32, 16] bytes."""
    experts, outputs, blocks, block_bytes = codes.shape
    inputs = 2 * blocks * block_bytes
    stack = torch.empty(experts, inputs, outputs, dtype=dtype, device=device)
    if stack.is_meta:
        return stack
    work_device = pieces.device or device
    for expert in range(experts):
        for rows in pieces.rows(outputs, inputs):
            piece = (codes[None, expert, rows].to(work_device), scales[None, expert, rows].to(work_device))
            stack[expert, :, rows] = convert_moe_packed_tensors(*piece, dtype=dtype)[0]
    return stack


def dequantize_fp8(
    codes: Tensor, scales: Tensor, dtype: torch.dtype, device: torch.device, pieces: Pieces, block: Sequence[int] | None
) -> Tensor:
    """Return a matrix or a stack of experts from its FP8 values and their scales.

    There is one scale for all, or one for each expert, row or block. `block` is the config's `weight_block_size`.
    """
    *experts, rows, columns = codes.shape
    if codes.dtype in FP4_DTYPES:
        columns *= 2
    weight = torch.empty(*experts, rows, columns, dtype=dtype, device=device)
    if weight.is_meta:
        return weight
    if not experts:
        _fill_from_fp8(weight, codes, scales, pieces, block)
        return weight

    if scales.numel() == 1:
        scales = scales.flatten().expand(len(codes))
    for matrix, its_codes, its_scales in zip(weight, codes, scales, strict=True):
        _fill_from_fp8(matrix, its_codes, its_scales, pieces, block)
    return weight


def _fill_from_fp8(matrix: Tensor, codes: Tensor, scales: Tensor, pieces: Pieces, block: Sequence[int] | None) -> None:
    """Write the dequantized values of one matrix into `matrix`."""
    work_device = pieces.device or matrix.device
    if scales.ndim < 2:
        scales = scales.reshape(-1, 1)
    if scales.is_floating_point():  # transformers would round the result to their dtype
        scales = scales.float()
    scales = scales.to(work_device)
    height, width = _block_shape(matrix.shape, scales.shape, block)
    count, columns = matrix.shape
    block_of_row = torch.arange(count, device=work_device) // height

    for rows in pieces.rows(count, columns):
        # transformers takes all blocks to be equally large, so it gets scales for each row, and if need be each column.
        spread = scales[block_of_row[rows]]
        if columns % width:
            spread = spread.repeat_interleave(width, 1)[:, :columns]
        piece = {"weight": codes[rows].to(work_device), "weight_scale_inv": spread}
        matrix[rows] = Fp8Dequantize(None).convert(piece)["weight"].to(matrix.dtype)


def _block_shape(matrix: Sequence[int], grid: Sequence[int], declared: Sequence[int] | None) -> list[int]:
    """Return the rows and columns that share a scale, in a matrix whose scales have the shape `grid`.

    The last of the `declared` blocks may be cut short, as in DeepSeek's `kv_a_proj_with_mqa` of 576 rows.
    """
    if declared and [-(-size // side) for size, side in zip(matrix, declared, strict=True)] == list(grid):
        return list(declared)
    if any(size % count for size, count in zip(matrix, grid, strict=True)):
        raise ValueError(f"a weight of {tuple(matrix)} has scales of {tuple(grid)}, which do not divide it into blocks")
    return [size // count for size, count in zip(matrix, grid, strict=True)]
