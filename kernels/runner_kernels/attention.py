"""Attention over a forest of token sequences that is laid out depth-first in one row."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Tree:
    def __init__(self, end: Tensor, positions: Tensor) -> None:
        self.end, self.positions = end, positions


def tree_attention(
    q: Tensor, k: Tensor, v: Tensor, tree: Tree, *, scale: float, window: int | None = None,
    softcap: float | None = None, dropout: float = 0.0, backend: str = "sdpa",
) -> Tensor:  # fmt: skip
    index = torch.arange(len(tree.end))
    outputs, start = [], 0
    for stop in (index[tree.end == index + 1] + 1).tolist():
        keys = index[:stop][tree.end[:stop] > start]
        mask = keys <= index[start:stop, None]
        if window is not None:
            mask &= tree.positions[start:stop, None] - tree.positions[keys] < window
        mask, queries = mask.to(q.device), q[:, :, start:stop]
        ks, vs = (x[:, :, keys].repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        if softcap is None:
            outputs.append(F.scaled_dot_product_attention(queries, ks, vs, mask, dropout, scale=scale))
        else:
            scores = (torch.tanh(queries @ ks.mT * (scale / softcap)) * softcap).masked_fill(~mask, -torch.inf)
            outputs.append(F.dropout(scores.float().softmax(-1), dropout).to(vs.dtype) @ vs)
        start = stop
    return torch.cat([output.transpose(1, 2) for output in outputs], 1)
