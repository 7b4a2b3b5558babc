"""Tree attention as compiled FlexAttention, for CUDA."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from runner_kernels.attention.tree import Tree

BLOCK = 128
SHORTEST_BUCKET = 512
# Each bucket compiles with and without gradients. Past the default limit of 8, calls would run uncompiled.
_COMPILED_VARIANTS = 128


def bucket(length: int) -> int:
    """The next power of two. Padding is cheap, since each block of it attends only to itself."""
    return max(SHORTEST_BUCKET, 1 << (length - 1).bit_length())


def flex_tree_attention(
    q: Tensor, k: Tensor, v: Tensor, tree: Tree, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    mask = tree.plan(block_mask, window, q.device)
    q, k, v = (F.pad(x, (0, 0, 0, bucket(len(tree)) - len(tree))).contiguous() for x in (q, k, v))
    # A copy, so that later layers do not keep the padding alive.
    return _compiled()(q, k, v, mask, scale, softcap)[:, :, : len(tree)].transpose(1, 2).contiguous()


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float, softcap: float | None) -> Any:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert softcap is not None
        return softcap * torch.tanh(score / softcap)

    score_mod = None if softcap is None else capped
    return flex_attention(q, k, v, score_mod, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


@cache
def _compiled() -> Callable[..., Tensor]:
    settings: dict[str, Any] = {"dynamic": False, "fullgraph": True, "recompile_limit": _COMPILED_VARIANTS}
    return torch.compile(_attend, **settings)


def block_mask(tree: Tree, window: int | None, device: torch.device) -> BlockMask:
    """Decides each pair of blocks from the extremes of `end` and `positions` within them."""
    tree = tree.padded(bucket(len(tree)))
    reach = len(tree) if window is None else window
    ends, depths = tree.end.view(-1, BLOCK), tree.positions.view(-1, BLOCK)
    starts = torch.arange(len(ends)) * BLOCK
    row_starts, earlier = starts[:, None], starts < starts[:, None]
    some = earlier & (ends.amax(1) > row_starts) & (depths.amin(1)[:, None] - depths.amax(1) < reach)
    full = earlier & (ends.amin(1) >= row_starts + BLOCK) & (depths.amax(1)[:, None] - depths.amin(1) < reach)
    partial = (some & ~full) | (starts == row_starts)

    def upload(tensor: Tensor) -> Tensor:
        tensor = tensor.to(torch.int32).contiguous()
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return upload(chosen.sum(1)[None, None]), upload((~chosen).argsort(dim=1, stable=True)[None, None])

    # The window is data, not a constant, so layers with and without one share their compiled code.
    end, positions, horizon = upload(tree.end), upload(tree.positions), upload(tree.positions - reach)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < end[key]) & (positions[key] > horizon[query])

    return BlockMask.from_kv_blocks(*listed(partial), *listed(full), BLOCK_SIZE=BLOCK, mask_mod=visible)
