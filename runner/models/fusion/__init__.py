"""Puts the kernels of `runner_kernels` into a loaded model."""

from dataclasses import dataclass

import torch
from torch import nn

from runner.config.kernels import KernelsConfig


@dataclass(frozen=True)
class Applied:
    summary: str
    fused_head: bool


def apply_kernels(
    model: nn.Module,
    config: KernelsConfig,
    *,
    device: torch.device,
    dtype: torch.dtype,
    per_module_weights: bool = False,
) -> Applied:
    return Applied("Kernels on: none", fused_head=False)
