"""Helpers that several Triton kernels share."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x). Triton's interpreter lacks libdevice's."""
    # The series covers small arguments, where 2 * sigmoid - 1 loses digits.
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))))
    return tl.where(square < 0.04, series, 2.0 * tl.sigmoid(2.0 * x) - 1.0)


def row_launch_options(width: int) -> dict[str, int]:
    """Return the launch settings for a program that holds one whole row, at 16 elements a thread."""
    block = triton.next_power_of_2(width)
    return {"block": block, "num_warps": min(max(block // 512, 1), 16)}


def with_contiguous_rows(x: Tensor) -> Tensor:
    """Return x with adjacent elements along its last dimension, copied only if need be."""
    if x.stride(-1) == 1:
        return x
    return x.contiguous()
