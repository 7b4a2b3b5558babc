"""Which path and which dtype a tensor gets."""

import importlib.util
import os
from functools import cache

import torch
from torch import Tensor


@cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def runs_triton(tensor: Tensor) -> bool:
    """True on CUDA, and on a CPU under Triton's interpreter, which is how the tests reach those paths."""
    return (tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1") and has_triton()


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which PyTorch would multiply this tensor here, autocast considered."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
