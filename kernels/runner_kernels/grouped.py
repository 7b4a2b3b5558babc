"""A stack of experts' linear layers with LoRA, over dense or 4-bit weights, on rows that are sorted by expert.

The backward pass keeps the rows and their rank-r image. It dequantizes the stack again, and `W + BA` is never formed.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

BLOCK = 64  # weights that share a scale, as in bitsandbytes' linear layers
ALIGNMENT = 8  # grouped_mm needs rows that are multiples of 16 bytes
PIECE = 1 << 28  # weights in one call of bitsandbytes, which counts them in 32 bits


@dataclass(frozen=True)
class Packing:
    """A stack in 4 bits as one tensor, so that it shards as any weight does. A row holds an expert, scales last."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: str  # nf4 or fp4
    scales: torch.dtype = torch.float32

    @staticmethod
    def fits(weights_per_expert: int) -> bool:
        return weights_per_expert % (2 * BLOCK) == 0

    @property
    def _size(self) -> int:
        return self.shape[1] * self.shape[2]

    @property
    def _experts_at_once(self) -> int:
        return max(PIECE // self._size, 1)

    def pack(self, stack: Tensor, storage: torch.dtype) -> Tensor:
        from bitsandbytes.functional import quantize_4bit

        half = self._size // 2
        packed = stack.new_empty(len(stack), half + self._size // BLOCK * self.scales.itemsize, dtype=torch.uint8)
        for rows, piece in zip(packed.split(self._experts_at_once), stack.split(self._experts_at_once), strict=True):
            codes, state = quantize_4bit(piece.reshape(-1, BLOCK), blocksize=BLOCK, quant_type=self.kind)
            rows[:, :half] = codes.view(len(rows), -1)
            rows[:, half:] = state.absmax.to(self.scales).view(len(rows), -1).view(torch.uint8)
        return packed.view(storage)

    def unpack(self, packed: Tensor) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        half, pieces = self._size // 2, []
        for rows in packed.detach().view(torch.uint8).split(self._experts_at_once):
            scales = rows[:, half:].contiguous().view(self.scales).float().flatten()
            shape = torch.Size((len(scales), BLOCK))
            state = QuantState(scales, shape, blocksize=BLOCK, quant_type=self.kind, dtype=self.dtype)
            pieces.append(dequantize_4bit(rows[:, :half].contiguous().view(-1, 1), state))
        return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(self.shape)


@dataclass(frozen=True)
class Stack:
    weight: Tensor  # [experts, outputs, inputs], or with `inputs_first` [experts, inputs, outputs]
    inputs_first: bool = False
    packing: Packing | None = None  # if `weight` is packed

    def dense(self, dtype: torch.dtype) -> Tensor:
        """[experts, inputs, outputs]"""
        weight = (self.weight if self.packing is None else self.packing.unpack(self.weight)).to(dtype)
        return weight if self.inputs_first else weight.mT


def grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows times its matrix. `ends` is where each expert's rows end."""
    is_aligned = not any(size % ALIGNMENT for size in weights.shape[1:])
    if is_aligned and (not rows.is_cuda or torch.cuda.get_device_capability(rows.device) >= (8, 0)):
        out = F.grouped_mm(_row_major(rows), weights, offs=ends)
        if out.requires_grad:
            out.register_hook(_row_major)
        return out
    parts = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ weight for part, weight in zip(parts, weights.unbind(), strict=True)])


def _row_major(rows: Tensor) -> Tensor:
    """grouped_mm refuses the expanded gradient of a sum, even one of a single row, which counts as contiguous."""
    return rows if rows.stride() == (rows.shape[1], 1) else rows.clone(memory_format=torch.contiguous_format)


def grouped_project(rows: Tensor, ends: Tensor, stack: Stack, adapters: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Through a frozen stack, plus each adapter's [experts, inputs, r] and [experts, r, outputs]."""
    out: Tensor = _FrozenProduct.apply(rows, stack.weight, ends, stack.inputs_first, stack.packing)
    for first, second in adapters:
        spare = -first.shape[2] % ALIGNMENT
        first, second = F.pad(first.to(rows.dtype), (0, spare)), F.pad(second.to(rows.dtype), (0, 0, 0, spare))
        out = out + grouped_matmul(grouped_matmul(rows, first.contiguous(), ends), second.contiguous(), ends)
    return out


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, *layout: Any) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(weight, ends)
        return grouped_matmul(rows, Stack(weight, *layout).dense(rows.dtype), ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, ends = ctx.saved_tensors
        return grouped_matmul(grad, Stack(weight, *ctx.layout).dense(grad.dtype).mT, ends), None, None, None, None
