"""Decides which implementation of a kernel a tensor gets, and in which dtype."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

# Up to this many elements, a call from Python takes longer than its arithmetic on a CPU.
_OVERHEAD_BOUND_ELEMENTS = 1 << 15

_is_decoding = ContextVar("is_decoding", default=False)


@cache
def has_triton() -> bool:
    """True if Triton is installed."""
    return importlib.util.find_spec("triton") is not None


def runs_triton(tensor: Tensor) -> bool:
    """True if this tensor goes to the Triton kernels: Triton is installed, and the tensor is on CUDA.

    A CPU tensor does so too under Triton's interpreter, which is how the tests reach those kernels.
    """
    return (tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1") and has_triton()


@contextmanager
def decoding() -> Iterator[None]:
    """Switch gradients off, and allow shortcuts that round differently from training.

    Outside it, a reference pass must equal the policy's to the last bit.
    """
    token = _is_decoding.set(True)
    try:
        with torch.no_grad():
            yield
    finally:
        _is_decoding.reset(token)


def is_overhead_bound(tensor: Tensor) -> bool:
    """True for a small tensor while decoding on a CPU, where the fewest calls from Python are the fastest."""
    is_small = tensor.numel() <= _OVERHEAD_BOUND_ELEMENTS
    return _is_decoding.get() and tensor.is_cpu and is_small and not runs_triton(tensor)


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which PyTorch would multiply this tensor here: autocast's, or else its own."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return the tensor in `dtype`, or None if it is None, as a bias may be."""
    if tensor is None:
        return None
    return tensor.to(dtype)
