"""What a run trains, counted on the model without its weights."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from transformers.pytorch_utils import Conv1D

from runner.config.schema import RunConfig
from runner.models.adapters.attaching import with_adapter
from runner.models.adapters.stored import StoredAdapter
from runner.models.adapters.targets import choose_layers
from runner.models.base.architecture import empty_model, lacks_towers
from runner.models.base.layers import Layer, stack_sizes
from runner.models.start import Start
from runner.models.vocabulary.token_rows import fit_to_adapter


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int
    experts: int = 0  # how many there are of it, if it is a stack

    @property
    def size(self) -> int:
        return self.inputs * self.outputs * max(self.experts, 1)


@dataclass(frozen=True)
class Trained:
    parameters: int
    adapted: tuple[Linear, ...]  # the layers that have a LoRA adapter


def sized(model: Any, layer: Layer) -> Linear:
    if layer.parameter:
        owner, _, name = layer.parameter.rpartition(".")
        experts, inputs, outputs = stack_sizes(model.get_submodule(owner), name)
        return Linear(layer.name, inputs, outputs, experts)
    module = model.get_submodule(layer.name)
    return Linear(layer.name, *(module.weight.shape if isinstance(module, Conv1D) else reversed(module.weight.shape)))


def count_trained(settings: Any, config: RunConfig, start: Start) -> Trained:
    """`settings` is transformers' config of the model."""
    adapter, scalar_head = config.adapter, config.rl_method.scalar_head
    own_code = config.model.trust_remote_code
    model = empty_model(settings, scalar_head=scalar_head, own_code=own_code, legacy=adapter.legacy_layers)
    if start.adapter and start.strict and lacks_towers(model) and StoredAdapter(start.adapter, model).changes_towers:
        # Its part for the towers is not needed until the model is saved, which is too late to refuse it.
        whole_model = empty_model(settings, scalar_head=scalar_head, own_code=own_code, towers=True)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            StoredAdapter(start.adapter, whole_model).put_on(whole_model)
    if not adapter.is_lora or adapter.legacy_layers or start.adapter:
        return _by_adapting(model, config, start)
    layers, whole = choose_layers(model, adapter)
    if any(layer.role not in ("linear", "expert") for layer in layers):
        return _by_adapting(model, config, start)
    # The usual case is worked out, because peft takes seconds to adapt a large model.
    adapted = tuple(sized(model, layer) for layer in layers)
    count = sum(adapter.r * (one.inputs + one.outputs) * max(one.experts, 1) for one in adapted)
    count += sum(one.outputs for one in adapted) * adapter.has_magnitudes
    for name in {*whole, *["score"] * scalar_head}:
        count += sum(parameter.numel() for parameter in model.get_submodule(name).parameters())
    return Trained(count, adapted)


def _by_adapting(model: Any, config: RunConfig, start: Start) -> Trained:
    if start.adapter:
        fit_to_adapter(model, None, start.adapter)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = with_adapter(model, config, start)
    adapted = (
        Linear(name, layer.in_features, layer.out_features, getattr(layer, "num_experts", 0))
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer) and len(layer.lora_A)
    )
    return Trained(sum(weight.numel() for weight in model.parameters() if weight.requires_grad), tuple(adapted))
