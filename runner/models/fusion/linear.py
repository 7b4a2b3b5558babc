"""Linear and LoRA layers that run as `runner_kernels.projection`.

Each call looks at the layer as it is then, so switching, disabling or merging adapters needs no notice.
Whatever the kernel does not cover goes to the layer's own `forward`.
"""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from runner.models.adapters.stand_ins import StandIns
from runner.models.subclass import has_patched_forward, mix_in, original_class
from runner_kernels.projection import Projection, project

# By name, because importing bitsandbytes takes seconds.
_BASE_4BIT = "bitsandbytes.nn.modules.Linear4bit"
_PLAIN_LORA = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")
_SHARING_AN_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# Decoding so few rows gains nothing here, and on CUDA bitsandbytes then multiplies straight from 4 bits.
_DECODING_ROWS = 16


def _class_path(module: nn.Module) -> str:
    """Return the full dotted name of the module's original class."""
    cls = original_class(module)
    return f"{cls.__module__}.{cls.__name__}"


def is_fusable_linear(module: nn.Module) -> bool:
    """True if the module is an unpatched `nn.Linear`, `Conv1D` or 4-bit linear layer, which the kernel can compute."""
    known = original_class(module) in (nn.Linear, Conv1D) or _class_path(module) == _BASE_4BIT
    return known and not has_patched_forward(module)


def why_lora_cannot_fuse(layer: Any) -> str | None:
    """Return why this LoRA layer's active adapters cannot be fused, or None if they can."""
    return _why_adapters_cannot_fuse(layer, layer.base_layer, _active_adapters(layer))


def _active_adapters(layer: Any) -> list[str]:
    """Return the names of the active adapters that this layer has."""
    return [name for name in layer.active_adapters if name in layer.scaling]


def _why_adapters_cannot_fuse(layer: Any, base_layer: nn.Module, active: list[str]) -> str | None:
    """Answer `why_lora_cannot_fuse` from parts that the caller has looked up, since each look-up costs every call."""
    if _class_path(layer) not in _PLAIN_LORA or has_patched_forward(layer) or not is_fusable_linear(base_layer):
        return f"it does not cover {type(base_layer).__name__} layers"
    if len(active) > 1:
        return "several adapters are active"
    for name in active:
        if name in layer.lora_variant or layer.lora_B[name].bias is not None:
            return "it covers plain LoRA, not DoRA or other variants"
        if getattr(layer.lora_dropout[name], "p", 0):
            return "adapter dropout gives each projection its own input"
    return None


def as_projection(module: Any, x: Tensor) -> Projection | None:
    """Return a linear or LoRA layer's current weights as a `Projection`, or None if the kernel is not to run on `x`."""
    if not torch.is_grad_enabled() and x.shape[:-1].numel() < _DECODING_ROWS:
        return None
    if not isinstance(module, FusedLora):
        if not is_fusable_linear(module):
            return None
        return _base_as_projection(module)

    layer: Any = module
    base_layer, active = layer.base_layer, _active_adapters(layer)
    if layer.merged or _why_adapters_cannot_fuse(layer, base_layer, active):
        return None
    projection = _base_as_projection(base_layer)
    if projection is not None and active and not layer.disable_adapters:
        (name,) = active
        projection.lora_a = layer.lora_A[name].weight
        projection.lora_b = layer.lora_B[name].weight
        projection.scaling = layer.scaling[name]
    return projection


def _base_as_projection(module: Any) -> Projection | None:
    """Return the weights of a layer without an adapter as a `Projection`, or None if the kernel cannot read them."""
    weight = module.weight
    if _class_path(module) == _BASE_4BIT:
        # FSDP hands the layer a plain parameter, and only the module still knows how it was quantized.
        state = getattr(weight, "quant_state", None) or module.quant_state
        if state is None or getattr(state, "packing_format_for_cpu", False):
            return None
        return Projection(weight, module.bias, state)
    if type(weight) not in (nn.Parameter, Tensor):  # a tensor subclass has its own idea of a product
        return None
    if isinstance(module, Conv1D):
        weight = weight.T
    return Projection(weight, module.bias)


class Siblings:
    """A group of layers that share one input, such as q_proj, k_proj and v_proj. The first call computes them all."""

    def __init__(self, parent: nn.Module, layers: list[nn.Module]) -> None:
        self.layers = layers
        self.is_first_call = False
        self.input: Tensor | None = None
        self.waiting: dict[nn.Module, Tensor] = {}  # outputs for `input` that their layers have not yet taken
        parent.register_forward_pre_hook(self.on_parent_start)
        parent.register_forward_hook(self.on_parent_end, always_call=True)

    def on_parent_start(self, *_: object) -> None:
        """Reset the group as the parent's forward pass begins, so that the next call computes every layer."""
        self.is_first_call = True

    def on_parent_end(self, *_: object) -> None:
        """Drop the cached input and outputs as the parent's forward pass ends."""
        self.is_first_call = False
        self.input = None
        self.waiting = {}

    def take_output(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        """Pop and return the layer's cached output for `x`, or None if the layer has to compute it by itself.

        The first call in each of the parent's forward passes computes and caches the outputs of all the layers.
        """
        if self.is_first_call:
            self.is_first_call = False
            projections = {}
            for sibling in self.layers:
                projection = as_projection(sibling, x)
                if projection is not None:
                    projections[sibling] = projection
            if projections:
                outputs = project(x, list(projections.values()))
                self.input = x
                self.waiting = dict(zip(projections, outputs, strict=True))
        if x is not self.input:
            return None
        return self.waiting.pop(layer, None)


class FusedLinear(nn.Module):
    """A linear layer that runs on the kernel whenever that covers the call."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Project `x` with the fused kernel, or with the original `forward` if the kernel does not cover the call."""
        if not args and not kwargs:
            projection = as_projection(self, x)
            if projection is not None:
                return project(x, [projection])[0]
        return super().forward(x, *args, **kwargs)


class FusedLora(FusedLinear, StandIns):
    """A LoRA layer that runs on the kernel, in one call with its siblings if it has any."""

    siblings: Siblings | None = None

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return the output that was computed together with the siblings, or else project `x` alone."""
        if not args and not kwargs and self.siblings is not None:
            output = self.siblings.take_output(self, x)
            if output is not None:
                return output
        return super().forward(x, *args, **kwargs)


def detach_from_siblings(layer: nn.Module) -> None:
    """Remove the layer from its `Siblings` group, if any. Use it for a layer that gets another input than they do."""
    if isinstance(layer, FusedLora) and layer.siblings:
        layer.siblings.layers.remove(layer)
        layer.siblings = None


def _modules_outside_head(model: Any) -> dict[str, nn.Module]:
    """Return the modules by name, without the output head.

    The head must not be fused, because the scorer reads its weights and tells its kind by its class.
    """
    head = model.get_output_embeddings()
    in_head = set()
    if head is not None:
        in_head = set(head.modules())
    return {name: module for name, module in model.named_modules() if module not in in_head}


def fuse_base_layers(model: nn.Module) -> None:
    """Switch the base model's linear layers, except the head, to the fused kernel, in place."""
    for name, module in _modules_outside_head(model).items():
        if is_fusable_linear(module) and ".lora_" not in name:
            mix_in(module, FusedLinear)


def lora_layers(model: nn.Module) -> list[Any]:
    """Return the LoRA layers that wrap linear layers other than the head.

    LoRA on an embedding is a look-up, and stacks of experts have a kernel of their own.
    """
    layers: list[Any] = [module for module in _modules_outside_head(model).values() if isinstance(module, LoraLayer)]
    return [layer for layer in layers if len(layer.lora_A) and getattr(layer, "num_experts", 1) == 1]


def fuse_lora(model: nn.Module) -> None:
    """Switch the LoRA layers that the fused kernel covers to it, and group those that share an input as `Siblings`."""
    for layer in lora_layers(model):
        if why_lora_cannot_fuse(layer) is None:
            mix_in(layer, FusedLora)

    for parent in model.modules():
        children = dict(parent.named_children())
        for names in _SHARING_AN_INPUT:
            layers: list[Any] = [children[name] for name in names if isinstance(children.get(name), FusedLora)]
            if len(layers) > 1 and len({layer.in_features for layer in layers}) == 1 and layers[-1].siblings is None:
                siblings = Siblings(parent, layers)
                for layer in layers:
                    layer.siblings = siblings
