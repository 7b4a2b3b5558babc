"""Quantizes a weight to 4 bits in pieces, with the result that one call of bitsandbytes would give."""

import torch
from torch import Tensor


def quantize_blocks(
    weight: Tensor, kind: str, block: int, piece_size: int, work_device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """Return the weight's codes, two to a byte, and the fp32 scale of each `block` elements. Both are flat.

    About `piece_size` elements at a time visit `work_device`, and the results are on the weight's own device. The
    pieces also bound the temporary tensors, which on a CPU are eight times as large as their 16-bit input.
    """
    from bitsandbytes.functional import quantize_4bit

    values = weight.reshape(-1)
    codes = values.new_empty(-(-len(values) // 2), dtype=torch.uint8)
    scales = values.new_empty(-(-len(values) // block), dtype=torch.float32)

    blocks = max(piece_size // block, 1)
    pieces = zip(values.split(blocks * block), codes.split(blocks * block // 2), scales.split(blocks), strict=True)
    for piece, its_codes, its_scales in pieces:
        packed, state = quantize_4bit(piece.to(work_device or weight.device), blocksize=block, quant_type=kind)
        its_codes.copy_(packed.view(-1))
        its_scales.copy_(state.absmax)
    return codes, scales
