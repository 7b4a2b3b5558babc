"""Linear layers with LoRA, over dense or 4-bit weights, as one autograd node for all layers that share an input.

The backward pass keeps the input, its rank-r projection, and the adapters' small matrices in the input's dtype. It
casts or dequantizes each base weight again, and forms the output of a gated activation again, so none of those is kept.

On a GPU, a small step takes as long as the host needs for its launches. So a matrix is scaled or transposed in the
operation that casts it.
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


@dataclass(slots=True)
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


# Autograd sees only the tensors that are passed one by one. So `_Project` takes each layer's four tensors once more,
# in the order of `_GradDtypes`' fields.
_TENSORS_PER_LAYER = 4


class _GradDtypes(NamedTuple):
    """The dtype of each gradient that a layer needs. It is None for a tensor that is missing or frozen."""

    weight: torch.dtype | None
    bias: torch.dtype | None
    lora_a: torch.dtype | None
    lora_b: torch.dtype | None


class _Adapters(NamedTuple):
    """The adapters of some layers, ready to multiply with."""

    stacked_a: Tensor | None  # every `scaling * lora_a` in one matrix, or None without adapters
    ranks: list[slice]  # each layer's rows of it
    lora_bs: list[Tensor | None]


def _apply(
    x: Tensor, up: Tensor | None, activation: Activation | None, layers: Sequence[Projection]
) -> tuple[Tensor, ...]:
    """Return the layers' outputs, through the autograd node if gradients are on."""
    dtype = matmul_dtype(x)
    x, up = x.to(dtype), cast(up, dtype)
    if not torch.is_grad_enabled():
        return _forward(x, up, activation, layers, _cast_adapters(layers, dtype))[0]
    tensors: list[Tensor | None] = []
    for layer in layers:
        tensors += (layer.weight, layer.bias, layer.lora_a, layer.lora_b)
    outputs: tuple[Tensor, ...] = _Project.apply(x, up, activation, layers, *tensors)
    return outputs


def _cast_adapters(layers: Sequence[Projection], dtype: torch.dtype) -> _Adapters:
    """Return the layers' adapters in `dtype`."""
    ranks = []
    stop = 0
    for layer in layers:
        start = stop
        if layer.lora_a is not None:
            stop += layer.lora_a.shape[0]
        ranks.append(slice(start, stop))

    stacked_a = None
    for layer, rank in zip(layers, ranks, strict=True):
        if layer.lora_a is None:
            continue
        if stacked_a is None:
            stacked_a = layer.lora_a.new_empty(stop, layer.lora_a.shape[1], dtype=dtype)
        torch.mul(layer.lora_a, layer.scaling, out=stacked_a[rank])
    return _Adapters(stacked_a, ranks, [cast(layer.lora_b, dtype) for layer in layers])


def _forward(
    x: Tensor, up: Any, activation: Activation | None, layers: Sequence[Projection], adapters: _Adapters
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """Return each layer's output, and the rank-r activations of all adapters side by side, outside autograd."""
    rows = _as_rows(x)
    if activation is not None:
        rows = gated_forward(rows, _as_rows(up), activation)
    low: Any = None
    if adapters.stacked_a is not None:
        low, _ = products.low_rank(rows, adapters.stacked_a.T, None)

    outputs = []
    for layer, rank, lora_b in zip(layers, adapters.ranks, adapters.lora_bs, strict=True):
        out = products.linear(rows, layer.dense_weight(x.dtype), cast(layer.bias, x.dtype))
        if lora_b is not None:
            products.add_low_rank(out, low[:, rank], lora_b)
        # Autograd forbids editing a view that a custom node returns, and some models edit these in place.
        outputs.append(out.view(*x.shape[:-1], out.shape[1]).detach())
    return tuple(outputs), low


def _as_rows(tensor: Tensor) -> Tensor:
    """Flatten all leading dimensions, giving [rows, width]."""
    return tensor.reshape(-1, tensor.shape[-1])


def _lora_b_backward(
    grad: Tensor, lora_b: Tensor, low: Tensor, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of a layer's rank-r activations `low`, and that of its lora_b if it has a `dtype`."""
    if dtype is None:
        return products.low_rank(grad, lora_b, None)
    grad_low, transposed = products.low_rank(grad, lora_b, low)
    return grad_low, transposed.T.to(dtype, memory_format=torch.contiguous_format, copy=True)


class _Project(torch.autograd.Function):
    """The autograd node of `project` and `gated_project`. With an activation, x is the gate."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Any, activation: Activation | None, layers: Sequence[Projection], *tensors: Any
    ) -> tuple[Tensor, ...]:
        """Return each layer's output for x, or with an activation for `activation(x) * up`."""
        adapters = _cast_adapters(layers, x.dtype)
        outputs, low = _forward(x, up, activation, layers, adapters)

        are_trained = ctx.needs_input_grad[-len(tensors) :]
        dtypes = [tensor.dtype if trained else None for tensor, trained in zip(tensors, are_trained, strict=True)]
        starts = range(0, len(tensors), _TENSORS_PER_LAYER)
        ctx.needs = [_GradDtypes(*dtypes[start : start + _TENSORS_PER_LAYER]) for start in starts]
        # Only the gradients of a weight and of a lora_a depend on the layers' input.
        ctx.reads_input = any(needs.weight or needs.lora_a for needs in ctx.needs)
        ctx.activation = activation
        ctx.settings = [(layer.quant_state, layer.scaling) for layer in layers]
        ctx.ranks = adapters.ranks
        ctx.shape = x.shape
        keeps_x = activation is not None or ctx.reads_input
        weights = [layer.weight for layer in layers]
        ctx.save_for_backward(x if keeps_x else None, up, low, adapters.stacked_a, *weights, *adapters.lora_bs)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of x and up, and of each layer's trained weight, bias and LoRA matrices."""
        x, up, low, stacked_a, *matrices = ctx.saved_tensors
        weights, lora_bs = matrices[: len(output_grads)], matrices[len(output_grads) :]
        layers = [
            Projection(weight, quant_state=quant_state, lora_b=lora_b, scaling=scaling)
            for weight, lora_b, (quant_state, scaling) in zip(weights, lora_bs, ctx.settings, strict=True)
        ]
        grads = [_as_rows(grad).contiguous() for grad in output_grads]

        # Back through the adapters' second halves.
        grad_low_parts = []
        grads_b = []
        for layer, grad, rank, needs in zip(layers, grads, ctx.ranks, ctx.needs, strict=True):
            grad_b = None
            if layer.lora_b is not None:
                grad_low_part, grad_b = _lora_b_backward(grad, layer.lora_b, low[:, rank], needs.lora_b)
                grad_low_parts.append(grad_low_part)
            grads_b.append(grad_b)
        grad_low = None
        if len(grad_low_parts) == 1:  # torch.cat would copy it
            grad_low = grad_low_parts[0]
        elif grad_low_parts:
            grad_low = torch.cat(grad_low_parts, 1)

        # Back to the layers' input, and through the activation, which also forms that input again.
        rows: Any = None
        if x is not None:
            rows = _as_rows(x)
        grad_x: Any = None
        grad_up = None
        if ctx.activation is not None or ctx.needs_input_grad[0]:
            for layer, grad in zip(layers, grads, strict=True):
                grad_x = products.matmul(grad, layer.dense_weight(grad.dtype), add_to=grad_x)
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
        for layer, grad, rank, needs, grad_b in zip(layers, grads, ctx.ranks, ctx.needs, grads_b, strict=True):
            grad_weight = grad_bias = grad_a = None
            if needs.weight:
                grad_weight = products.weight_gradient(grad, rows)
            if needs.bias:
                grad_bias = grad.sum(0)
            if needs.lora_a:
                unscaled = grad_stacked_a[rank]
                grad_a = torch.mul(unscaled, layer.scaling, out=unscaled.new_empty(unscaled.shape, dtype=needs.lora_a))
            tensor_grads += (grad_weight, grad_bias, grad_a, grad_b)
        return grad_x, grad_up, None, None, *tensor_grads
