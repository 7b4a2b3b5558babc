"""Who sees whom in a pack."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

Plan = TypeVar("Plan")


class Tree:
    """Token j is visible to token i exactly when j <= i < end[j]. Positions count along the path from the root.

    Both tensors stay on the CPU, so that planning never waits for a GPU.
    """

    def __init__(self, end: Tensor, positions: Tensor) -> None:
        self.end = end
        self.positions = positions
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
        return Tree(torch.cat([self.end, extra + 1]), torch.cat([self.positions, torch.zeros_like(extra)]))

    def visible(self, queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
        sees = (keys <= queries[:, None]) & (queries[:, None] < self.end[keys])
        return sees if window is None else sees & (self.positions[queries, None] - self.positions[keys] < window)


def attention_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The definition, with all T x T scores."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    tokens = torch.arange(len(tree))
    scores = scores.masked_fill(~tree.visible(tokens, tokens, window).to(q.device), -torch.inf)
    return (scores.float().softmax(-1).to(v.dtype) @ v).transpose(1, 2)
