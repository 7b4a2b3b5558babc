"""The three products of a linear layer, on oneDNN where that is switched on and on BLAS or cuBLAS elsewhere."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_kernels import native, onednn

# oneDNN copies the weight into its own layout at each call, which only enough rows repay.
FEWEST_ROWS = 64
# With this many rows, as in decoding, it is faster to swap the operands and have it copy the rows.
SWAPPED_ROWS = range(8, 192)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    if len(x) in SWAPPED_ROWS and onednn.takes(x):
        product = onednn.linear(weight, x).T.contiguous()
        return product if bias is None else product.add_(bias)
    return onednn.linear(x, weight, bias) if _on_onednn(x) else F.linear(x, weight, bias)


def matmul(x: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
    """x @ weight, added in place to `add_to` if there is one."""
    if not _on_onednn(x):
        return x @ weight if add_to is None else add_to.addmm_(x, weight)
    product = onednn.matmul(x, weight)
    return product if add_to is None else add_to.add_(product)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """grad.T @ x"""
    return onednn.weight_gradient(grad, x) if _on_onednn(x) else grad.T @ x


def low_rank(x: Tensor, factor: Tensor | None, low: Tensor | None) -> tuple[Any, Any]:
    """x @ factor and low.T @ x, each if its narrow operand is given."""
    narrow = [operand for operand in (factor, low) if operand is not None]
    (rows, width), rank = x.shape, narrow[0].shape[1]
    if rows < FEWEST_ROWS or not native.takes(x, *narrow) or width % native.LANES or rank % native.LANES:
        image = None if factor is None else matmul(x, factor) if factor.is_contiguous() else linear(x, factor.T)
        return image, None if low is None else weight_gradient(low, x)
    parts = min(torch.get_num_threads(), rows // FEWEST_ROWS)
    image = None if factor is None else x.new_empty(rows, rank)
    gradients = None if low is None else x.new_empty(parts, rank, width)
    factor, low = (operand if operand is None else operand.contiguous() for operand in (factor, low))
    native.call("low_rank", rows, width, rank, parts, x.contiguous(), factor, image, low, gradients)
    return image, None if gradients is None else gradients.sum(0)


def _on_onednn(x: Tensor) -> bool:
    return len(x) >= FEWEST_ROWS and onednn.takes(x)
