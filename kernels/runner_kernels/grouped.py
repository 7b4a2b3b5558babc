"""A stack of experts' linear layers with LoRA, over dense or 4-bit weights, on rows that are sorted by expert.

The backward pass keeps the rows and their rank-r projection. It dequantizes the stack again, and `W + BA` is never
formed. `grouped_products` has the products themselves.

With a GPU kernel, the launches do not grow with the number of experts, and the host does not wait for them. A 4-bit
stack is dequantized in one launch, which skips the experts that have no rows.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels.grouped_products import ALIGNMENT, grouped_matmul, grouped_outer_product
from runner_kernels.quantize import quantize_blocks

BLOCK = 64  # weights that share a scale, as in bitsandbytes' linear layers
TRITON_RANK_MULTIPLE = 16  # Triton loads several elements at once only from rows that are multiples of this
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
        """How many experts one bitsandbytes call can dequantize, which is at least one."""
        return max(MAX_WEIGHTS_PER_CALL // self._weights_per_expert, 1)

    def quantize(
        self,
        stack: Tensor,
        storage: torch.dtype,
        piece_size: int = MAX_WEIGHTS_PER_CALL,
        work_device: torch.device | None = None,
    ) -> Tensor:
        """Quantize a dense stack to 4 bits. Return its codes and scales as one tensor, viewed as dtype `storage`.

        The last two arguments are those of `quantize_blocks`.
        """
        code_bytes = self._weights_per_expert // 2
        scale_bytes = self._weights_per_expert // BLOCK * self.scales.itemsize
        stored = stack.new_empty(len(stack), code_bytes + scale_bytes, dtype=torch.uint8)
        if stack.is_meta:
            return stored.view(storage)
        count = max(piece_size // self._weights_per_expert, 1)
        for rows, experts in zip(stored.split(count), stack.split(count), strict=True):
            codes, scales = quantize_blocks(experts, self.kind, BLOCK, piece_size, work_device)
            rows[:, :code_bytes] = codes.view(len(rows), -1)
            rows[:, code_bytes:] = scales.to(self.scales).view(len(rows), -1).view(torch.uint8)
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

    def dequantize_routed(self, stored: Tensor, ends: Tensor) -> Tensor:
        """Return the dense stack from one Triton launch. The weights of experts that have no rows are undefined."""
        from runner_kernels.triton_ops.dequantize import dequantize

        rows = stored.detach().view(torch.uint8)
        code_bytes = self._weights_per_expert // 2
        codes, scales = rows[:, :code_bytes], rows[:, code_bytes:].view(self.scales)
        out = rows.new_empty(self.shape, dtype=self.dtype)
        with torch.cuda.device_of(rows):
            dequantize(codes, scales, _code_values(self.kind, rows.device), ends, out)
        return out


@cache
def _code_values(kind: str, device: torch.device) -> Tensor:
    """Return the value of each 4-bit code. It is cached, because the host waits for a copy to the device."""
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type(kind, device).float()


@dataclass(frozen=True)
class Stack:
    """The weights of one linear layer of every expert."""

    weight: Tensor  # [experts, outputs, inputs], or with `inputs_first` [experts, inputs, outputs]
    inputs_first: bool = False
    quantization: StackQuantization | None = None  # how `weight` is stored, if it is in 4 bits
    bias: Tensor | None = None  # [experts, outputs]

    def dense(self, dtype: torch.dtype, ends: Tensor, use_triton: bool) -> Tensor:
        """Return the weights for a product with these `ends`, in `dtype` and as [experts, inputs, outputs]."""
        if self.quantization is None:
            weight = self.weight
        elif use_triton:
            weight = self.quantization.dequantize_routed(self.weight, ends)
        else:
            weight = self.quantization.dequantize(self.weight)
        if self.inputs_first:
            return weight.to(dtype)
        return weight.to(dtype).mT


def grouped_project(
    rows: Tensor, ends: Tensor, stack: Stack, adapters: list[tuple[Tensor, Tensor]], *, use_triton: bool = False
) -> Tensor:
    """Apply a stack and its adapters, each of which is [experts, inputs, r] and [experts, r, outputs].

    `ends` [experts] says where each expert's rows end. With `use_triton`, Triton dequantizes the stack, and computes
    the products for which PyTorch has no kernel.
    """

    def multiply(x: Tensor, by: Stack) -> Tensor:
        """Return each expert's rows of `x` times its weight, plus any bias."""
        return _StackProduct.apply(x, by.weight, by.bias, ends, by.inputs_first, by.quantization, use_triton)

    out = multiply(rows, stack)
    multiple = TRITON_RANK_MULTIPLE if use_triton else ALIGNMENT
    for down, up in adapters:
        down, up = down.to(rows.dtype), up.to(rows.dtype)
        padding = -down.shape[2] % multiple
        if padding:
            down, up = F.pad(down, (0, padding)), F.pad(up, (0, 0, 0, padding))
        low_rank = multiply(rows, Stack(down.contiguous(), inputs_first=True))
        out = out + multiply(low_rank, Stack(up.contiguous(), inputs_first=True))
    return out


def grouped_project_reference(
    rows: Tensor, ends: Tensor, stack: Stack, adapters: list[tuple[Tensor, Tensor]]
) -> Tensor:
    """Compute `grouped_project` with a loop over the experts, in plain PyTorch."""
    weights = stack.dense(rows.dtype, ends, use_triton=False).unbind()
    factors = [(down.to(rows.dtype).unbind(), up.to(rows.dtype).unbind()) for down, up in adapters]
    outputs = []
    for expert, part in enumerate(rows.tensor_split(ends[:-1].tolist())):
        out = part @ weights[expert]
        if stack.bias is not None:
            out = out + stack.bias[expert].to(rows.dtype)
        for down, up in factors:
            out = out + part @ down[expert] @ up[expert]
        outputs.append(out)
    return torch.cat(outputs)


class _StackProduct(torch.autograd.Function):
    """The product with a stack. It keeps the weight as it is stored, and the rows only if the weight is trained."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ends: Tensor,
        inputs_first: bool,
        quantization: StackQuantization | None,
        use_triton: bool,
    ) -> Tensor:
        """Multiply each expert's rows by its weight, dequantized if need be, and add its bias."""
        ctx.inputs_first = inputs_first
        ctx.quantization = quantization
        ctx.use_triton = use_triton
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight, ends)
        dense = Stack(weight, inputs_first, quantization).dense(rows.dtype, ends, use_triton)
        return grouped_matmul(rows, dense, ends, bias, use_triton=use_triton)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the rows, the weight and the bias, as far as they are wanted."""
        rows, weight, ends = ctx.saved_tensors
        use_triton = ctx.use_triton
        grad_rows = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            dense = Stack(weight, ctx.inputs_first, ctx.quantization).dense(grad.dtype, ends, use_triton)
            grad_rows = grouped_matmul(grad, dense.mT, ends, use_triton=use_triton)
            del dense  # it may be a copy of the whole stack, and so is the weight's gradient
        if ctx.needs_input_grad[1]:
            left, right = (rows, grad) if ctx.inputs_first else (grad, rows)
            grad_weight = grouped_outer_product(left, right, ends, weight.dtype, use_triton=use_triton)
        if ctx.needs_input_grad[2]:
            # A product with ones sums each expert's rows, in a fixed order and in fp32.
            ones = grad.new_ones(len(grad), TRITON_RANK_MULTIPLE)
            grad_bias = grouped_outer_product(ones, grad, ends, torch.float32, use_triton=use_triton)[:, 0]
        return grad_rows, grad_weight, grad_bias, None, None, None, None
