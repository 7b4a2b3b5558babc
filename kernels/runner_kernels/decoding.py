"""Linear layers for decoding, where a weight meets a few rows thousands of times before it changes."""

from collections.abc import Callable

import torch
from torch import Tensor

from runner_kernels import onednn, products
from runner_kernels.projection import Projection

Product = Callable[[Tensor], Tensor]

# BLAS rearranges a weight at each call, unless it is only this wide. That takes as long as multiplying these rows.
PANEL = 16
PANEL_ROWS = range(4, 33)


def copied_bytes(layer: Projection, dtype: torch.dtype, rows: int) -> int:
    """The size of the weight that `prepare` makes if it may copy."""
    if not (_is_converted(layer, dtype) or _merges(layer, dtype) or _takes_panels(layer, dtype, rows)):
        return 0
    return _shape(layer).numel() * dtype.itemsize


def prepare(layer: Projection, dtype: torch.dtype, rows: int, *, may_copy: bool) -> Product | None:
    """The layer as it is now, for inputs of up to `rows` rows. None if nothing can be done ahead."""
    if (layer.lora_a is None or _is_converted(layer, dtype)) and not (may_copy and copied_bytes(layer, dtype, rows)):
        return None
    weight, bias = layer.dense_weight(dtype), None if layer.bias is None else layer.bias.to(dtype)
    if layer.lora_a is not None and layer.lora_b is not None:
        down, up = (layer.lora_a * layer.scaling).to(dtype), layer.lora_b.to(dtype)
        if not (may_copy and _merges(layer, dtype)):
            down, up = down.T.contiguous(), up.T.contiguous()
            return _on_rows(lambda x: products.linear(x, weight, bias).addmm_(x @ down, up), dtype)
        weight = weight.addmm(up, down)
    if _takes_panels(layer, dtype, rows):
        return _by_panels(weight, bias)
    return _on_rows(lambda x: products.linear(x, weight, bias), dtype)


def _on_rows(product: Product, dtype: torch.dtype) -> Product:
    return lambda x: product(x.flatten(0, -2).to(dtype)).view(*x.shape[:-1], -1)


def _by_panels(weight: Tensor, bias: Tensor | None) -> Product:
    panels = weight.unflatten(0, (-1, PANEL)).mT.contiguous()
    count, width = panels.shape[:2]

    def product(x: Tensor) -> Tensor:
        repeated = x.contiguous().as_strided((count, x.numel() // width, width), (0, width, 1))
        out = torch.bmm(repeated, panels).transpose(0, 1).reshape(*x.shape[:-1], count * PANEL)
        return out if bias is None else out.add_(bias)

    return product


def _shape(layer: Projection) -> torch.Size:
    return layer.weight.shape if layer.quant_state is None else torch.Size(layer.quant_state.shape)


def _is_converted(layer: Projection, dtype: torch.dtype) -> bool:
    return layer.quant_state is not None or layer.weight.dtype != dtype


def _merges(layer: Projection, dtype: torch.dtype) -> bool:
    """In 16 bits, most of an adapter would be lost in rounding the sum."""
    return layer.lora_a is not None and dtype == torch.float32


def _takes_panels(layer: Projection, dtype: torch.dtype, rows: int) -> bool:
    on_blas = layer.weight.is_cpu and dtype == torch.float32 and not onednn.takes(torch.ones(1))
    return on_blas and rows in PANEL_ROWS and _shape(layer)[0] % PANEL == 0
