"""Tree attention as one SDPA call for each segment of a path. It runs on any device.

Queries are cut into segments, each of which lies on one path. Keys are cut into pieces, so that a segment's keys are
whole pieces: those of its ancestors, and then its own.
"""

from bisect import bisect_left
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from runner_kernels.attention.tree import Tree, first_visible, softmax_with_sinks

# SDPA computes every score that a mask covers, so masked segments are kept short.
MAX_MASKED_ROWS = 256


@dataclass(frozen=True)
class _Span:
    """Consecutive tokens on one path, which become a segment."""

    start: int
    stop: int
    is_read: bool = True
    is_causal: bool = False  # it starts at a root, and SDPA's own causal mask is right for it


@dataclass(frozen=True)
class _Segment:
    """The queries, keys and mask of one SDPA call."""

    rows: int
    pieces: list[int]  # the indices of its keys' pieces; empty if nothing reads it
    mask: Tensor | None  # None means plain causal attention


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
    """Compute `tree_attention` segment by segment."""
    value_width = v.shape[-1]
    sink_keys = []  # one key that every token sees, or none
    if softcap is None:
        if sinks is not None:
            q, sink_key = _encode_sinks_as_key(q, k, sinks.float() / scale)
            sink_keys.append(sink_key)
        # With unequal widths, SDPA falls back on the kernel that keeps every score.
        width = max(q.shape[-1], value_width)
        q, k, v, *sink_keys = (_pad_width(x, width) for x in (q, k, v, *sink_keys))
    sink_values = [torch.zeros_like(key) for key in sink_keys]

    piece_sizes, segments = tree.plan(_plan, window, chunk, softcap is not None, len(sink_keys), q.device, q.dtype)
    # One split has one gradient buffer, where each slice would have a zero-filled one of its own.
    queries = q.transpose(1, 2).split([segment.rows for segment in segments], 1)
    key_pieces, value_pieces = k.split(piece_sizes, 2), v.split(piece_sizes, 2)
    outputs = []
    with _without_cudnn(q.device):
        for segment, rows in zip(segments, queries, strict=True):
            if not segment.pieces:
                outputs.append(rows.new_zeros(*rows.shape[:3], value_width))
                continue
            keys = _concat_tokens(sink_keys + [key_pieces[index] for index in segment.pieces])
            values = _concat_tokens(sink_values + [value_pieces[index] for index in segment.pieces])
            inputs = (rows.transpose(1, 2), keys, values, segment.mask, scale, dropout)
            if softcap is None:
                out = _sdpa(*inputs)
            else:
                out = checkpoint(_softcapped_attention, *inputs, softcap, sinks, use_reentrant=False)
            outputs.append(out.transpose(1, 2)[..., :value_width])
    return torch.cat(outputs, 1)


def _without_cudnn(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which SDPA does not use cuDNN.

    An H100 prefers cuDNN, which would plan anew for each segment's shape.
    """
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _encode_sinks_as_key(q: Tensor, k: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Return queries that carry their head's sink in further columns, and the one key that reads those columns.

    SDPA's fused kernels then take sinks, and give their gradient. A second column holds what 16 bits round away.
    """
    width = q.shape[-1]
    column = sinks[None, :, None, None].expand(*q.shape[:3], 1)
    remainder = (column - column.to(q.dtype)).detach()
    q = torch.cat([q, column.to(q.dtype), remainder.to(q.dtype)], -1)
    q = F.pad(q, (0, -q.shape[-1] % 8))  # the fused kernels need a multiple of 8
    key = F.pad(k.new_ones(1, k.shape[1], 1, 2), (width, 0))
    return q, key


def _pad_width(x: Tensor, width: int) -> Tensor:
    """Pad the last dimension with zeros, without a copy if it has that width already."""
    if x.shape[-1] == width:
        return x
    return F.pad(x, (0, width - x.shape[-1]))


def _concat_tokens(pieces: list[Tensor]) -> Tensor:
    """Concatenate along the tokens, without a copy if there is only one piece."""
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat(pieces, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
    """Call SDPA so that it takes one of its fused kernels. Without a mask, attention is causal."""
    is_causal = mask is None
    if is_causal and k.shape[2] > q.shape[2]:  # the causal kernel pairs rows with keys, so the sink needs a row
        return _sdpa(F.pad(q, (0, 0, 1, 0)), k, v, None, scale, dropout)[:, :, 1:]
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1 and q.is_cuda and not can_use_flash_attention(SDPAParams(q, k, v, mask, dropout, is_causal, True)):
        # CUDA's other fused kernel, the only one on a T4, lacks grouped queries. The fallback would keep every score.
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    is_grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped)


def _softcapped_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, dropout: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    """Compute attention with soft-capped scores in plain PyTorch, since SDPA cannot cap them."""
    key_heads = k.shape[1]
    scores = q.unflatten(1, (key_heads, -1)) @ k[:, :, None].mT
    scores = torch.tanh(scores.float() * (scale / softcap)) * softcap + mask
    if sinks is not None:
        sinks = sinks.view(key_heads, -1, 1, 1)
    weights = F.dropout(softmax_with_sinks(scores, sinks), dropout)
    return (weights.to(v.dtype) @ v[:, :, None]).flatten(1, 2)


def _plan(
    tree: Tree,
    window: int | None,
    chunk: int | None,
    always_mask: bool,
    sink_keys: int,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[list[int], list[_Segment]]:
    """Return the sizes of the pieces that keys are cut into, and the segments that queries are cut into."""
    end, positions = tree.end.tolist(), tree.positions.tolist()
    spans = _split_into_spans(tree, window, chunk, always_mask)
    # The tokens of a piece share their `end`, so a later segment sees all of them or none.
    forks = [token for token in range(1, len(end)) if end[token] != end[token - 1]]
    bounds = sorted({0, *forks, *(span.stop for span in spans)})
    piece_sizes = [stop - start for start, stop in pairwise(bounds)]

    segments = []
    path: list[int] = []  # the pieces from the root to the end of the current span
    next_piece = 0
    for span in spans:
        path = [piece for piece in path if end[bounds[piece]] > span.start]
        while bounds[next_piece] < span.stop:
            path.append(next_piece)
            next_piece += 1
        rows = span.stop - span.start
        if not span.is_read:
            segments.append(_Segment(rows, [], None))
            continue
        lowest = first_visible(positions[span.start], window, chunk)
        pieces = [piece for piece in path if positions[bounds[piece + 1] - 1] >= lowest]
        mask = None
        if not span.is_causal:
            keys = sum(piece_sizes[piece] for piece in pieces)
            mask = _band_mask(rows, keys, window, sink_keys, device, dtype)
        segments.append(_Segment(rows, pieces, mask))
    return piece_sizes, segments


def _split_into_spans(tree: Tree, window: int | None, chunk: int | None, always_mask: bool) -> list[_Span]:
    """Cut the tokens into spans: at each root and after each leaf, and further where a span needs a mask."""
    after_leaves = [token + 1 for token, end in enumerate(tree.end.tolist()) if end == token + 1]
    # A chunk's first token sees nothing before it, and so is a root.
    is_root = first_visible(tree.positions, None, chunk) == tree.positions
    roots = {0, *is_root.nonzero()[:, 0].tolist()}
    read = None
    if tree.read is not None:
        read = [*tree.read.tolist(), len(tree)]

    spans = []
    for start, stop in pairwise(sorted({*roots, *after_leaves})):
        if read is not None:
            first_read = min(read[bisect_left(read, start)], stop)
            # Skipping the unread tokens makes the rest need a mask, which pays only if the rest is the shorter part.
            if first_read - start > stop - first_read:
                spans.append(_Span(start, first_read, is_read=False))
                start = first_read
        if start == stop:
            continue
        fits_window = window is None or stop - start <= window
        if start in roots and fits_window and not always_mask:
            spans.append(_Span(start, stop, is_causal=True))
        else:
            cuts = [*range(start, stop, MAX_MASKED_ROWS), stop]
            spans += [_Span(first, last) for first, last in pairwise(cuts)]
    return spans


def _band_mask(
    rows: int, keys: int, window: int | None, sink_keys: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Return the additive causal mask, with any sliding window, for the last `rows` of `keys` positions.

    It begins with `sink_keys` further columns, which every row sees.
    """
    keys += sink_keys
    visible = torch.ones(rows, keys, dtype=torch.bool, device=device).tril(keys - rows)
    if window is not None:
        visible = visible.triu(keys - rows - window + 1)
        visible[:, :sink_keys] = True
    # CUDA's SDPA copies, at every call, a mask whose rows are not aligned.
    mask = torch.zeros(rows, keys + -keys % 16, dtype=dtype, device=device)[:, :keys]
    return mask.masked_fill_(~visible, -torch.inf)
