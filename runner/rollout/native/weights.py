"""Does once for a batch what a layer would do at each token: cast, dequantize, and add its adapter.

LoRA is merged only in fp32. The copies are made only if they fit in a third of the free memory, and never for sharded
weights or DoRA.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from runner.models.experts.stacks import quantized_stacks, stack_names
from runner.models.fusion.linear import as_projection
from runner_kernels.decoding import Product, copied_bytes, prepare
from runner_kernels.projection import Projection


class _PreparedLinear(nn.Module):
    """A mixin that makes a linear layer compute with its prepared weights."""

    prepared: Product

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Apply the prepared weights to `x`, or call the original `forward` if there are further arguments."""
        if args or kwargs:
            return super().forward(x, *args, **kwargs)
        return self.prepared(x)


@cache
def _prepared_class(original: type) -> type:
    """Return the subclass of a layer's class that uses prepared weights."""
    return type(original.__name__, (_PreparedLinear, original), {})


def _linear_layers(module: nn.Module) -> Iterator[tuple[nn.Module, Projection]]:
    """Yield each linear layer under `module` that can be prepared, with its description."""
    with torch.enable_grad():  # without gradients, `as_projection` turns down a few rows
        projection = as_projection(module, torch.empty(0))
    if projection is not None:
        yield module, projection
    elif not hasattr(module, "base_layer"):  # another kind of adapter may read its parts as it likes
        for child in module.children():
            yield from _linear_layers(child)


def _cast_stacks(model: nn.Module, dtype: torch.dtype, budget_bytes: float) -> dict[tuple[nn.Module, str], Tensor]:
    """Return copies in `dtype` of the experts' stacks that are in fp32, by module and name, if all of them fit."""
    stacks = {}
    for module in model.modules():
        for name in stack_names(module):
            stack = getattr(module, name)
            is_fp32 = stack.dtype == torch.float32 and name not in quantized_stacks(module)  # not as mere storage
            if is_fp32 and dtype != torch.float32:
                stacks[module, name] = stack
    if sum(stack.numel() * dtype.itemsize for stack in stacks.values()) > budget_bytes:
        return {}
    return {place: stack.to(dtype) for place, stack in stacks.items()}


class DecodingWeights:
    """Holds a model's linear layers and experts as prepared for decoding, and switches the model to them and back.

    The model's own weights are never written to. The linear layers are copied only if all of them fit in
    `budget_bytes`, and the experts only if they fit in what is then left.
    """

    def __init__(self, model: nn.Module | None, dtype: torch.dtype, rows: int, budget_bytes: float) -> None:
        """Prepare the layers of `model`, if one is given, for steps of up to `rows` sequences."""
        layers = {}
        if model is not None:
            layers = dict(_linear_layers(model))
        linear_bytes = sum(copied_bytes(layer, dtype, rows) for layer in layers.values())
        may_copy = linear_bytes <= budget_bytes

        self._layers: list[tuple[nn.Module, type, Product]] = []
        for module, layer in layers.items():
            product = prepare(layer, dtype, rows, may_copy=may_copy)
            if product:
                self._layers.append((module, type(module), product))
        self._stacks = {}
        if model is not None:
            self._stacks = _cast_stacks(model, dtype, budget_bytes - linear_bytes)
        self._in_use = False

    def set_enabled(self, in_use: bool) -> None:
        """Switch the layers to their prepared weights if `in_use`, and otherwise back to their original ones."""
        if in_use == self._in_use:
            return
        self._in_use = in_use
        for module, original, prepared in self._layers:
            if in_use:
                module.__class__ = _prepared_class(original)
                vars(module)["prepared"] = prepared
            else:
                module.__class__ = original
                del module.prepared
        for (module, name), stack in self._stacks.items():
            if in_use:
                vars(module)[name] = stack  # a plain attribute is found before the parameter of that name
            else:
                del vars(module)[name]

    def __enter__(self) -> "DecodingWeights":
        """Return this object. The layers are not switched yet."""
        return self

    def __exit__(self, *_: object) -> None:
        """Switch the layers back to their original weights."""
        self.set_enabled(False)
