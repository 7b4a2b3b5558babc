"""Tree attention in fp32 on a CPU, with its products on oneDNN.

Queries go in blocks of consecutive tokens, and each block gathers only the keys that one of them sees. Both
counts are rounded up, because oneDNN generates code for each shape. The key-value heads are the groups of
one convolution, and the query heads that share one are further rows of it.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from runner_kernels import onednn
from runner_kernels.attention.tree import Tree

BLOCK_ROWS = 128
ROW_STEP = 32
KEY_STEP = 64
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class _Block:
    rows: slice
    keys: Tensor
    stretches: list[tuple[slice, slice]]  # the keys as runs of consecutive tokens: where in the row, where in `keys`
    shared: int  # this many of the first keys are visible to every row
    mask: Tensor  # additive, [rows, the other keys]
    mask_by_key: Tensor  # its transpose

    def add_by_key(self, total: Tensor, part: Tensor) -> None:
        # index_add_ would sort the keys at every call.
        for tokens, places in self.stretches:
            total[tokens].add_(part[places])


def block_attention(
    q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, window: int | None, chunk: int | None = None
) -> Tensor:
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    out: Tensor = _BlockAttention.apply(q, k, v, tree.plan(_plan, window, chunk), scale, needs_grad)
    return out


def _plan(tree: Tree, window: int | None, chunk: int | None) -> list[_Block]:
    real = len(tree)
    tree = tree.padded(real + -real % ROW_STEP)
    blocks, start = [], 0
    while start < real:
        stop = min(start + BLOCK_ROWS, len(tree))
        if tree.positions[start] > BLOCK_ROWS:
            # The rows after a long path's end have no use for its keys.
            left = (tree.positions[start:stop] < tree.positions[start] // 2).nonzero()
            stop = start + math.ceil(int(left[0]) / ROW_STEP) * ROW_STEP if len(left) else stop
        blocks.append(_block(tree, start, stop, window, chunk, real))
        start = stop
    return blocks


def _block(tree: Tree, start: int, stop: int, window: int | None, chunk: int | None, real: int) -> _Block:
    candidates = (tree.end[:stop] > start).nonzero()[:, 0]
    visible = tree.visible(torch.arange(start, stop), candidates, window, chunk)
    to_all = visible.all(0)
    to_some = visible.any(0) & ~to_all
    keys = torch.cat([candidates[to_all], candidates[to_some]])
    spare = -len(keys) % max(KEY_STEP, 1 << max(len(keys).bit_length() - 4, 0))
    mask = F.pad(torch.where(visible[:, to_some], 0.0, -torch.inf).float(), (0, spare), value=-torch.inf)
    stretches = _stretches(keys[keys < real])
    # Any real token serves as a key that is masked, or that only padding sees.
    keys = F.pad(keys, (0, spare), value=start).clamp_(max=real - 1)
    return _Block(slice(start, stop), keys, stretches, int(to_all.sum()), mask, mask.T.contiguous())


def _stretches(keys: Tensor) -> list[tuple[slice, slice]]:
    bounds = [0, *((keys.diff() != 1).nonzero()[:, 0] + 1).tolist(), len(keys)]
    return [(slice(int(keys[start]), int(keys[stop - 1]) + 1), slice(start, stop)) for start, stop in pairwise(bounds)]


def _by_group(x: Tensor, groups: int, length: int) -> Tensor:
    """[tokens, heads, width] as [groups, heads of a group, length, width], with rows of zeros added."""
    x = x if len(x) == length else F.pad(x, (0, 0, 0, 0, 0, length - len(x)))
    return x.unflatten(1, (groups, -1)).permute(1, 2, 0, 3)


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[_Block], scale: float, needs_grad: bool
    ) -> Tensor:
        (_, heads, tokens, _), groups, length = q.shape, k.shape[1], blocks[-1].rows.stop
        queries = _by_group(q[0].transpose(0, 1), groups, length)
        keys, values = k[0].contiguous() * scale, v[0].contiguous()
        out = q.new_empty(1, length, heads, v.shape[-1])
        out_by_group = _by_group(out[0], groups, length)
        log_total = q.new_empty(groups, heads // groups, length)
        for block in blocks:
            rows = queries[:, :, block.rows].permute(1, 2, 0, 3)
            scores = onednn.linear(rows.flatten(0, 1), keys.index_select(1, block.keys), groups=groups)
            scores = scores.view(*rows.shape[:3], -1)
            scores[..., block.shared :] += block.mask[:, None]
            top = scores.amax(-1) if needs_grad else None
            weights = torch.softmax(scores, -1, out=scores)
            if top is not None:
                log_total[:, :, block.rows] = top.sub_(weights.amax(-1).log_()).permute(2, 0, 1)
            mixed = onednn.matmul(weights.flatten(0, 1), values.index_select(1, block.keys), groups=groups)
            out_by_group[:, :, block.rows] = mixed.view(*rows.shape[:3], -1).permute(2, 0, 1, 3)
        out = out[:, :tokens].detach()
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(q, k, v, out, log_total)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Scores are formed with keys as rows here. Then four of the five products need no transpose, and the
        two terms that are subtracted per query are biases of those products."""
        q, k, v, out, log_total = ctx.saved_tensors
        (_, heads, tokens, width), groups, length = q.shape, k.shape[1], log_total.shape[-1]
        queries = _by_group(q[0].transpose(0, 1), groups, length)
        grads = _by_group(grad[0], groups, length)
        minus_mean = _by_group(-(grad[0] * out[0]).sum(-1, keepdim=True), groups, length)
        # Scores are in base 2, because exp2 is several times faster than MKL's exp.
        all_keys = k[0].transpose(0, 1).contiguous() * (ctx.scale * _LOG2_E)
        minus_log_total = log_total * -_LOG2_E
        all_values = v[0].transpose(0, 1).contiguous()
        grad_q = q.new_empty(length, heads, width)
        grad_q_by_group = _by_group(grad_q, groups, length)
        grad_k, grad_v = torch.zeros_like(all_keys), torch.zeros_like(all_values)
        for block in ctx.blocks:
            rows, grad_rows = queries[:, :, block.rows].contiguous(), grads[:, :, block.rows].contiguous()
            keys, values = all_keys.index_select(0, block.keys), all_values.index_select(0, block.keys)
            weights = onednn.linear(keys, rows, minus_log_total[:, :, block.rows].flatten(), groups)
            weights.view(len(keys), heads, -1)[block.shared :] += block.mask_by_key[:, None]
            weights.exp2_()
            block.add_by_key(grad_v, onednn.matmul(weights, grad_rows, groups).view_as(values))
            grad_scores = onednn.linear(values, grad_rows, minus_mean[:, :, block.rows].flatten(), groups)
            grad_scores.mul_(weights)
            block.add_by_key(grad_k, onednn.matmul(grad_scores, rows, groups).view_as(keys))
            by_width = keys.permute(1, 2, 0) @ grad_scores.view(len(keys), groups, -1).transpose(0, 1)
            grad_q_by_group[:, :, block.rows] = by_width.mT.unflatten(1, (heads // groups, -1))
        results = (grad_q[:tokens].div_(_LOG2_E), grad_k.mul_(ctx.scale), grad_v)
        return *(result.transpose(0, 1)[None] for result in results), None, None, None
