"""fp32 matrix products through oneDNN, which PyTorch offers on dense tensors only as convolutions.

A row-major matrix is a channels-last image one pixel high, so a product is a 1x1 convolution of two views.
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
    """True if this build of PyTorch has oneDNN."""
    return bool(torch.backends.mkldnn.is_available())


def beats_blas() -> bool:
    """True on an AMD CPU with AVX-512, which MKL leaves unused there. Nothing is timed, so that runs repeat."""
    cpu = torch.cpu.get_capabilities()
    is_amd = "AMD" in str(cpu.get("cpu_name", ""))
    return is_available() and bool(torch.backends.mkl.is_available()) and is_amd and bool(cpu.get("avx512_f"))


def set_enabled(enabled: bool) -> None:
    """Switch oneDNN matrix products on or off for the whole process, as the switches of `torch.backends` do.

    Switching on also limits oneDNN's caches, through environment variables that are not set yet.
    """
    global _enabled
    _enabled = enabled
    if enabled:
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", _CACHED_SHAPES)
        os.environ.setdefault("LRU_CACHE_CAPACITY", _CACHED_SHAPES)


def is_enabled() -> bool:
    """True if fp32 products on a CPU go to oneDNN."""
    return _enabled


def supports(tensor: Tensor) -> bool:
    """True if oneDNN is switched on and can take this tensor."""
    return _enabled and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    return _as_matrix(F.conv2d(_as_image(x), _as_filters(weight), bias, dilation=_DILATION))


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight`."""
    return _as_matrix(F.conv_transpose2d(_as_image(x), _as_filters(weight), dilation=_DILATION))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """Return `grad.T @ x`."""
    shape = (grad.shape[1], x.shape[1])
    return conv2d_weight(_as_image(x), (*shape, 1, 1), _as_image(grad), dilation=_DILATION).reshape(shape)


def _as_image(matrix: Tensor) -> Tensor:
    """View [rows, columns] as a channels-last image of [1, columns, 1, rows]."""
    return matrix.contiguous().view(1, 1, matrix.shape[0], -1).permute(0, 3, 1, 2)


def _as_filters(weight: Tensor) -> Tensor:
    """View [outputs, inputs] as channels-last filters of [outputs, inputs, 1, 1]."""
    return weight.contiguous().view(-1, 1, 1, weight.shape[-1]).permute(0, 3, 1, 2)


def _as_matrix(image: Tensor) -> Tensor:
    """Convert a channels-last image of [1, columns, 1, rows] back to a contiguous [rows, columns]."""
    return image.permute(0, 2, 3, 1).reshape(image.shape[3], image.shape[1]).contiguous()
