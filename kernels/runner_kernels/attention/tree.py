"""Who sees whom in a pack."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

Plan = TypeVar("Plan")


def first_visible(positions: Any, window: int | None, chunk: int | None) -> Any:
    """The lowest position that a token at each of `positions` sees. A window may make it negative."""
    if window is not None:
        return positions - window + 1
    return positions * 0 if chunk is None else positions - positions % chunk


class Tree:
    """Token j is visible to token i exactly when j <= i < end[j]. Positions count along the path from the root.

    With `read`, which rises, only those tokens' results are wanted, and the others' may be any finite numbers.
    The tensors stay on the CPU, so that planning never waits for a GPU.
    """

    def __init__(self, end: Tensor, positions: Tensor, read: Tensor | None = None) -> None:
        self.end = end
        self.positions = positions
        self.read = read
        self.depth = int(positions.max()) + 1
        self.mean_depth = int(positions.sum()) / len(positions) + 1
        self._plans: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.end)

    def plan(self, build: Callable[..., Plan], *settings: Hashable) -> Plan:
        """build(self, *settings), computed once for all layers and passes."""
        key = (build, *settings)
        if key not in self._plans:
            with torch.inference_mode(False):  # a later pass may save it for backward
                self._plans[key] = build(self, *settings)
        plan: Plan = self._plans[key]
        return plan

    def padded(self, length: int) -> "Tree":
        """This forest followed by tokens that see only themselves."""
        extra = torch.arange(len(self), length)
        return Tree(torch.cat([self.end, extra + 1]), torch.cat([self.positions, torch.zeros_like(extra)]), self.read)

    def visible(self, queries: Tensor, keys: Tensor, window: int | None, chunk: int | None = None) -> Tensor:
        sees = (keys <= queries[:, None]) & (queries[:, None] < self.end[keys])
        if window is None and chunk is None:
            return sees
        return sees & (self.positions[keys] >= first_visible(self.positions[queries, None], window, chunk))


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """`sinks` broadcasts over the rows of `scores`, as one more column whose weight is dropped."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


def attention_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    chunk: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The definition, with all T x T scores."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    tokens = torch.arange(len(tree))
    scores = scores.masked_fill(~tree.visible(tokens, tokens, window, chunk).to(q.device), -torch.inf)
    weights = softmax_with_sinks(scores.float(), None if sinks is None else sinks[:, None, None])
    return (weights.to(v.dtype) @ v).transpose(1, 2)
