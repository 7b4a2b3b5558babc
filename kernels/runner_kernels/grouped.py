"""A stack of experts' linear layers with LoRA, over dense or 4-bit weights, on rows that are sorted by expert.

The backward pass keeps the rows and their rank-r projection. It dequantizes the stack again, and `W + BA` is never
formed.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

BLOCK = 64  # weights that share a scale, as in bitsandbytes' linear layers
ALIGNMENT = 8  # grouped_mm needs rows that are multiples of 16 bytes
MAX_WEIGHTS_PER_CALL = 1 << 28  # bitsandbytes counts them in 32 bits


@dataclass(frozen=True)
class StackQuantization:
    """How a stack of experts is stored in 4 bits.

    It is one tensor, so that it shards as any weight does. Each row holds an expert: its codes, and then its scales.
    """

    shape: tuple[int, ...]  # of the dense stack
    dtype: torch.dtype  # of the dense stack
    kind: str  # nf4 or fp4
    scales: torch.dtype = torch.float32

    @staticmethod
    def fits(weights_per_expert: int) -> bool:
        """True if an expert with this many weights can be stored in 4 bits, which needs an even number of blocks."""
        return weights_per_expert % (2 * BLOCK) == 0

    @property
    def _weights_per_expert(self) -> int:
        """The number of elements in one expert's matrix."""
        return self.shape[1] * self.shape[2]

    @property
    def _experts_per_call(self) -> int:
        """How many experts one bitsandbytes call can quantize or dequantize, which is at least one."""
        return max(MAX_WEIGHTS_PER_CALL // self._weights_per_expert, 1)

    def quantize(self, stack: Tensor, storage: torch.dtype) -> Tensor:
        """Quantize a dense stack to 4 bits. Return its codes and scales as one tensor, viewed as dtype `storage`."""
        from bitsandbytes.functional import quantize_4bit

        code_bytes = self._weights_per_expert // 2
        scale_bytes = self._weights_per_expert // BLOCK * self.scales.itemsize
        stored = stack.new_empty(len(stack), code_bytes + scale_bytes, dtype=torch.uint8)
        for rows, experts in zip(
            stored.split(self._experts_per_call), stack.split(self._experts_per_call), strict=True
        ):
            codes, state = quantize_4bit(experts.reshape(-1, BLOCK), blocksize=BLOCK, quant_type=self.kind)
            rows[:, :code_bytes] = codes.view(len(rows), -1)
            rows[:, code_bytes:] = state.absmax.to(self.scales).view(len(rows), -1).view(torch.uint8)
        return stored.view(storage)

    def dequantize(self, stored: Tensor) -> Tensor:
        """Return the dense stack for a tensor that `quantize` produced."""
        from bitsandbytes.functional import QuantState, dequantize_4bit

        code_bytes = self._weights_per_expert // 2
        pieces = []
        for rows in stored.detach().view(torch.uint8).split(self._experts_per_call):
            scales = rows[:, code_bytes:].contiguous().view(self.scales).float().flatten()
            shape = torch.Size((len(scales), BLOCK))
            state = QuantState(scales, shape, blocksize=BLOCK, quant_type=self.kind, dtype=self.dtype)
            pieces.append(dequantize_4bit(rows[:, :code_bytes].contiguous().view(-1, 1), state))
        if len(pieces) == 1:  # torch.cat would copy it
            return pieces[0].view(self.shape)
        return torch.cat(pieces).view(self.shape)


@dataclass(frozen=True)
class Stack:
    """The frozen weights of one linear layer of every expert."""

    weight: Tensor  # [experts, outputs, inputs], or with `inputs_first` [experts, inputs, outputs]
    inputs_first: bool = False
    quantization: StackQuantization | None = None  # how `weight` is stored, if it is in 4 bits

    def dense(self, dtype: torch.dtype) -> Tensor:
        """Return the weights in `dtype` as [experts, inputs, outputs], dequantized if need be."""
        weight = self.weight
        if self.quantization is not None:
            weight = self.quantization.dequantize(weight)
        if self.inputs_first:
            return weight.to(dtype)
        return weight.to(dtype).mT


def grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its matrix. `ends` says where each expert's rows end."""
    is_aligned = all(size % ALIGNMENT == 0 for size in weights.shape[1:])
    has_grouped_mm = not rows.is_cuda or torch.cuda.get_device_capability(rows.device) >= (8, 0)
    if is_aligned and has_grouped_mm:
        out = F.grouped_mm(_row_major(rows), weights, offs=ends)
        if out.requires_grad:
            out.register_hook(_row_major)
        return out
    parts = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ weight for part, weight in zip(parts, weights.unbind(), strict=True)])


def _row_major(rows: Tensor) -> Tensor:
    """Return the matrix with the strides that grouped_mm needs.

    `contiguous` is not enough. The gradient of a sum is expanded, and with a single row that counts as contiguous.
    """
    if rows.stride() == (rows.shape[1], 1):
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def grouped_project(rows: Tensor, ends: Tensor, stack: Stack, adapters: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Apply a frozen stack and its adapters, each of which is [experts, inputs, r] and [experts, r, outputs]."""
    out: Tensor = _FrozenProduct.apply(rows, stack.weight, ends, stack.inputs_first, stack.quantization)
    for down, up in adapters:
        padding = -down.shape[2] % ALIGNMENT  # of the rank
        down = F.pad(down.to(rows.dtype), (0, padding)).contiguous()
        up = F.pad(up.to(rows.dtype), (0, 0, 0, padding)).contiguous()
        out = out + grouped_matmul(grouped_matmul(rows, down, ends), up, ends)
    return out


class _FrozenProduct(torch.autograd.Function):
    """The product with a frozen stack. It keeps the stored weight for the backward pass, and not the dense one."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, inputs_first: bool, quantization: StackQuantization | None
    ) -> Tensor:
        """Multiply each expert's rows by its weight, dequantized if need be."""
        ctx.inputs_first = inputs_first
        ctx.quantization = quantization
        ctx.save_for_backward(weight, ends)
        return grouped_matmul(rows, Stack(weight, inputs_first, quantization).dense(rows.dtype), ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of the rows, dequantizing the weights again."""
        weight, ends = ctx.saved_tensors
        dense = Stack(weight, ctx.inputs_first, ctx.quantization).dense(grad.dtype)
        return grouped_matmul(grad, dense.mT, ends), None, None, None, None
