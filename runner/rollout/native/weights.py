"""Does once for a batch what a linear layer would do at each token: cast, dequantize, and add its adapter."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from runner.models.fusion.linear import describe
from runner_kernels.decoding import Product, copied_bytes, prepare
from runner_kernels.projection import Projection


class _Prepared(nn.Module):
    prepared: Product

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(x, *args, **kwargs) if args or kwargs else self.prepared(x)


@cache
def _prepared_class(own: type) -> type:
    return type(own.__name__, (_Prepared, own), {})


def _linear_layers(module: nn.Module) -> Iterator[tuple[nn.Module, Projection]]:
    with torch.enable_grad():  # without gradients, `describe` turns down a few rows
        projection = describe(module, torch.empty(0))
    if projection is not None:
        yield module, projection
    elif not hasattr(module, "base_layer"):  # another kind of adapter may read its parts as it likes
        for child in module.children():
            yield from _linear_layers(child)


class DecodingWeights:
    """The model's own weights are never written to. Copies are made only if all of them fit in `room` bytes."""

    def __init__(self, model: nn.Module | None, dtype: torch.dtype, rows: int, room: float) -> None:
        layers = dict(_linear_layers(model)) if model is not None else {}
        may_copy = sum(copied_bytes(layer, dtype, rows) for layer in layers.values()) <= room
        self._layers: list[tuple[nn.Module, type, Product]] = [
            (module, type(module), product)
            for module, layer in layers.items()
            if (product := prepare(layer, dtype, rows, may_copy=may_copy))
        ]
        self._in_use = False

    def use(self, in_use: bool) -> None:
        if in_use == self._in_use:
            return
        self._in_use = in_use
        for module, own, prepared in self._layers:
            module.__class__ = _prepared_class(own) if in_use else own
            if in_use:
                vars(module)["prepared"] = prepared
            else:
                del module.prepared

    def __enter__(self) -> "DecodingWeights":
        return self

    def __exit__(self, *_: object) -> None:
        self.use(False)
