"""Puts the kernels of `runner_kernels` into a loaded model."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner.core.errors import Refusal
from runner.models.fusion import blocks, linear
from runner.specs.engines import KernelsSpec
from runner_kernels import native, onednn
from runner_kernels.checks import self_check
from runner_kernels.dispatch import has_triton

log = logging.getLogger(__name__)

# Without Triton these would be several CUDA launches each, like the code they replace.
_ELEMENTWISE = ("swiglu", "rms_norm", "rope")
# These serve the other kernels, and are checked through the cases that have all of their operations.
_LIBRARIES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "onednn": (onednn, ("lora",)),
    "native": (native, ("attention", "lora", "swiglu", "rms_norm", "rope")),
}


@dataclass(frozen=True)
class AppliedKernels:
    """Which kernels a model runs with, and why the others are off."""

    on: tuple[str, ...]
    off: dict[str, str]  # with the reason for each

    @property
    def fused_head(self) -> bool:
        """True if the head's kernel is on."""
        return "head" in self.on

    @property
    def summary(self) -> str:
        """Return a line for the log, with the kernels that are off grouped by their reason."""
        by_reason: dict[str, list[str]] = {}
        for kernel, reason in self.off.items():
            by_reason.setdefault(reason, []).append(kernel)
        text = f"Kernels on: {', '.join(self.on) or 'none'}."
        if by_reason:
            off = "; ".join(f"{', '.join(kernels)} ({reason})" for reason, kernels in by_reason.items())
            text += f" Off: {off}."
        return text


def apply_kernels(
    model: nn.Module,
    spec: KernelsSpec,
    *,
    device: torch.device,
    dtype: torch.dtype,
    per_module_weights: bool = False,
) -> AppliedKernels:
    """Switch `model` to each kernel of `spec` that applies and passes its self-check, and return which are on and off.

    Refuse a required kernel that cannot be used. Call it before the model is wrapped or sharded. It reads no weights,
    and switches `_LIBRARIES` on or off for the whole process. `per_module_weights` says that a module's weights exist
    only while it is called, as under ZeRO-3.
    """
    for library, _ in _LIBRARIES.values():
        library.set_enabled(False)  # so that its fault is not blamed on another kernel
    off = {}
    for kernel in spec.names:
        if kernel in spec.switched_off:
            off[kernel] = "switched off"
            continue
        is_required = kernel in spec.required
        reason = _why_not_applicable(kernel, is_required, model, device, dtype, per_module_weights)
        if reason is None:
            reason = _run_self_check(kernel, device, dtype)
            if reason and not is_required:
                log.warning("The %s kernel is off: %s", kernel, reason)
        if reason is None:
            continue
        if is_required:
            raise Refusal(f"kernels.{kernel} is on but cannot apply: {reason}. Set kernels.{kernel}=off.")
        off[kernel] = reason

    on = tuple(kernel for kernel in spec.names if kernel not in off)
    if "rope" in on:
        blocks.fuse_rotary(model, device)
    if "rms_norm" in on:
        blocks.fuse_norms(model)
    if "swiglu" in on:
        blocks.fuse_mlps(model, per_module_weights=per_module_weights)
    if "lora" in on:
        linear.fuse_lora(model)
    if "onednn" in on:
        linear.fuse_base_layers(model)
    for kernel, (library, _) in _LIBRARIES.items():
        library.set_enabled(kernel in on)
    return AppliedKernels(on, off)


def _why_not_applicable(
    kernel: str, is_required: bool, model: nn.Module, device: torch.device, dtype: torch.dtype, per_module_weights: bool
) -> str | None:
    """Return why the kernel cannot be used with this model on this machine, or None if it can."""
    if kernel in _ELEMENTWISE and device.type == "cuda" and not has_triton():
        return "Triton is not installed"
    match kernel:
        case "lora":
            return _why_not_lora(model, is_required, per_module_weights)
        case "swiglu" if not blocks.gated_mlps(model):
            return "the model has no gated MLP of a known form"
        case "rms_norm" if not blocks.rms_norms(model):
            return "the model has no RMSNorm of a known form"
        case "rope" if not blocks.rotary_layers(model):
            return "the model has no rotary embedding that transformers lets a kernel replace"
        case "onednn" | "native" if device.type != "cpu" or dtype != torch.float32:
            return "it is for fp32 on a CPU"
        case "onednn" if not onednn.is_available():
            return "this PyTorch was built without it"
        case "onednn" if not is_required and not onednn.beats_blas():
            return "it is not known to gain on this CPU"
        case "native":
            try:
                native.library()
            except native.BuildFailed as error:
                return f"it needs a C compiler with OpenMP, such as gcc: {error}"
    return None


def _why_not_lora(model: nn.Module, is_required: bool, per_module_weights: bool) -> str | None:
    """Return why the LoRA kernel cannot be used, or None if it can. A required kernel must cover every LoRA layer."""
    obstacles = [linear.why_lora_cannot_fuse(layer) for layer in linear.lora_layers(model)]
    if not obstacles:
        return "the model has no LoRA layers"
    if per_module_weights:
        return "ZeRO-3 gathers one module's weights at a time"
    if not is_required and None in obstacles:
        return None  # it fuses the layers that it can
    return next(filter(None, obstacles), None)


def _run_self_check(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare the kernel with its reference on this device. Return the first failure, or None if all agree."""
    if kernel not in _LIBRARIES:
        return self_check(kernel, device, dtype)
    library, cases = _LIBRARIES[kernel]
    library.set_enabled(True)
    try:
        return next(filter(None, (self_check(case, device, dtype) for case in cases)), None)
    finally:
        library.set_enabled(False)
