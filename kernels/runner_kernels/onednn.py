"""fp32 matrix products through oneDNN, which PyTorch offers on dense tensors only as convolutions.

A row-major matrix is a channels-last image one pixel high, so a product is a 1x1 convolution of two views.
With `groups`, the columns of each matrix and the rows of `weight` are that many independent products.
"""

import os

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

# Dilation does nothing to a 1x1 filter, but without it a single-threaded PyTorch does not call oneDNN.
_DILATION = (2, 1)
# Each shape's generated code takes about 0.25 MB and pack lengths vary, so the default of 1024 is wasteful.
_CACHED_SHAPES = "384"

_enabled = False


def is_available() -> bool:
    return bool(torch.backends.mkldnn.is_available())


def beats_blas() -> bool:
    """Whether this is an AMD CPU with AVX-512, which MKL leaves unused there. Never timed, so runs repeat."""
    cpu = torch.cpu.get_capabilities()
    is_amd = "AMD" in str(cpu.get("cpu_name", ""))
    return is_available() and bool(torch.backends.mkl.is_available()) and is_amd and bool(cpu.get("avx512_f"))


def set_enabled(enabled: bool) -> None:
    """Choose for the whole process, as the switches of `torch.backends` do."""
    global _enabled
    _enabled = enabled
    if enabled:
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", _CACHED_SHAPES)
        os.environ.setdefault("LRU_CACHE_CAPACITY", _CACHED_SHAPES)


def takes(tensor: Tensor) -> bool:
    return _enabled and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1) -> Tensor:
    """x @ weight.T + bias"""
    return _matrix(F.conv2d(_image(x), _filters(weight), bias, dilation=_DILATION, groups=groups))


def matmul(x: Tensor, weight: Tensor, groups: int = 1) -> Tensor:
    """x @ weight"""
    return _matrix(F.conv_transpose2d(_image(x), _filters(weight), dilation=_DILATION, groups=groups))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """grad.T @ x"""
    shape = (grad.shape[1], x.shape[1])
    return conv2d_weight(_image(x), (*shape, 1, 1), _image(grad), dilation=_DILATION).reshape(shape)


def _image(matrix: Tensor) -> Tensor:
    return matrix.contiguous().view(1, 1, matrix.shape[0], -1).permute(0, 3, 1, 2)


def _filters(weight: Tensor) -> Tensor:
    return weight.contiguous().view(-1, 1, 1, weight.shape[-1]).permute(0, 3, 1, 2)


def _matrix(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).reshape(image.shape[3], image.shape[1]).contiguous()
