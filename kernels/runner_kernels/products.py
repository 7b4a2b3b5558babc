"""The matrix products of a linear layer, on oneDNN where that is switched on, and on BLAS or cuBLAS elsewhere."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runner_kernels import native, onednn

# oneDNN copies the weight into its own layout at each call, which pays only with enough rows.
MIN_ROWS = 64
# With this many rows, as in decoding, it is faster to swap the operands and have oneDNN copy the rows.
SWAPPED_ROWS = range(8, 192)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    if onednn.supports(x) and len(x) in SWAPPED_ROWS:
        product = onednn.linear(weight, x).T.contiguous()
        if bias is not None:
            product.add_(bias)
        return product
    if _suits_onednn(x):
        return onednn.linear(x, weight, bias)
    return F.linear(x, weight, bias)


def matmul(x: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Return `x @ weight`, added in place to `add_to` if that is given."""
    if _suits_onednn(x):
        product = onednn.matmul(x, weight)
        if add_to is None:
            return product
        return add_to.add_(product)
    if add_to is None:
        return x @ weight
    return add_to.addmm_(x, weight)


def add_low_rank(out: Tensor, low: Tensor, factor: Tensor) -> None:
    """Add `low @ factor.T` to `out` in place. `low` is [rows, rank] and `factor` is [width, rank]."""
    transposed = factor.T
    if out.is_cpu:  # on a GPU the copy would be one more launch, and cuBLAS reads either layout
        transposed = transposed.contiguous()
    out.addmm_(low, transposed)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """Return `grad.T @ x`."""
    if _suits_onednn(x):
        return onednn.weight_gradient(grad, x)
    return grad.T @ x


def low_rank(x: Tensor, factor: Tensor | None, low: Tensor | None) -> tuple[Any, Any]:
    """Return an adapter's two products with a wide matrix: `x @ factor` and `low.T @ x`.

    `factor` is [width, rank] and `low` is [rows, rank]. If one of them is None, so is its product.
    """
    narrow = [operand for operand in (factor, low) if operand is not None]
    rows, width = x.shape
    rank = narrow[0].shape[1]
    has_whole_vectors = width % native.LANES == 0 and rank % native.LANES == 0
    if rows >= MIN_ROWS and has_whole_vectors and native.supports(x, *narrow):
        return _low_rank_in_c(x, factor, low, rank)

    projected = gradient = None
    if factor is not None and factor.is_contiguous():
        projected = matmul(x, factor)
    elif factor is not None:  # it is the transpose of a contiguous matrix, which `linear` takes without a copy
        projected = linear(x, factor.T)
    if low is not None:
        gradient = weight_gradient(low, x)
    return projected, gradient


def _low_rank_in_c(x: Tensor, factor: Tensor | None, low: Tensor | None, rank: int) -> tuple[Any, Any]:
    """Compute `low_rank` in one pass over x. Each thread sums the gradient over its own part of the rows."""
    rows, width = x.shape
    parts = min(torch.get_num_threads(), rows // MIN_ROWS)
    projected = partial_gradients = None
    if factor is not None:
        factor = factor.contiguous()
        projected = x.new_empty(rows, rank)
    if low is not None:
        low = low.contiguous()
        partial_gradients = x.new_empty(parts, rank, width)
    native.call("low_rank", rows, width, rank, parts, x.contiguous(), factor, projected, low, partial_gradients)
    if partial_gradients is None:
        return projected, None
    return projected, partial_gradients.sum(0)


def _suits_onednn(x: Tensor) -> bool:
    """True if oneDNN can take x, and x has enough rows to pay for copying the weight."""
    return onednn.supports(x) and len(x) >= MIN_ROWS
