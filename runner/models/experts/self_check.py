"""Decides whether experts run on the Triton kernels, which are first compared with plain PyTorch on the device.

The check runs in a model's first pass. Only then are the device and autocast's dtype known for every use of a model,
be it a sharded policy, a teacher, or a model that TRL runs.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from runner_kernels.checks import self_check
from runner_kernels.dispatch import matmul_dtype, runs_triton
from runner_kernels.grouped import Stack
from runner_kernels.grouped_products import has_torch_kernel, suits_triton

log = logging.getLogger(__name__)

BEFORE_AMPERE = "Triton uses tensor cores only on Ampere GPUs and later"

# Not a context variable, since autograd recomputes a layer on a thread of its own.
_is_allowed = True


@contextmanager
def allowing_triton(is_allowed: bool) -> Iterator[None]:
    """Allow or forbid the Triton kernels within the block, for the experts of every model in this process."""
    global _is_allowed
    before, _is_allowed = _is_allowed, is_allowed
    try:
        yield
    finally:
        _is_allowed = before


def uses_triton(rows: Tensor, stack: Stack) -> bool:
    """True if the product of these rows with this stack needs the Triton kernels, and they are allowed and work."""
    is_installed = runs_triton(rows)
    if not _is_allowed or not (rows.is_cuda or is_installed):
        return False
    dtype = matmul_dtype(rows)
    if stack.quantization is not None:
        return _is_usable("experts_4bit", rows.device, dtype, is_installed)
    if has_torch_kernel(rows.device, dtype, stack.weight.shape):
        return False
    return _is_usable("experts", rows.device, dtype, is_installed)


def forget_self_checks() -> None:
    """Have the next pass check the kernels again, so that each run of a process has the outcome in its own log."""
    _is_usable.cache_clear()


@cache
def _is_usable(kernel: str, device: torch.device, dtype: torch.dtype, is_installed: bool) -> bool:
    """True if the kernel can run on this device and agrees with its reference. Otherwise log why not."""
    reason: str | None
    if not is_installed:
        reason = "Triton is not installed"
    elif not suits_triton(device):
        reason = BEFORE_AMPERE
    else:
        reason = _check_apart_from_the_pass(kernel, device, dtype)
    if reason is not None:
        log.warning("The %s kernel is off, so the experts take PyTorch's slower path: %s", kernel, reason)
    return reason is None


def _check_apart_from_the_pass(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return the kernel's `self_check`, unaffected by the modes of the pass that it interrupts."""
    # Gradient checkpointing would take the check's saved tensors for the layer's, and miss them when it recomputes.
    own_saved_tensors = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False), own_saved_tensors:
        return self_check(kernel, device, dtype)
