"""Tree attention in fp32 on a CPU, on the kernel in native/attention.c."""

import ctypes
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels import native
from runner_kernels.attention.tree import Tree, first_visible

# A tile's rows lie on its thread's stack, at about 1 KiB for each unit of width.
WIDEST_HEAD = 512
# Each part has gradients of its own for all keys and values.
MOST_PARTS = 8

_SIZES = ("queries", "keys", "groups", "share", "width", "value_width", "parts")
_INDICES = ("tokens", "lowest", "end", "positions")
_TENSORS = (*_INDICES, "q", "k", "v", "out", "log_total", "grad_out", "grad_q", "grad_k", "grad_v")


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _SIZES),
        ("scale", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in _TENSORS),
    )


def tile_attention(
    q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, window: int | None, chunk: int | None = None
) -> Tensor:
    indices, value_width = tree.plan(_plan, window, chunk), v.shape[-1]
    q, k, v = (F.pad(x, (0, spare)) if (spare := -x.shape[-1] % native.LANES) else x for x in (q, k, v))
    queries = q.transpose(1, 2) if tree.read is None else q.transpose(1, 2).index_select(1, tree.read)
    out: Tensor = _Attention.apply(queries.contiguous(), k.contiguous(), v.contiguous(), indices, scale)
    if tree.read is not None:
        out = out.new_zeros(1, len(tree), *out.shape[2:]).index_copy(1, tree.read, out)
    return out if out.shape[-1] == value_width else out[..., :value_width]


def _plan(tree: Tree, window: int | None, chunk: int | None) -> list[Tensor]:
    tokens = torch.arange(len(tree)) if tree.read is None else tree.read
    lowest = first_visible(tree.positions[tokens], window, chunk)
    return [x.to(torch.int32).contiguous() for x in (tokens, lowest, tree.end, tree.positions)]


def _run(
    name: str, scale: float, parts: int, indices: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *more: Tensor
) -> None:
    (_, queries, heads, width), (_, groups, keys, value_width) = q.shape, v.shape
    sizes = (queries, keys, groups, heads // groups, width, value_width, parts)
    native.call(name, _Problem(*sizes, scale, *(tensor.data_ptr() for tensor in (*indices, q, k, v, *more))))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, indices: list[Tensor], scale: float) -> Tensor:
        out, log_total = q.new_empty(*q.shape[:3], v.shape[-1]), q.new_empty(q.shape[:3])
        _run("attention_forward", scale, 1, indices, q, k, v, out, log_total)
        ctx.indices, ctx.scale = indices, scale
        ctx.save_for_backward(q, k, v, out, log_total)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Hooks on saved tensors may hand them back laid out differently.
        q, k, v, out, log_total, grad = (tensor.contiguous() for tensor in (*ctx.saved_tensors, grad))
        threads = torch.get_num_threads()
        parts = min(threads // math.gcd(threads, k.shape[1]), MOST_PARTS)  # as many tasks for each thread
        grads = torch.empty_like(q), k.new_empty(parts, *k.shape[1:]), v.new_empty(parts, *v.shape[1:])
        _run("attention_backward", ctx.scale, parts, ctx.indices, q, k, v, out, log_total, grad, *grads)
        return grads[0], *(part if parts == 1 else part.sum(0, keepdim=True) for part in grads[1:]), None, None
