"""Counts the FLOPs of the matrix products and the attention that run on the CPU inside a `with` block.

torch's `FlopCounterMode` misses attention on a CPU, in-place and grouped products, and bitsandbytes' operators.

A multiply-add is 2 FLOPs. Attention counts each key that a query sees, so a mask costs what a causal kernel does, and
its backward pass counts as two forward passes. Elementwise work, such as dequantizing, is not counted.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cache
from operator import add, sub
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from runner_kernels import native
from runner_kernels.dispatch import runs_triton

# An operator with such a word in its name is a product or attention, and so needs a formula.
_NEEDS_FORMULA = re.compile(
    r"(^|_)(\w*mm|\w*mv|matmul|v?dot|(bi|tri)?linear|conv(olution|\dd)?|attention|rnn|lstm|gru)(_|$)(?!dequant)"
)


class Uncountable(Exception):
    """Something ran whose FLOPs are not known, so the count would be too low."""


@dataclass
class Flops:
    """A count of FLOPs, forward and backward together."""

    products: int = 0
    attention: int = 0
    head: int = 0  # the part of `products` that is with an output head
    batched: int = 0  # the part of `products` that is in batches of matrices, such as attention without a kernel

    @property
    def total(self) -> int:
        """The FLOPs of products and attention together."""
        return self.products + self.attention

    def __add__(self, other: "Flops") -> "Flops":
        """Return the sum of two counts."""
        return Flops(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "Flops") -> "Flops":
        """Return the difference of two counts."""
        return Flops(*map(sub, astuple(self), astuple(other)))


@contextmanager
def count_flops(heads: Sequence[Tensor] = ()) -> Iterator[Flops]:
    """Yield a count that grows while the block runs. Raise `Uncountable` at a product that has no formula.

    PyTorch cannot see into our kernels in C, so the block runs without them, as it would on a GPU.
    A product that reads one of the weights in `heads`, or a view of it, also counts as `head`.
    """
    flops = Flops()
    with (
        mock.patch.object(native, "supports", lambda *tensors: False),
        mock.patch.object(native, "call", side_effect=Uncountable("A kernel in C ran.")),
        _Counter(flops, heads),
    ):
        yield flops


class _Counter(TorchDispatchMode):
    """Sees every operator, and adds its FLOPs to a count."""

    def __init__(self, flops: Flops, heads: Sequence[Tensor]) -> None:
        super().__init__()
        self.flops = flops
        self.head_addresses = {_address(weight) for weight in heads}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run the operator and count it."""
        kwargs = kwargs or {}
        name = _name(operator)
        if name not in _PRODUCTS and name not in _ATTENTION:
            # Under inference mode, an operator such as `linear` arrives whole, and not as the products in it.
            if _is_composite(operator):
                with self:
                    return operator.decompose(*args, **kwargs)
            if _NEEDS_FORMULA.search(name):
                raise Uncountable(f"There is no formula for the FLOPs of {operator}.")
            return operator(*args, **kwargs)

        if not args[0].is_cpu or runs_triton(args[0]):
            raise Uncountable("Count on a CPU, where no product runs in Triton or in a compiled kernel, unseen.")
        result = operator(*args, **kwargs)
        if name in _PRODUCTS:
            flops = 2 * _PRODUCTS[name](args, result)
            self.flops.products += flops
            if any(isinstance(x, Tensor) and _address(x) in self.head_addresses for x in args):
                self.flops.head += flops
            elif name in ("bmm", "baddbmm"):
                self.flops.batched += flops
        else:
            names = (argument.name for argument in operator._schema.arguments)
            self.flops.attention += _ATTENTION[name] * _attention_forward(dict(zip(names, args, strict=False)) | kwargs)
        return result


@cache
def _name(operator: Any) -> str:
    """Return an operator's name, which is the same for its in-place and `out=` forms."""
    return str(operator.overloadpacket.__name__).strip("_")


@cache
def _is_composite(operator: Any) -> bool:
    """True if PyTorch defines the operator in terms of others."""
    has_kernels = operator.namespace != "prim"
    return has_kernels and bool(operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))


def _address(tensor: Tensor) -> int:
    """Return the address of a tensor's storage, which its views share."""
    return int(tensor.untyped_storage().data_ptr())


def _product(args: Any, result: Tensor) -> int:
    """Return the multiply-adds of a product whose first argument has the inner dimension last."""
    return int(result.numel() * args[0].shape[-1])


def _added_product(args: Any, result: Tensor) -> int:
    """Return the multiply-adds of a product that is added to its first argument."""
    return _product(args[1:], result)


def _grouped_product(args: Any, result: Tensor) -> int:
    """Return the multiply-adds of a grouped product. Two matrices, as for a weight's gradient, split the inner one."""
    left, right = args[:2]
    if left.ndim == right.ndim == 2:
        return int(left.numel() * right.shape[1])
    return _product(args, result)


def _convolution_pass(source: Tensor, weight: Tensor, output: Tensor, is_transposed: bool) -> int:
    """Return the multiply-adds of a convolution, which are also those of each of its two gradients."""
    if is_transposed:
        return source.numel() * math.prod(weight.shape[1:])
    return output.numel() * math.prod(weight.shape[1:])


def _convolution(args: Any, result: Tensor) -> int:
    """Return the multiply-adds of a convolution, which is also how products reach oneDNN."""
    return _convolution_pass(args[0], args[1], result, is_transposed=args[6])


def _convolution_backward(args: Any, result: Any) -> int:
    """Return the multiply-adds of those gradients of a convolution that are wanted."""
    grad, source, weight = args[:3]
    wants_source, wants_weight, _ = args[10]
    return int(wants_source + wants_weight) * _convolution_pass(source, weight, grad, is_transposed=args[7])


def _attention_forward(arguments: dict[str, Any]) -> int:
    """Return the FLOPs of the forward pass of SDPA's kernel, from its arguments by name."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    queries, keys = query.shape[-2], key.shape[-2]
    visible = torch.ones(queries, keys, dtype=torch.bool)
    if arguments.get("is_causal"):
        visible = visible.tril()
    mask = arguments.get("attn_mask")
    if mask is not None:
        visible = visible & (mask > torch.finfo(mask.dtype).min)
    # The mask is broadcast over the rows and heads that it lacks.
    scores = int(visible.count_nonzero()) * math.prod(query.shape[:-2]) // math.prod(visible.shape[:-2])
    return int(2 * scores * (query.shape[-1] + value.shape[-1]))


# The multiply-adds of each product, from its arguments and its result.
_PRODUCTS: dict[str, Callable[[Any, Any], int]] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "int_mm", "scaled_mm"], _product),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], _added_product),
    **dict.fromkeys(["gemm_4bit", "gemv_4bit", "int8_scaled_mm", "int8_linear_matmul"], _product),
    "int8_mixed_scaled_mm": lambda args, results: _product(args, results[0]),
    "grouped_mm": _grouped_product,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
# What SDPA's kernel costs, in forward passes.
_ATTENTION = {"scaled_dot_product_flash_attention_for_cpu": 1, "scaled_dot_product_flash_attention_for_cpu_backward": 2}
