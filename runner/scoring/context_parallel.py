"""Splits a pack's tokens over processes, which trade tokens for heads around attention (DeepSpeed-Ulysses).

Outside attention a process holds all heads of its share of the tokens. Inside, it holds its share of the heads for
all tokens, and so attends as it would alone.

Heads and length are padded if the number of processes does not divide them, and key-value heads are repeated.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from runner.core.images import TokenizedImage
from runner.core.pack import Indices, Pack
from runner.scoring.attention import Attend, AttentionLayer


@dataclass(frozen=True)
class PackShard:
    """One process's tokens of a pack, and the targets that they predict. The fields mean what `Pack`'s do.

    It ends in a spare token that attention never sees. That token is at the pack's largest position, from which
    dynamic RoPE takes its frequencies. It also predicts the first target, whose value is discarded: a process with no
    real targets must still make the backward pass that the others trade with.
    """

    ids: Indices
    positions: Indices
    sources: Indices
    targets: Indices
    live: int
    target_indices: Indices  # of its real targets among the pack's
    images: tuple[TokenizedImage, ...]  # the pack's. A shard may hold only a part of one
    rotary_positions: Indices | None


@dataclass(frozen=True)
class ContextParallel:
    """This process's place in the group of processes that share each pack."""

    group: Any
    rank: int
    size: int

    def shard(self, pack: Pack) -> PackShard:
        """Return this process's slice of the pack's tokens and targets. All shards are padded to one length."""
        length = math.ceil(len(pack) / self.size)
        start = self.rank * length

        def local_part(values: Indices, padding: int) -> Indices:
            """Return the values of this process's tokens, padded up to and including the spare token."""
            part = values[start : start + length]
            return np.pad(part, (0, length + 1 - len(part)), constant_values=padding)

        rotary_positions = None
        if pack.rotary_positions is not None:
            rotary_positions = np.stack([local_part(axis, 0) for axis in pack.rotary_positions])
        target_indices = np.flatnonzero((pack.sources >= start) & (pack.sources < start + length))
        return PackShard(
            ids=local_part(pack.ids, 0),
            positions=local_part(pack.positions, int(pack.positions.max())),
            sources=np.append(length, pack.sources[target_indices] - start),
            targets=np.append(0, pack.targets[target_indices]),
            live=1 + int((target_indices < pack.live).sum()),
            target_indices=target_indices,
            images=pack.images,
            rotary_positions=rotary_positions,
        )

    def gather(self, values: Tensor, target_indices: Tensor, count: int) -> Tensor:
        """Combine all processes' `values` into one tensor for the pack's `count` targets.

        Only this process's entries have a gradient.
        """
        local = values.new_zeros(count).index_copy(0, target_indices, values[1:])
        total = local.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (local - local.detach())

    def wrap_attention(self, inner: Attend, tokens: int) -> Attend:
        """Return the attention for a shard, given `inner`, the attention over the whole pack of `tokens` tokens."""

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
            """Attend over the whole pack, with an all-to-all before and after `inner`.

            The inputs are [1, heads, length + 1, dim], and the result is [1, length + 1, heads, dim].
            """
            heads = query.shape[1]
            length = query.shape[2] - 1  # without the spare token
            if key.shape[1] % self.size:  # a process's query heads would not share whole key heads
                key = key.repeat_interleave(heads // key.shape[1], 1)
                value = value.repeat_interleave(heads // value.shape[1], 1)
            query = self._scatter_heads_gather_tokens(query, tokens)
            key = self._scatter_heads_gather_tokens(key, tokens)
            value = self._scatter_heads_gather_tokens(value, tokens)
            if layer.sinks is not None:
                local_sinks = F.pad(layer.sinks, (0, -heads % self.size)).view(self.size, -1)[self.rank]
                layer = replace(layer, sinks=local_sinks)

            output = inner(query, key, value, layer)[0]  # [tokens, local heads, dim]

            output = F.pad(output, (0, 0, 0, 0, 0, length * self.size - tokens))
            output = output.unflatten(0, (self.size, length))  # [processes, length, local heads, dim]
            output = _AllToAll.apply(output, self.group)
            output = output.transpose(0, 1).flatten(1, 2)[None, :, :heads]  # [1, length, heads, dim]
            return F.pad(output, (0, 0, 0, 0, 0, 1))  # zeros for the spare token

        return attend

    def _scatter_heads_gather_tokens(self, x: Tensor, tokens: int) -> Tensor:
        """Exchange heads for tokens by all-to-all: [1, heads, length + 1, dim] to [1, local heads, tokens, dim]."""
        x = x[0, :, :-1]  # without the spare token
        x = F.pad(x, (0, 0, 0, 0, 0, -len(x) % self.size))  # heads of zeros, so that the processes divide them
        x = _AllToAll.apply(x.unflatten(0, (self.size, -1)), self.group)  # [processes, local heads, length, dim]
        return x.transpose(0, 1).flatten(1, 2)[None, :, :tokens]


class _AllToAll(torch.autograd.Function):
    """Sends slice `i` of the first dimension to process `i`. That is its own inverse, and so its own gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        """Return the slices that the processes sent here, in the order of their ranks."""
        ctx.group = group
        tensor = tensor.contiguous()
        received = torch.empty_like(tensor)
        dist.all_to_all_single(received, tensor, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """Send each slice's gradient back to where the slice came from."""
        return _AllToAll.apply(gradient, ctx.group), None
