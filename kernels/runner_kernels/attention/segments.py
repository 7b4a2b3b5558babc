"""Tree attention as one SDPA call per stretch of a path. It runs on any device."""

from bisect import bisect_left
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from runner_kernels.attention.tree import Tree, first_visible, softmax_with_sinks

# SDPA computes all that a mask covers, so masked stretches are kept short.
MASKED_ROWS = 256
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class _Segment:
    rows: int
    pieces: list[int]  # its keys: its ancestors, then itself. Empty if nothing reads it
    mask: Tensor | None  # None: plain causal


def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
    chunk: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    value_width, sink_key = v.shape[-1], None
    if softcap is None:
        if sinks is not None:
            q, sink_key = _sinks_as_a_key(q, k, sinks.float() / scale)
        # With unequal widths, SDPA falls to the kernel that keeps every score.
        width = max(q.shape[-1], value_width)
        q, k, v = (x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in (q, k, v))
    first_keys = [] if sink_key is None else [F.pad(sink_key, (0, k.shape[-1] - sink_key.shape[-1]))]
    first_values = [torch.zeros_like(key) for key in first_keys]
    sizes, segments = tree.plan(_plan, window, chunk, softcap is not None, len(first_keys), q.device, q.dtype)
    # One split has one gradient buffer, where each slice would have a zero-filled one of its own.
    queries = q.transpose(1, 2).split([segment.rows for segment in segments], 1)
    key_pieces, value_pieces = k.split(sizes, 2), v.split(sizes, 2)
    outputs = []
    # cuDNN, which an H100 prefers, would plan anew for each segment's shape.
    with sdpa_kernel(_WITHOUT_CUDNN) if q.is_cuda else nullcontext():
        for segment, rows in zip(segments, queries, strict=True):
            if not segment.pieces:
                outputs.append(rows.new_zeros(*rows.shape[:3], value_width))
                continue
            keys = _join(first_keys + [key_pieces[index] for index in segment.pieces])
            values = _join(first_values + [value_pieces[index] for index in segment.pieces])
            inputs = (rows.transpose(1, 2), keys, values, segment.mask, scale, dropout)
            out = (
                _sdpa(*inputs) if softcap is None else checkpoint(_capped, *inputs, softcap, sinks, use_reentrant=False)
            )
            outputs.append(out.transpose(1, 2)[..., :value_width])
    return torch.cat(outputs, 1)


def _sinks_as_a_key(q: Tensor, k: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Queries that carry their head's sink in further columns, and the one key that reads those.

    SDPA's fused kernels then take sinks, and give their gradient. A second column holds what 16 bits round away.
    """
    high = sinks[None, :, None, None].expand(*q.shape[:3], 1)
    low = (high - high.to(q.dtype)).detach()
    width = q.shape[-1]
    q = F.pad(torch.cat([q, high.to(q.dtype), low.to(q.dtype)], -1), (0, -(width + 2) % 8))
    return q, F.pad(k.new_ones(1, k.shape[1], 1, 2), (width, 0))


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
    if mask is None and k.shape[2] > q.shape[2]:  # the causal kernel pairs rows with keys, so the sink needs a row
        return _sdpa(F.pad(q, (0, 0, 1, 0)), k, v, None, scale, dropout)[:, :, 1:]
    grouped = q.shape[1] != k.shape[1]
    if grouped and q.is_cuda and not can_use_flash_attention(SDPAParams(q, k, v, mask, dropout, mask is None, True)):
        # CUDA's other fused kernel, the only one on a T4, lacks grouped queries. The fallback would keep every score.
        k, v, grouped = *(x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v)), False
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=grouped)


def _capped(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, dropout: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    scores = q.unflatten(1, (k.shape[1], -1)) @ k[:, :, None].mT
    scores = torch.tanh(scores.float() * (scale / softcap)) * softcap + mask
    weights = softmax_with_sinks(scores, None if sinks is None else sinks.view(k.shape[1], -1, 1, 1))
    return (F.dropout(weights, dropout).to(v.dtype) @ v[:, :, None]).flatten(1, 2)


def _plan(
    tree: Tree,
    window: int | None,
    chunk: int | None,
    always_mask: bool,
    sink_keys: int,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[list[int], list[_Segment]]:
    """The sizes of the pieces that keys are cut into, and the segments that queries are cut into."""
    end, positions = tree.end.tolist(), tree.positions.tolist()
    after_leaves = [token + 1 for token, stop in enumerate(end) if stop == token + 1]
    # A chunk's first token sees nothing before it, and so is a root.
    roots = {0, *(first_visible(tree.positions, None, chunk) == tree.positions).nonzero()[:, 0].tolist()}
    spans, unread = [], set()
    read = range(len(end) + 1) if tree.read is None else [*tree.read.tolist(), len(end)]
    for start, stop in pairwise(sorted({*roots, *after_leaves})):
        first_read = min(read[bisect_left(read, start)], stop)
        if first_read - start > stop - first_read:  # the rest then needs a mask, which repays only if it is short
            unread.add(start)
            spans.append((start, first_read, False))
            if (start := first_read) == stop:
                continue
        is_root = start in roots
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
        if start in unread:
            segments.append(_Segment(stop - start, [], None))
            continue
        lowest = first_visible(positions[start], window, chunk)
        seen = [piece for piece in path if positions[bounds[piece + 1] - 1] >= lowest]
        keys = sum(bounds[piece + 1] - bounds[piece] for piece in seen)
        mask = None if is_causal else _band(stop - start, keys, window, sink_keys, device, dtype)
        segments.append(_Segment(stop - start, seen, mask))
    return [stop - start for start, stop in pairwise(bounds)], segments


def _band(rows: int, keys: int, window: int | None, sink_keys: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The additive mask of the last `rows` of `keys` consecutive positions, after `sink_keys` that all see."""
    keys += sink_keys
    visible = torch.ones(rows, keys, dtype=torch.bool, device=device).tril(keys - rows)
    if window is not None:
        visible = visible.triu(keys - rows - window + 1)
        visible[:, :sink_keys] = True
    # CUDA's SDPA copies, at every call, a mask whose rows are not aligned.
    mask = torch.zeros(rows, keys + -keys % 16, dtype=dtype, device=device)[:, :keys]
    return mask.masked_fill_(~visible, -torch.inf)
