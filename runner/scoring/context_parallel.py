"""Splits a pack's tokens over processes, which trade tokens for heads around attention (DeepSpeed-Ulysses)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from runner.core.pack import Indices, Pack
from runner.scoring.attention import Attend, AttentionLayer


class _AllToAll(torch.autograd.Function):
    """Sends slice `i` of the first dimension to process `i`. That is its own inverse, and so its own gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, tensor = group, tensor.contiguous()
        received = torch.empty_like(tensor)
        dist.all_to_all_single(received, tensor, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


@dataclass(frozen=True)
class Slice:
    """One process's tokens of a pack, and the targets that they predict.

    It ends in a spare token that attention never sees. That token is at the pack's largest position, from which
    dynamic RoPE takes its frequencies. It also predicts the first target, whose value is discarded: a process with no
    targets of its own must still make the backward pass that the others trade with.
    """

    ids: Indices
    positions: Indices
    sources: Indices
    targets: Indices
    live: int
    places: Indices  # of its real targets among the pack's


@dataclass(frozen=True)
class ContextParallel:
    group: Any
    rank: int
    size: int

    def slice(self, pack: Pack) -> Slice:
        length = -(-len(pack) // self.size)
        start = self.rank * length

        def own(values: Indices, filling: int) -> Indices:
            part = values[start : start + length]
            return np.pad(part, (0, length + 1 - len(part)), constant_values=filling)

        places = np.flatnonzero((pack.sources >= start) & (pack.sources < start + length))
        return Slice(
            ids=own(pack.ids, 0),
            positions=own(pack.positions, int(pack.positions.max())),
            sources=np.append(length, pack.sources[places] - start),
            targets=np.append(0, pack.targets[places]),
            live=1 + int((places < pack.live).sum()),
            places=places,
        )

    def join(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        """The whole pack's values on every process. Each has the gradient of its own only."""
        own = values.new_zeros(count).index_copy(0, places, values[1:])
        everyone = own.detach().clone()
        dist.all_reduce(everyone, group=self.group)
        return everyone + (own - own.detach())

    def around(self, inner: Attend, tokens: int) -> Attend:
        def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
            heads, length = query.shape[1], query.shape[2] - 1
            if key.shape[1] % self.size:  # a process's query heads would not share whole key heads
                key, value = (part.repeat_interleave(heads // part.shape[1], 1) for part in (key, value))
            query, key, value = (self._by_heads(part[0, :, :-1])[None, :, :tokens] for part in (query, key, value))
            if layer.sinks is not None:
                sinks = F.pad(layer.sinks, (0, -heads % self.size)).view(self.size, -1)[self.rank]
                layer = replace(layer, sinks=sinks)
            output = F.pad(inner(query, key, value, layer)[0], (0, 0, 0, 0, 0, length * self.size - tokens))
            output = _AllToAll.apply(output.unflatten(0, (self.size, length)), self.group)
            return F.pad(output.transpose(0, 1).flatten(1, 2)[None, :, :heads], (0, 0, 0, 0, 0, 1))

        return attend

    def _by_heads(self, part: Tensor) -> Tensor:
        """[all heads, own tokens, dim] to [own heads, all tokens, dim], with heads of zeros to make them divide."""
        padded = F.pad(part, (0, 0, 0, 0, 0, -len(part) % self.size))
        return _AllToAll.apply(padded.unflatten(0, (self.size, -1)), self.group).transpose(0, 1).flatten(1, 2)
