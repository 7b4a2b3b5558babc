"""Linear layers for decoding, where a weight meets a few rows thousands of times before it changes.

So it pays to do once what training does at every call: dequantize, merge the adapter, and lay the weight out for BLAS.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from runner_kernels import onednn, products
from runner_kernels.dispatch import cast
from runner_kernels.projection import Projection

Product = Callable[[Tensor], Tensor]  # a prepared layer, from its input to its output

# BLAS rearranges a weight at each call, unless it is a panel of only this many outputs.
PANEL_WIDTH = 16
# With this many rows, that rearranging takes as long as the product.
PANEL_ROWS = range(4, 33)


def copied_bytes(layer: Projection, dtype: torch.dtype, rows: int) -> int:
    """Return the bytes of the weight copy that `prepare` makes with `may_copy`, or 0 if it needs no copy."""
    if _needs_conversion(layer, dtype) or _can_merge(layer, dtype) or _suits_panels(layer, dtype, rows):
        return _weight_shape(layer).numel() * dtype.itemsize
    return 0


def prepare(layer: Projection, dtype: torch.dtype, rows: int, *, may_copy: bool) -> Product | None:
    """Return a function that computes the layer with its present weights, for inputs of up to `rows` rows.

    Return None if nothing can be done ahead. `may_copy` says whether there is memory for a copy of the weight.
    """
    makes_copy = may_copy and copied_bytes(layer, dtype, rows) > 0
    # Without a copy, all that can be prepared is the adapter of a weight that is usable as it is.
    if not makes_copy and (layer.lora_a is None or _needs_conversion(layer, dtype)):
        return None
    weight, bias = layer.dense_weight(dtype), cast(layer.bias, dtype)
    if layer.lora_a is not None and layer.lora_b is not None:
        down, up = (layer.lora_a * layer.scaling).to(dtype), layer.lora_b.to(dtype)
        if not (may_copy and _can_merge(layer, dtype)):
            down, up = down.T.contiguous(), up.T.contiguous()
            return _accept_leading_dims(lambda x: products.linear(x, weight, bias).addmm_(x @ down, up), dtype)
        weight = weight.addmm(up, down)
    if _suits_panels(layer, dtype, rows):
        return _make_panel_product(weight, bias)
    return _accept_leading_dims(lambda x: products.linear(x, weight, bias), dtype)


def _accept_leading_dims(product: Product, dtype: torch.dtype) -> Product:
    """Wrap a function of matrices so that it takes any leading dimensions, and casts its input to `dtype`."""
    return lambda x: product(x.flatten(0, -2).to(dtype)).view(*x.shape[:-1], -1)


def _make_panel_product(weight: Tensor, bias: Tensor | None) -> Product:
    """Return a function that computes the layer as one batched matmul over slices of `PANEL_WIDTH` outputs."""
    panels = weight.unflatten(0, (-1, PANEL_WIDTH)).mT.contiguous()
    count, inputs = panels.shape[:2]

    def product(x: Tensor) -> Tensor:
        """Return `x @ weight.T + bias`, by multiplying x with every panel."""
        repeated = x.contiguous().as_strided((count, x.numel() // inputs, inputs), (0, inputs, 1))
        out = torch.bmm(repeated, panels).transpose(0, 1).reshape(*x.shape[:-1], count * PANEL_WIDTH)
        if bias is not None:
            out.add_(bias)
        return out

    return product


def _weight_shape(layer: Projection) -> torch.Size:
    """Return [outputs, inputs], also for a weight that is stored in 4 bits."""
    if layer.quant_state is None:
        return layer.weight.shape
    return torch.Size(layer.quant_state.shape)


def _needs_conversion(layer: Projection, dtype: torch.dtype) -> bool:
    """True if the weight has to be dequantized or cast before a product."""
    return layer.quant_state is not None or layer.weight.dtype != dtype


def _can_merge(layer: Projection, dtype: torch.dtype) -> bool:
    """True if the layer has an adapter that can be added to its weight. In 16 bits, rounding would lose most of it."""
    return layer.lora_a is not None and dtype == torch.float32


def _suits_panels(layer: Projection, dtype: torch.dtype, rows: int) -> bool:
    """True if `_make_panel_product` is faster than a plain product."""
    is_on_blas = layer.weight.is_cpu and dtype == torch.float32 and not onednn.is_enabled()
    return is_on_blas and rows in PANEL_ROWS and _weight_shape(layer)[0] % PANEL_WIDTH == 0
