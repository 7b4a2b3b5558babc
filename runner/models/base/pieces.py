"""Says where, and in what pieces, a model's weights are dequantized and quantized."""

import ctypes
import sys
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

# A piece's temporary tensors are up to eight times its size, and so stay within an eighth of the largest weight.
PIECES_OF_LARGEST = 64
SMALLEST_PIECE = 1 << 14  # elements


@dataclass(frozen=True)
class Pieces:
    """How many elements of a weight are converted at a time, and on which device."""

    size: int
    device: torch.device | None  # None: on the device that holds the weight

    @classmethod
    def for_model(cls, tensors: Iterable[Tensor], device: torch.device | None) -> "Pieces":
        """Return the pieces for a model with these tensors. Its smaller weights are done whole, which is faster."""
        largest = max((tensor.numel() for tensor in tensors), default=0)
        return cls(max(largest // PIECES_OF_LARGEST, SMALLEST_PIECE), device)

    def rows(self, count: int, width: int) -> list[slice]:
        """Return the rows of each piece of a matrix that has `count` rows of `width` elements."""
        step = max(self.size // width, 1)
        return [slice(start, start + step) for start in range(0, count, step)]


def release_freed_memory() -> None:
    """Make glibc's malloc give the host memory that has been freed back to the system.

    A converted weight leaves a hole between the ones that stay, which the next seldom fits. The holes would stay
    resident, and add up to several times the quantized model.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
