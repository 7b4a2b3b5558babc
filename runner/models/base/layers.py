"""The layers of a text model that an adapter can go on, and the part that each plays."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from transformers.pytorch_utils import Conv1D

from runner.core.errors import Refusal, did_you_mean
from runner.models.base.architecture import replace_prefix, text_only_names, tower_names
from runner.models.experts.stacks import has_inputs_first, quantized_stacks, stack_names
from runner_kernels.grouped import StackQuantization

ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
LISTED_EXPERT = re.compile(r"\.experts\.(expert_)?\d+\.")
# A state-space mixer's GPU kernels multiply by these layers' weights without calling the layers.
READ_BY_SCAN = ("out_proj", "x_proj", "dt_proj", "conv1d")

Role = Literal["linear", "expert", "router", "scanned", "head", "other"]


@dataclass(frozen=True)
class Layer:
    name: str
    role: Role
    # Where peft has to wrap a weight instead of the module: that weight's name in the model.
    parameter: str | None = None


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D) or is_gptq_linear(module)


def is_4bit_linear(module: nn.Module) -> bool:
    """True for bitsandbytes' 4-bit layer. It is known by its name, so that the library need not be imported."""
    return type(module).__name__ == "Linear4bit"


def is_8bit_linear(module: nn.Module) -> bool:
    """True for bitsandbytes' 8-bit layer."""
    return type(module).__name__ == "Linear8bitLt"


def is_bitsandbytes_linear(module: nn.Module) -> bool:
    """True for either of bitsandbytes' layers."""
    return is_4bit_linear(module) or is_8bit_linear(module)


def is_gptq_linear(module: nn.Module) -> bool:
    """True for any of GPTQ's layers, none of which is an nn.Linear."""
    return hasattr(module, "qweight")


def is_inside(name: str, modules: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def list_layers(model: Any) -> list[Layer]:
    """Of a model without an adapter. A stack of experts counts as a layer, by its weight's name."""
    outside = tower_names(model)
    modules = {name: module for name, module in model.named_modules() if not is_inside(name, outside)}
    head = model.get_output_embeddings() or getattr(model, "score", None)
    has_experts = any(name.endswith(".experts") or hasattr(module, "num_experts") for name, module in modules.items())
    layers = []
    for name, module in modules.items():
        parent, _, leaf = name.rpartition(".")
        layers += [Layer(f"{name}.{stack}", "expert", f"{name}.{stack}") for stack in stack_names(module)]
        if module is head:
            layers.append(Layer(name, "head"))
        elif has_experts and ROUTER.search(name) and (is_linear(module) or _has_matrix(module)):
            # One that also picks the experts returns more than a product, which peft's linear adapter cannot add to.
            layers.append(Layer(name, "router", f"{name}.weight" if _picks_experts(module) else None))
        elif leaf in READ_BY_SCAN and hasattr(modules[parent], "A_log") and hasattr(modules[parent], "D"):
            layers.append(Layer(name, "scanned"))
        elif is_linear(module):
            layers.append(Layer(name, "expert" if LISTED_EXPERT.search(name) else "linear"))
        elif isinstance(module, nn.Embedding | nn.Conv1d):
            layers.append(Layer(name, "other"))
    return layers


def has_unknown_experts(model: nn.Module) -> bool:
    """Whether it has experts that are neither linear layers nor stacks of a known form."""
    return any(
        name.endswith(".experts") and not stack_names(module) and not any(map(is_linear, module.modules()))
        for name, module in model.named_modules()
    )


def _has_matrix(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return len(getattr(weight, "ds_shape", getattr(weight, "shape", ()))) == 2  # ZeRO-3 leaves `shape` empty


def _picks_experts(router: nn.Module) -> bool:
    return not is_linear(router) or hasattr(router, "top_k")


def stack_sizes(experts: nn.Module, name: str) -> tuple[int, int, int]:
    """Experts, inputs and outputs."""
    count, first, second = (
        quantized_stacks(experts)[name].shape if name in quantized_stacks(experts) else getattr(experts, name).shape
    )
    return (count, first, second) if has_inputs_first(experts) else (count, second, first)


def matches_target(plain: dict[str, str], target: str, name: str) -> bool:
    """`plain` is the model's `text_only_names`, so that a pattern may leave out the multimodal prefix."""
    forms = (name, replace_prefix(name, plain))
    return any(f".{form}".endswith(f".{target}") or re.fullmatch(target, form) for form in forms)


def find_full_modules(model: Any, wanted: Sequence[str]) -> list[str]:
    """The modules that `adapter.full_modules` names."""
    outside = tower_names(model)
    names = [
        name
        for name, module in model.named_modules()
        if not is_inside(name, outside) and next(module.parameters(), None) is not None
    ]
    plain, found = text_only_names(model), []
    for entry in wanted:
        if not (named := [name for name in names if matches_target(plain, entry, name)]):
            leaves = sorted({leaf for name in names if not (leaf := name.rpartition(".")[2]).isdigit()} - {""})
            raise Refusal(
                f"adapter.full_modules names {entry}, and the model has no such module."
                f"{did_you_mean(entry, leaves)} Its modules are {', '.join(leaves)}."
            )
        found += named
    return found


def quantized_layers(model: Any, full_modules: Sequence[str]) -> list[Layer]:
    """Those that are quantized as the model loads. The stacks among them go into 4 bits only."""
    whole = find_full_modules(model, full_modules)

    def can_be_packed(name: str) -> bool:
        owner, _, leaf = name.rpartition(".")
        return StackQuantization.fits(math.prod(stack_sizes(model.get_submodule(owner), leaf)[1:]))

    return [
        layer
        for layer in list_layers(model)
        if layer.role in ("linear", "expert") and not is_inside(layer.name, whole)
        if layer.parameter is None or can_be_packed(layer.parameter)
    ]
