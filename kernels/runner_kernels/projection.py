"""Linear layers with LoRA, over dense or 4-bit weights, as one autograd node per shared input.

The backward pass keeps the input and its rank-r image. It casts or dequantizes each weight again, and forms
the output of a gated activation again, so none of those is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels import products
from runner_kernels.dispatch import matmul_dtype
from runner_kernels.gated import Activation, gated_backward, gated_forward


@dataclass(frozen=True)
class Projection:
    """x @ weight.T + bias + scaling * x @ lora_a.T @ lora_b.T"""

    weight: Tensor
    bias: Tensor | None = None
    quant_state: Any = None  # bitsandbytes' description of `weight`, if that is packed in 4 bits
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scaling: float = 1.0

    def dense_weight(self, dtype: torch.dtype) -> Tensor:
        if self.quant_state is None:
            return self.weight.to(dtype)
        from bitsandbytes.functional import dequantize_4bit

        dense: Tensor = dequantize_4bit(self.weight.data.view(-1, 1), self.quant_state)
        return dense.to(dtype)


def project_reference(x: Tensor, layer: Projection) -> Tensor:
    out = F.linear(x, layer.dense_weight(x.dtype), layer.bias)
    if layer.lora_a is None or layer.lora_b is None:
        return out
    low = F.linear(x.to(layer.lora_a.dtype), layer.lora_a)
    return (out + F.linear(low, layer.lora_b) * layer.scaling).to(out.dtype)


def project(x: Tensor, layers: Sequence[Projection]) -> tuple[Tensor, ...]:
    """Each layer applied to x. Their adapters' first halves run as one product, and x gets one gradient."""
    return _apply(x, None, None, layers)


def gated_project(gate: Tensor, up: Tensor, activation: Activation, layer: Projection) -> Tensor:
    """The layer applied to activation(gate) * up."""
    return _apply(gate, up, activation, [layer])[0]


def _apply(
    x: Tensor, up: Tensor | None, activation: Activation | None, layers: Sequence[Projection]
) -> tuple[Tensor, ...]:
    dtype = matmul_dtype(x)
    tensors = [tensor for layer in layers for tensor in (layer.weight, layer.bias, layer.lora_a, layer.lora_b)]
    settings = [(layer.quant_state, layer.scaling) for layer in layers]
    up = None if up is None else up.to(dtype)
    outputs: tuple[Tensor, ...] = _Project.apply(activation, settings, x.to(dtype), up, *tensors)
    return outputs


def _layers(settings: Sequence[tuple[Any, float]], tensors: Sequence[Any]) -> list[Projection]:
    fours = (tensors[start : start + 4] for start in range(0, len(tensors), 4))
    return [
        Projection(weight, bias, quant_state, lora_a, lora_b, scaling)
        for (quant_state, scaling), (weight, bias, lora_a, lora_b) in zip(settings, fours, strict=True)
    ]


def _stacked_a(layers: Sequence[Projection], dtype: torch.dtype) -> tuple[Tensor | None, list[slice]]:
    """Every scaling * lora_a in one matrix, and each layer's rows of it."""
    parts, ranks, start = [], [], 0
    for layer in layers:
        if layer.lora_a is not None:
            parts.append(layer.lora_a * layer.scaling)
        ranks.append(slice(start, start := sum(map(len, parts))))
    return (torch.cat(parts).to(dtype) if parts else None), ranks


def _reads_input(trains: Sequence[bool]) -> bool:
    """Only the gradients of a weight and of a lora_a depend on the layers' input."""
    return any(trains[0::4]) or any(trains[2::4])


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        activation: Activation | None,
        settings: Sequence[tuple[Any, float]],
        x: Tensor,
        up: Any,
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        layers = _layers(settings, tensors)
        rows = _rows(x) if activation is None else gated_forward(_rows(x), _rows(up), activation)
        stacked_a, ranks = _stacked_a(layers, x.dtype)
        low = None if stacked_a is None else products.low_rank(rows, stacked_a.T, None)[0]
        outputs = []
        for layer, rank in zip(layers, ranks, strict=True):
            bias = None if layer.bias is None else layer.bias.to(x.dtype)
            out = products.linear(rows, layer.dense_weight(x.dtype), bias)
            if low is not None and layer.lora_b is not None:
                out.addmm_(low[:, rank], layer.lora_b.to(x.dtype).T.contiguous())
            # Autograd forbids editing a view that a custom node returns, and some models edit these in place.
            outputs.append(out.view(*x.shape[:-1], out.shape[1]).detach())
        trains = ctx.needs_input_grad[4:]
        keeps_input = activation is not None or _reads_input(trains)
        ctx.activation, ctx.settings, ctx.shape = activation, settings, x.shape
        ctx.save_for_backward(x if keeps_input else None, up, low, *tensors)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        x, up, low, *tensors = ctx.saved_tensors
        layers, trains = _layers(ctx.settings, tensors), ctx.needs_input_grad[4:]
        grads = [_rows(grad).contiguous() for grad in output_grads]
        dtype = grads[0].dtype
        stacked_a, ranks = _stacked_a(layers, dtype)
        pairs = list(zip(layers, grads, strict=True))
        lows, grads_b = [], {}
        for index, ((layer, grad), rank) in enumerate(zip(pairs, ranks, strict=True)):
            if layer.lora_b is not None:
                own = low[:, rank] if trains[4 * index + 3] else None
                image, grads_b[index] = products.low_rank(grad, layer.lora_b.to(dtype), own)
                lows.append(image)
        grad_low = torch.cat(lows, 1) if lows else None

        grad_x = grad_up = None
        rows: Any = None if x is None else _rows(x)
        if ctx.activation is not None or ctx.needs_input_grad[2]:
            grad_rows: Any = None
            for layer, grad in pairs:
                grad_rows = products.matmul(grad, layer.dense_weight(dtype), add_to=grad_rows)
            if grad_low is not None:
                grad_rows.addmm_(grad_low, stacked_a)
            if ctx.activation is not None:
                grad_rows, grad_up, rows = gated_backward(
                    grad_rows, rows, _rows(up), ctx.activation, overwrite_grad=True, wants_result=_reads_input(trains)
                )
                grad_up = grad_up.view(ctx.shape)
            grad_x = grad_rows.view(ctx.shape)

        grad_a: Any = products.low_rank(rows, None, grad_low)[1] if lows and any(trains[2::4]) else None
        of_tensors: list[Tensor | None] = []
        for index, ((layer, grad), rank) in enumerate(zip(pairs, ranks, strict=True)):
            wants_weight, wants_bias, wants_a, wants_b = trains[4 * index : 4 * index + 4]
            of_tensors += [
                products.weight_gradient(grad, rows) if wants_weight else None,
                grad.sum(0) if wants_bias else None,
                grad_a[rank] * layer.scaling if wants_a else None,
                grads_b[index].T.contiguous() if wants_b else None,
            ]
        return None, None, grad_x, grad_up, *of_tensors
