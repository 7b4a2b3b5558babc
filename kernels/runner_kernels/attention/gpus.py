"""Where FlexAttention is worth using, and the block sizes with which it fits a GPU's shared memory."""

import torch

Capability = tuple[int, int]

# Inductor has no tuned kernel for wider heads, and SDPA's memory-efficient one takes any width.
WIDEST_HEAD = 256
# The data-centre GPUs have 163 or 227 KiB of shared memory a block. Others have 99 KiB, and a T4 has 64.
_ROOMY = ((8, 0), (9, 0), (10, 0), (10, 3))


def prefers_flex(capability: Capability) -> bool:
    """Before Ampere, Triton uses no tensor cores, and SDPA does."""
    return capability >= (8, 0)


def kernel_options(capability: Capability | None, width: int, dtype: torch.dtype) -> dict[str, int] | None:
    """None where Inductor's own choice fits. It takes every GPU from sm_80 to sm_89 for an A100."""
    row_bytes = (1 << (width - 1).bit_length()) * dtype.itemsize
    if capability is None or capability in _ROOMY or row_bytes < 256:
        return None
    rows, keys = (64, 64) if row_bytes == 256 else (32, 32) if row_bytes == 512 else (16, 16)
    backward = {f"bwd_BLOCK_{name}": keys for name in ("M1", "N1", "M2", "N2")} if dtype.itemsize == 2 else {}
    return {"fwd_BLOCK_M": rows, "fwd_BLOCK_N": keys, "fwd_num_warps": 4, "num_stages": 2, **backward}
