"""Tree attention beside plain PyTorch on the same inputs, for `doctor` and the benchmarks."""

import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.core.pack import Pack, build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner_kernels.attention.backends import tree_attention
from runner_kernels.attention.tree import Tree
from runner_kernels.checks import Case, Sizes

TARGET_SHARE = 0.2  # of a pack's tokens, as in question answering over a passage


def pairs_pack(sizes: Sizes) -> Pack:
    """Two prompts with two completions each, about `sizes.tokens` in all."""
    rng = random.Random(0)

    def ids(share: float) -> list[int]:
        return [rng.randrange(sizes.vocabulary) for _ in range(round(sizes.tokens * share))]

    def branches() -> list[Branch]:
        return [Branch("chosen", ids(TARGET_SHARE * 0.3)), Branch("rejected", ids(TARGET_SHARE * 0.2))]

    return build_pack([Row(Prompt(ids((1 - TARGET_SHARE) * share)), branches()) for share in (0.4, 0.6)])


def attention_case(sizes: Sizes, device: torch.device, dtype: torch.dtype, backend: str) -> Case:
    """Beside one SDPA call with the whole T x T mask."""
    pack = pairs_pack(sizes)
    tree, tokens = Tree(torch.from_numpy(pack.end), torch.from_numpy(pack.positions)), torch.arange(len(pack))
    q, k, v = (
        torch.randn(1, len(tree), heads, sizes.head_width, device=device, dtype=dtype).transpose(1, 2).requires_grad_()
        for heads in (sizes.heads, sizes.key_heads, sizes.key_heads)
    )
    mask, scale = tree.visible(tokens, tokens, None).to(device), sizes.head_width**-0.5

    def masked() -> Tensor:
        keys, values = (x.repeat_interleave(sizes.heads // sizes.key_heads, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, keys, values, mask).transpose(1, 2)

    return Case(partial(tree_attention, q, k, v, tree, scale=scale, backend=backend), masked, (q, k, v))
