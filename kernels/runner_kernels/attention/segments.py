"""Tree attention as one SDPA call per stretch of a path. It runs on any device."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from runner_kernels.attention.tree import Tree

# SDPA computes all that a mask covers, so masked stretches are kept short.
MASKED_ROWS = 256


@dataclass(frozen=True)
class _Segment:
    rows: int
    pieces: list[int]  # its keys: its ancestors, then itself
    mask: Tensor | None  # None: plain causal


def segment_attention(
    q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, window: int | None, softcap: float | None, dropout: float
) -> Tensor:
    sizes, segments = tree.plan(_plan, window, softcap is not None, q.device, q.dtype)
    # One split has one gradient buffer, where each slice would have a zero-filled one of its own.
    queries = q.transpose(1, 2).split([segment.rows for segment in segments], 1)
    key_pieces, value_pieces = k.split(sizes, 2), v.split(sizes, 2)
    outputs = []
    for segment, rows in zip(segments, queries, strict=True):
        rows = rows.transpose(1, 2)
        keys, values = (_join([pieces[index] for index in segment.pieces]) for pieces in (key_pieces, value_pieces))
        if softcap is None:
            out = _sdpa(rows, keys, values, segment.mask, scale, dropout)
        else:
            out = checkpoint(_capped, rows, keys, values, segment.mask, scale, softcap, dropout, use_reentrant=False)
        outputs.append(out.transpose(1, 2))
    return torch.cat(outputs, 1)


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
    if q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # CUDA's kernel for these cases lacks grouped queries, and the fallback would keep every score.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=grouped)


def _capped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float, dropout: float) -> Tensor:
    scores = q.unflatten(1, (k.shape[1], -1)) @ k[:, :, None].mT
    weights = (torch.tanh(scores.float() * (scale / softcap)) * softcap + mask).softmax(-1)
    return (F.dropout(weights, dropout).to(v.dtype) @ v[:, :, None]).flatten(1, 2)


def _plan(
    tree: Tree, window: int | None, always_mask: bool, device: torch.device, dtype: torch.dtype
) -> tuple[list[int], list[_Segment]]:
    """The sizes of the pieces that keys are cut into, and the segments that queries are cut into."""
    end, positions = tree.end.tolist(), tree.positions.tolist()
    after_leaves = [token + 1 for token, stop in enumerate(end) if stop == token + 1]
    spans = []
    for start, stop in pairwise([0, *after_leaves]):
        is_root = start == 0 or positions[start] == 0
        is_causal = is_root and not always_mask and (window is None or stop - start <= window)
        cuts = [start] if is_causal else range(start, stop, MASKED_ROWS)
        spans += [(*span, is_causal) for span in pairwise([*cuts, stop])]

    # The tokens of a piece share their `end`, so a later segment sees all of them or none.
    forks = (token for token in range(1, len(end)) if end[token] != end[token - 1])
    bounds = sorted({0, *forks, *(stop for _, stop, _ in spans)})
    segments: list[_Segment] = []
    path: list[int] = []
    upcoming = 0
    for start, stop, is_causal in spans:
        path = [piece for piece in path if end[bounds[piece]] > start]
        while bounds[upcoming] < stop:
            path.append(upcoming)
            upcoming += 1
        seen = [
            piece for piece in path if window is None or positions[start] - positions[bounds[piece + 1] - 1] < window
        ]
        keys = sum(bounds[piece + 1] - bounds[piece] for piece in seen)
        mask = None if is_causal else _band(stop - start, keys, window, device, dtype)
        segments.append(_Segment(stop - start, seen, mask))
    return [stop - start for start, stop in pairwise(bounds)], segments


def _band(rows: int, keys: int, window: int | None, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The additive mask of the last `rows` of `keys` consecutive positions."""
    visible = torch.ones(rows, keys, dtype=torch.bool, device=device).tril(keys - rows)
    if window is not None:
        visible = visible.triu(keys - rows - window + 1)
    # CUDA's SDPA copies, at every call, a mask whose rows are not aligned.
    mask = torch.zeros(rows, keys + -keys % 16, dtype=dtype, device=device)[:, :keys]
    return mask.masked_fill_(~visible, -torch.inf)
