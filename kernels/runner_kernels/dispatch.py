"""Which path and which dtype a tensor gets."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

_is_decoding = ContextVar("is_decoding", default=False)


@cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def runs_triton(tensor: Tensor) -> bool:
    """True on CUDA, and on a CPU under Triton's interpreter, which is how the tests reach those paths."""
    return (tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1") and has_triton()


@contextmanager
def decoding() -> Iterator[None]:
    """Allows shortcuts that round differently. Outside it, a reference pass must equal the policy's to the last bit."""
    token = _is_decoding.set(True)
    try:
        with torch.no_grad():
            yield
    finally:
        _is_decoding.reset(token)


def is_bound_by_calls(tensor: Tensor) -> bool:
    """As in decoding on a CPU, where a call from Python takes longer than its arithmetic."""
    return _is_decoding.get() and tensor.is_cpu and tensor.numel() <= 1 << 15 and not runs_triton(tensor)


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which PyTorch would multiply this tensor here, autocast considered."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
