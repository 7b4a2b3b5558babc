"""Attention over a forest of token sequences that is laid out depth-first in one row."""

from torch import Tensor

from runner_kernels import native, onednn
from runner_kernels.attention.blocks import block_attention
from runner_kernels.attention.flex import flex_tree_attention
from runner_kernels.attention.segments import segment_attention
from runner_kernels.attention.tiles import WIDEST_HEAD, tile_attention
from runner_kernels.attention.tree import Tree, attention_reference
from runner_kernels.dispatch import matmul_dtype

__all__ = ["Tree", "attention_reference", "tree_attention"]

# With fewer keys a token, SDPA's one fused call beats faster products.
SHALLOWEST_FOR_BLOCKS = 128


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    backend: str = "sdpa",
    chunk: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q is [1, heads, T, width], and k and v may have fewer heads. The result is [1, T, heads, width].

    With a window, a token sees only ancestors that are less than `window` positions behind it, and with a
    chunk only those in its own run of `chunk` positions. `sinks` holds one more score for each head, with no value.
    """
    if backend not in ("sdpa", "flex"):
        raise ValueError(f"backend is sdpa or flex, not {backend!r}")
    if len(q) != 1 or not q.shape[2] == k.shape[2] == len(tree):
        raise ValueError(f"Expected one row of {len(tree)} tokens, got q {tuple(q.shape)} and k {tuple(k.shape)}")
    if window is not None and chunk is not None:
        raise ValueError("Attention has a window or a chunk, not both")
    q, k, v = (x.to(matmul_dtype(v)) for x in (q, k, v))
    window, chunk = (None if reach is None or reach >= tree.depth else reach for reach in (window, chunk))
    if backend == "flex":
        if dropout:
            raise ValueError("FlexAttention has no dropout; use the sdpa backend")
        return flex_tree_attention(q, k, v, tree, scale, window, softcap, chunk, sinks)
    is_plain = softcap is None and sinks is None and not dropout
    if native.takes(q, k, v) and is_plain and max(q.shape[-1], v.shape[-1]) <= WIDEST_HEAD:
        return tile_attention(q, k, v, tree, scale, window, chunk)
    if onednn.takes(q) and is_plain and tree.mean_depth >= SHALLOWEST_FOR_BLOCKS:
        return block_attention(q, k, v, tree, scale, window, chunk)
    return segment_attention(q, k, v, tree, scale, window, softcap, dropout, chunk, sinks)
