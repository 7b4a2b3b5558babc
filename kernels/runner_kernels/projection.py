"""Linear layers with LoRA, over dense or 4-bit weights, as one autograd node for all layers that share an input.

The backward pass keeps the input and its rank-r projection. It casts or dequantizes each weight again, and forms the
output of a gated activation again, so none of those is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels import products
from runner_kernels.dispatch import cast, matmul_dtype
from runner_kernels.gated import Activation, gated_backward, gated_forward


@dataclass(frozen=True)
class Projection:
    """The tensors of a layer that computes `x @ weight.T + bias + scaling * x @ lora_a.T @ lora_b.T`."""

    weight: Tensor
    bias: Tensor | None = None
    quant_state: Any = None  # bitsandbytes' description of `weight`, if that is stored in 4 bits
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scaling: float = 1.0

    def dense_weight(self, dtype: torch.dtype) -> Tensor:
        """Return the base weight in `dtype`, dequantized if need be."""
        if self.quant_state is None:
            return self.weight.to(dtype)
        from bitsandbytes.functional import dequantize_4bit

        dense: Tensor = dequantize_4bit(self.weight.data.view(-1, 1), self.quant_state)
        return dense.to(dtype)


def project_reference(x: Tensor, layer: Projection) -> Tensor:
    """Apply the layer to x in plain PyTorch, as peft does."""
    out = F.linear(x, layer.dense_weight(x.dtype), layer.bias)
    if layer.lora_a is None or layer.lora_b is None:
        return out
    low = F.linear(x.to(layer.lora_a.dtype), layer.lora_a)
    return (out + F.linear(low, layer.lora_b) * layer.scaling).to(out.dtype)


def project(x: Tensor, layers: Sequence[Projection]) -> tuple[Tensor, ...]:
    """Return each layer's output for x. All `lora_a` matrices run as one product, and x gets one gradient."""
    return _apply(x, None, None, layers)


def gated_project(gate: Tensor, up: Tensor, activation: Activation, layer: Projection) -> Tensor:
    """Apply the layer to `activation(gate) * up`."""
    return _apply(gate, up, activation, [layer])[0]


# Autograd sees only the tensors that are passed one by one. So `_Project` takes each layer as its settings and four
# tensors, which are in the order of `_NeedsGrad`'s fields.
_Settings = tuple[Any, float]  # a layer's quant_state and scaling
_TENSORS_PER_LAYER = 4
_FIRST_LAYER_ARGUMENT = 4


class _NeedsGrad(NamedTuple):
    """Which of a layer's tensors need a gradient."""

    weight: bool
    bias: bool
    lora_a: bool
    lora_b: bool


def _apply(
    x: Tensor, up: Tensor | None, activation: Activation | None, layers: Sequence[Projection]
) -> tuple[Tensor, ...]:
    """Flatten the layers into settings and tensors, and return the outputs of `_Project` on them."""
    dtype = matmul_dtype(x)
    settings = [(layer.quant_state, layer.scaling) for layer in layers]
    tensors: list[Tensor | None] = []
    for layer in layers:
        tensors += (layer.weight, layer.bias, layer.lora_a, layer.lora_b)
    outputs: tuple[Tensor, ...] = _Project.apply(activation, settings, x.to(dtype), cast(up, dtype), *tensors)
    return outputs


def _group_by_layer(values: Sequence[Any]) -> list[Sequence[Any]]:
    """Split a flat sequence into one group of `_TENSORS_PER_LAYER` values for each layer."""
    return [values[start : start + _TENSORS_PER_LAYER] for start in range(0, len(values), _TENSORS_PER_LAYER)]


def _rebuild_layers(settings: Sequence[_Settings], tensors: Sequence[Tensor | None]) -> list[Projection]:
    """Return the `Projection`s that `_apply` flattened into these settings and tensors."""
    return [
        Projection(weight, bias, quant_state, lora_a, lora_b, scaling)
        for (quant_state, scaling), (weight, bias, lora_a, lora_b) in zip(
            settings, _group_by_layer(tensors), strict=True
        )
    ]


def _stack_lora_a(layers: Sequence[Projection], dtype: torch.dtype) -> tuple[Tensor | None, list[slice]]:
    """Return every `scaling * lora_a` in one matrix, or None without adapters, and each layer's rows of it."""
    matrices, ranks = [], []
    stop = 0
    for layer in layers:
        start = stop
        if layer.lora_a is not None:
            matrices.append(layer.lora_a * layer.scaling)
            stop += len(layer.lora_a)
        ranks.append(slice(start, stop))
    if not matrices:
        return None, ranks
    return torch.cat(matrices).to(dtype), ranks


def _as_rows(tensor: Tensor) -> Tensor:
    """Flatten all leading dimensions, giving [rows, width]."""
    return tensor.reshape(-1, tensor.shape[-1])


def _lora_b_backward(layer: Projection, grad: Tensor, low: Tensor, needs: _NeedsGrad) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of a layer's rank-r activations `low`, and of its lora_b if that is trained."""
    lora_b = cast(layer.lora_b, grad.dtype)
    if not needs.lora_b:
        return products.low_rank(grad, lora_b, None)
    grad_low, grad_b_transposed = products.low_rank(grad, lora_b, low)
    return grad_low, grad_b_transposed.T.contiguous()


class _Project(torch.autograd.Function):
    """The autograd node of `project` and `gated_project`. With an activation, x is the gate."""

    @staticmethod
    def forward(
        ctx: Any,
        activation: Activation | None,
        settings: Sequence[_Settings],
        x: Tensor,
        up: Any,
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """Return each layer's output for x, or with an activation for `activation(x) * up`."""
        layers = _rebuild_layers(settings, tensors)
        rows = _as_rows(x)
        if activation is not None:
            rows = gated_forward(rows, _as_rows(up), activation)
        stacked_a, ranks = _stack_lora_a(layers, x.dtype)
        low = None  # the rank-r activations of all adapters, side by side
        if stacked_a is not None:
            low, _ = products.low_rank(rows, stacked_a.T, None)

        outputs = []
        for layer, rank in zip(layers, ranks, strict=True):
            out = products.linear(rows, layer.dense_weight(x.dtype), cast(layer.bias, x.dtype))
            if low is not None and layer.lora_b is not None:
                out.addmm_(low[:, rank], layer.lora_b.to(x.dtype).T.contiguous())
            # Autograd forbids editing a view that a custom node returns, and some models edit these in place.
            outputs.append(out.view(*x.shape[:-1], out.shape[1]).detach())

        ctx.needs = [_NeedsGrad(*flags) for flags in _group_by_layer(ctx.needs_input_grad[_FIRST_LAYER_ARGUMENT:])]
        # Only the gradients of a weight and of a lora_a depend on the layers' input.
        ctx.reads_input = any(needs.weight or needs.lora_a for needs in ctx.needs)
        ctx.activation = activation
        ctx.settings = settings
        ctx.shape = x.shape
        keeps_x = activation is not None or ctx.reads_input
        ctx.save_for_backward(x if keeps_x else None, up, low, *tensors)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of x and up, and of each layer's trained weight, bias and LoRA matrices."""
        x, up, low, *tensors = ctx.saved_tensors
        layers = _rebuild_layers(ctx.settings, tensors)
        grads = [_as_rows(grad).contiguous() for grad in output_grads]
        dtype = grads[0].dtype
        stacked_a, ranks = _stack_lora_a(layers, dtype)

        # Back through the adapters' second halves.
        grad_low_parts = []
        grads_b = []
        for layer, grad, rank, needs in zip(layers, grads, ranks, ctx.needs, strict=True):
            grad_b = None
            if layer.lora_b is not None:
                grad_low_part, grad_b = _lora_b_backward(layer, grad, low[:, rank], needs)
                grad_low_parts.append(grad_low_part)
            grads_b.append(grad_b)
        grad_low = None
        if grad_low_parts:
            grad_low = torch.cat(grad_low_parts, 1)

        # Back to the layers' input, and through the activation, which also forms that input again.
        rows: Any = None
        if x is not None:
            rows = _as_rows(x)
        grad_x: Any = None
        grad_up = None
        if ctx.activation is not None or ctx.needs_input_grad[2]:
            for layer, grad in zip(layers, grads, strict=True):
                grad_x = products.matmul(grad, layer.dense_weight(dtype), add_to=grad_x)
            if grad_low is not None:
                grad_x.addmm_(grad_low, stacked_a)
            if ctx.activation is not None:
                grad_x, grad_up, rows = gated_backward(
                    grad_x, rows, _as_rows(up), ctx.activation, overwrite_grad=True, wants_result=ctx.reads_input
                )
                grad_up = grad_up.view(ctx.shape)
            grad_x = grad_x.view(ctx.shape)

        # The remaining gradients of each layer's own tensors.
        grad_stacked_a: Any = None
        if any(needs.lora_a for needs in ctx.needs):
            _, grad_stacked_a = products.low_rank(rows, None, grad_low)
        tensor_grads: list[Tensor | None] = []
        for layer, grad, rank, needs, grad_b in zip(layers, grads, ranks, ctx.needs, grads_b, strict=True):
            grad_weight = grad_bias = grad_a = None
            if needs.weight:
                grad_weight = products.weight_gradient(grad, rows)
            if needs.bias:
                grad_bias = grad.sum(0)
            if needs.lora_a:
                grad_a = grad_stacked_a[rank] * layer.scaling
            tensor_grads += (grad_weight, grad_bias, grad_a, grad_b)
        return None, None, grad_x, grad_up, *tensor_grads
