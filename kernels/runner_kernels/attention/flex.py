"""Tree attention as compiled FlexAttention, for CUDA."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from runner_kernels.attention.gpus import kernel_options
from runner_kernels.attention.tree import Tree, first_visible

BLOCK = 128
SHORTEST_BUCKET = 512
# Each bucket compiles with and without gradients. Past the default limit of 8, calls would fail.
_COMPILED_VARIANTS = 128


def bucket(length: int) -> int:
    """The next power of two. Padding is cheap, since each block of it attends only to itself."""
    return max(SHORTEST_BUCKET, 1 << (length - 1).bit_length())


def flex_tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tree: Tree,
    scale: float,
    window: int | None,
    softcap: float | None,
    chunk: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    mask, tokens = tree.plan(block_mask, window, q.device, chunk), len(tree)
    options = kernel_options(_capability(q.device), max(q.shape[-1], v.shape[-1]), q.dtype)
    q, k, v = (_padded(x, bucket(tokens)) for x in (q, k, v))
    settings: Any = torch.compiler.config  # torch 2.11's `compile` takes no such limit
    with settings.patch(recompile_limit=_COMPILED_VARIANTS), torch.autocast(q.device.type, enabled=False):
        out, extra = _compiled()(q, k, v, mask, scale, softcap, sinks is not None, options)
    out = out[:, :, :tokens]
    if sinks is not None:  # a sink takes its share of each row's weight
        out = out * torch.sigmoid(extra.lse[:, :, :tokens] - sinks[:, None])[..., None].to(out.dtype)
    # A copy, so that later layers do not keep the padding alive.
    return out.transpose(1, 2).contiguous()


def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def _padded(x: Tensor, length: int) -> Tensor:
    """With the same strides whatever x has, since other strides would compile again."""
    padded = x.new_zeros(*x.shape[:2], length, x.shape[3])
    padded[:, :, : x.shape[2]] = x
    return padded


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask,
    scale: float,
    softcap: float | None,
    with_lse: bool,
    options: Any,
) -> Any:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert softcap is not None
        return softcap * torch.tanh(score / softcap)

    score_mod, grouped = None if softcap is None else capped, q.shape[1] != k.shape[1]
    wanted = AuxRequest(lse=with_lse)
    return flex_attention(
        q, k, v, score_mod, mask, scale=scale, enable_gqa=grouped, kernel_options=options, return_aux=wanted
    )


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(_attend, dynamic=False, fullgraph=True)


def block_mask(tree: Tree, window: int | None, device: torch.device, chunk: int | None = None) -> BlockMask:
    """Decides each pair of blocks from the extremes of `end` and `positions` within them."""
    tree = tree.padded(bucket(len(tree)))
    lowest = first_visible(tree.positions, window, chunk)
    ends, depths, lows = (x.view(-1, BLOCK) for x in (tree.end, tree.positions, lowest))
    starts = torch.arange(len(ends)) * BLOCK
    row_starts, earlier = starts[:, None], starts < starts[:, None]
    if tree.read is not None:  # a block that nothing reads attends only to itself
        earlier &= torch.isin(torch.arange(len(ends)), tree.read // BLOCK)[:, None]
    some = earlier & (ends.amax(1) > row_starts) & (depths.amax(1) >= lows.amin(1)[:, None])
    full = earlier & (ends.amin(1) >= row_starts + BLOCK) & (depths.amin(1) >= lows.amax(1)[:, None])
    partial = (some & ~full) | (starts == row_starts)

    def upload(tensor: Tensor) -> Tensor:
        tensor = tensor.to(torch.int32).contiguous()
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return upload(chosen.sum(1)[None, None]), upload((~chosen).argsort(dim=1, stable=True)[None, None])

    # A window or a chunk is data, not a constant, so layers with and without one share their compiled code.
    end, positions, horizon = upload(tree.end), upload(tree.positions), upload(lowest)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < end[key]) & (positions[key] >= horizon[query])

    return BlockMask.from_kv_blocks(*listed(partial), *listed(full), BLOCK_SIZE=BLOCK, mask_mod=visible)
