"""Puts `runner_kernels.rope` into attention layers through transformers' kernel registration."""

import importlib
import inspect
import logging
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from runner.models.subclass import original_class
from runner_kernels.rope import rope, rope_reference

_FUNCTION = "apply_rotary_pos_emb"
_REGISTERED_AS = "rotary_pos_emb"


class FusedRotary(nn.Module):
    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
        if unsqueeze_dim == 2:  # tokens come before heads
            q, k = self.forward(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
            return q.transpose(1, 2), k.transpose(1, 2)
        return rope(q, cos, sin), rope(k, cos, sin)


class _Repository:
    """What `kernels` asks of a source of layers. Nothing is downloaded."""

    layer_name = FusedRotary.__name__

    def load(self) -> type[nn.Module]:
        return FusedRotary


@cache
def _has_replaceable_rotation(cls: Any) -> bool:
    """Models register different rotations under one name, so this one is tried against the kernel's."""
    function = getattr(sys.modules.get(cls.__module__), _FUNCTION, None)
    if function is None or getattr(function, "kernel_layer_name", None) != _REGISTERED_AS:
        return False
    if _FUNCTION not in inspect.unwrap(cls.forward).__code__.co_names:
        return False
    if list(inspect.signature(function.forward).parameters) != ["q", "k", "cos", "sin", "unsqueeze_dim"]:
        return False
    x, cos, sin = torch.randn(3, 1, 3, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        return torch.allclose(function(x[None], x[None], cos, sin)[0], rope_reference(x[None], cos, sin), atol=1e-5)
    except RuntimeError:  # it takes tables of another shape
        return False


def rotary_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _has_replaceable_rotation(original_class(module))]


def fuse_rotary(model: nn.Module, device: torch.device) -> None:
    kernels = importlib.import_module("kernels")  # transformers' dependency, which the folder kernels/ hides from mypy
    # It warns of every layer that has no entry in the mapping, such as an attention layer's norms.
    logger = logging.getLogger(kernels.__name__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with kernels.use_kernel_mapping({_REGISTERED_AS: {device.type: _Repository()}}, inherit_mapping=False):
            for layer in rotary_layers(model):
                kernels.kernelize(layer, mode=kernels.Mode.TRAINING, device=device.type)
    finally:
        logger.setLevel(level)
