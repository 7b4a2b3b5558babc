"""Runs a model's gated MLPs, RMSNorm layers and rotary embeddings on `runner_kernels`.

For each of the three, one function finds the layers that the kernel can replace, and another replaces them.

An MLP or a norm is replaced only if its class has the same bytecode as a known one, so a look-alike with an extra
clamp is left alone. The known MLPs also cover Qwen3.5, Gemma 4 and most shared experts. The known norms are those of
Llama, Llama 4, Gemma (which Qwen3.5 shares), Gemma 4 and gpt-oss.
"""

import importlib
import inspect
import logging
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, SiLUActivation
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.llama4.modeling_llama4 import Llama4TextMLP, Llama4TextRMSNorm
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from runner.models.base.architecture import vision_modules
from runner.models.fusion.linear import as_projection
from runner.models.subclass import computes_like, mix_in, original_class
from runner_kernels.gated import Activation, gated
from runner_kernels.projection import gated_project
from runner_kernels.rms_norm import rms_norm
from runner_kernels.rope import rope, rope_reference

_ACTIVATIONS: dict[type, Activation] = {nn.SiLU: "silu", SiLUActivation: "silu", GELUTanh: "gelu_tanh"}
# The MLPs that the kernel can replace, each with the attribute that holds its activation.
_MLP_FORMS = {LlamaMLP: "act_fn", Llama4TextMLP: "activation_fn", Phi3MLP: "activation_fn"}


class FusedMLP(nn.Module):
    """A gated MLP that computes its activation and its gate in one kernel, with the down projection if it can."""

    fused_activation: Activation
    has_joint_projection: bool  # one layer, gate_up_proj, computes both halves
    reads_down_weights: bool  # the kernel may use down_proj's weights without calling it

    def forward(self: Any, x: Tensor) -> Any:
        """Return down_proj(activation(gate_proj(x)) * up_proj(x)), computed with the fused kernel."""
        if self.has_joint_projection:
            gate, up = self.gate_up_proj(x).chunk(2, -1)
        else:
            gate = self.gate_proj(x)
            up = self.up_proj(x)
        if self.reads_down_weights:
            down = as_projection(self.down_proj, gate)
            if down is not None:
                return gated_project(gate, up, self.fused_activation, down)
        return self.down_proj(gated(gate, up, self.fused_activation))


def gated_mlps(model: nn.Module) -> dict[nn.Module, Activation]:
    """Return the MLPs that the kernel can replace, each with its activation."""
    found = {}
    for module in model.modules():
        for template, attribute in _MLP_FORMS.items():
            if not computes_like(module, template):
                continue
            activation = _ACTIVATIONS.get(type(getattr(module, attribute)))
            if activation:
                found[module] = activation
    return found


def fuse_mlps(model: nn.Module, *, per_module_weights: bool) -> None:
    """Switch the model's gated MLPs to the fused kernel, in place.

    With `per_module_weights`, as under ZeRO-3, the down projection is still called as a module.
    """
    block: Any
    for block, activation in gated_mlps(model).items():
        block.fused_activation = activation
        block.has_joint_projection = computes_like(block, Phi3MLP)
        block.reads_down_weights = not per_module_weights
        mix_in(block, FusedMLP)


class FusedLlamaNorm(nn.Module):
    """Llama's RMSNorm, which scales by its weight."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        """Normalize the last dimension with the fused kernel, and scale by `weight`."""
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)


class FusedGemmaNorm(nn.Module):
    """Gemma's RMSNorm, which scales by one plus its weight."""

    def forward(self: Any, x: Tensor) -> Tensor:
        """Normalize the last dimension with the fused kernel, and scale by 1 + `weight`."""
        return rms_norm(x, self.weight, self.eps, unit_offset=True)


class FusedNormOfInputDtype(nn.Module):
    """Llama's RMSNorm, except that the result has the input's dtype whatever the weight's is."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        """Normalize and scale with the fused kernel, and cast the result to the input's dtype."""
        return rms_norm(hidden_states, self.weight, self.variance_epsilon).to(hidden_states.dtype)


_NORM_FORMS = {
    LlamaRMSNorm: FusedLlamaNorm,
    Llama4TextRMSNorm: FusedLlamaNorm,
    Gemma2RMSNorm: FusedGemmaNorm,
    Gemma4RMSNorm: FusedNormOfInputDtype,
    GptOssRMSNorm: FusedNormOfInputDtype,
}


def rms_norms(model: nn.Module) -> dict[nn.Module, type]:
    """Return the norms that the kernel can replace, each with the class that does so."""
    found: dict[nn.Module, type] = {}
    module: Any
    for module in model.modules():
        for template, mixin in _NORM_FORMS.items():
            if computes_like(module, template) and hasattr(module, "weight") and module.weight.ndim == 1:
                found[module] = mixin
    return found


def fuse_norms(model: nn.Module) -> None:
    """Switch the model's RMSNorm layers to the fused kernel, in place."""
    for module, mixin in rms_norms(model).items():
        mix_in(module, mixin)


_ROTARY_FUNCTION = "apply_rotary_pos_emb"
_ROTARY_KERNEL_NAME = "rotary_pos_emb"


class FusedRotary(nn.Module):
    """Replaces transformers' `apply_rotary_pos_emb` with the fused kernel."""

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
        """Return `q` and `k` rotated by `cos` and `sin`. `unsqueeze_dim` is their dimension of heads."""
        if unsqueeze_dim == 2:  # tokens come before heads
            q, k = self.forward(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
            return q.transpose(1, 2), k.transpose(1, 2)
        return rope(q, cos, sin), rope(k, cos, sin)


class _RotaryRepository:
    """Offers `FusedRotary` to the `kernels` library, as one of its repositories would. Nothing is downloaded."""

    layer_name = FusedRotary.__name__

    def load(self) -> type[nn.Module]:
        """Return `FusedRotary`, the layer class that this repository provides."""
        return FusedRotary


@cache
def _has_replaceable_rotation(cls: Any) -> bool:
    """True if the class calls a rotary function that transformers lets us replace, and that agrees with the kernel.

    Models register different rotations under one name, so the function is tried on random inputs.
    """
    function = getattr(sys.modules.get(cls.__module__), _ROTARY_FUNCTION, None)
    if function is None or getattr(function, "kernel_layer_name", None) != _ROTARY_KERNEL_NAME:
        return False
    if _ROTARY_FUNCTION not in inspect.unwrap(cls.forward).__code__.co_names:
        return False
    if list(inspect.signature(function.forward).parameters) != ["q", "k", "cos", "sin", "unsqueeze_dim"]:
        return False
    x, cos, sin = torch.randn(3, 1, 3, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        return torch.allclose(function(x[None], x[None], cos, sin)[0], rope_reference(x[None], cos, sin), atol=1e-5)
    except RuntimeError:  # it takes tables of another shape
        return False


def rotary_layers(model: nn.Module) -> list[nn.Module]:
    """Return the attention layers whose rotary embedding the kernel can replace.

    Those of a vision tower are left out, because they may lay their angles out differently, as Pixtral's do.
    """
    in_vision = vision_modules(model)
    layers = [module for module in model.modules() if _has_replaceable_rotation(original_class(module))]
    return [layer for layer in layers if layer not in in_vision]


def fuse_rotary(model: nn.Module, device: torch.device) -> None:
    """Switch the model's rotary embeddings to the fused kernel, in place, through transformers' kernel registration."""
    kernels = importlib.import_module("kernels")  # transformers' dependency, which the folder kernels/ hides from mypy
    # It warns of every layer that has no entry in the mapping, such as an attention layer's norms.
    logger = logging.getLogger(kernels.__name__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with kernels.use_kernel_mapping(
            {_ROTARY_KERNEL_NAME: {device.type: _RotaryRepository()}}, inherit_mapping=False
        ):
            for layer in rotary_layers(model):
                kernels.kernelize(layer, mode=kernels.Mode.TRAINING, device=device.type)
    finally:
        logger.setLevel(level)
