"""The sizes of a model and of what a run trains in it, from building it without any weights."""

import json
import logging
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from runner.models.adapters.attaching import with_adapter
from runner.models.adapters.stored import StoredAdapter
from runner.models.adapters.targets import choose_layers
from runner.models.base.architecture import empty_model, lacks_towers
from runner.models.base.files import EXPERT_COUNT_KEYS, kept_quantization
from runner.models.base.layers import Layer, has_unknown_experts, quantized_layers, stack_sizes
from runner.models.base.spec import BaseModelSpec
from runner.models.vocabulary.token_rows import fit_to_adapter
from runner.specs.model import PolicySpec, QuantizationSpec
from runner_kernels.grouped import BLOCK

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LinearShape:
    name: str
    inputs: int
    outputs: int
    experts: int = 0  # how many there are of it, if it is a stack

    @property
    def size(self) -> int:
        return self.inputs * self.outputs * max(self.experts, 1)


@dataclass(frozen=True)
class TrainedWeights:
    parameters: int
    adapted: tuple[LinearShape, ...]  # the layers that have a LoRA adapter


@dataclass(frozen=True)
class ModelShape:
    """Of the text model: a multimodal one's towers are not loaded."""

    parameters: int
    embeddings: int  # parameters of the input embeddings and the head
    untied_head: int  # those that a reward model does without
    linears: tuple[LinearShape, ...]  # those that can be quantized, stacks of experts included
    layers: int
    vocabulary: int
    hidden: int
    heads: int
    query: int  # widths, over all heads
    key: int
    intermediate: int  # what one token passes through; for experts, those that it is routed to
    normed: int  # the widths of one layer's norms together
    is_gated: bool
    has_experts: bool
    has_unknown_experts: bool  # of a form that takes no adapter and no quantization
    stored_width: int  # bytes per parameter in the files
    stored_bits: int | None  # of a checkpoint that is already quantized
    attention_layers: int
    mixer_channels: int  # of the convolutions in all recurrent and convolution layers
    has_scans: bool  # whether those layers carry a state beyond the convolution's
    routed: int  # experts per token
    is_prequantized: bool  # its layers load as they are stored
    settings: Any = field(compare=False, repr=False)  # transformers' config
    start: BaseModelSpec = field(compare=False)
    _trained: dict[object, TrainedWeights] = field(default_factory=dict, compare=False, repr=False)

    def base_parameters(self, scalar_head: bool) -> int:
        return self.parameters - self.untied_head * scalar_head

    def quantized(self, quantization: QuantizationSpec) -> list[LinearShape]:
        packs_stacks = quantization.is_4bit and not (quantization.libraries_choose_layers or self.is_prequantized)
        is_quantized = quantization.is_applied_on_load or self.stored_bits
        return [layer for layer in self.linears if is_quantized and (packs_stacks or not layer.experts)]

    def weight_bytes(self, quantization: QuantizationSpec, width: int, scalar_head: bool) -> float:
        """Return the size of the quantized base, with `width` bytes for each weight that is not quantized."""

        def bytes_per_weight(layer: LinearShape) -> float:
            if not quantization.is_4bit:
                return (self.stored_bits or 8) / 8
            return (
                0.5 + ((2 if layer.experts else 1) if quantization.double_quant else 4) / BLOCK
            )  # a scale for each block

        saved = sum(layer.size * (width - bytes_per_weight(layer)) for layer in self.quantized(quantization))
        return self.base_parameters(scalar_head) * width - saved

    def trained(self, policy: PolicySpec) -> TrainedWeights:
        """Return what the run trains, or refuse an adapter that training would refuse."""
        key = (policy.adapter, policy.scalar_head)
        if key not in self._trained:
            self._trained[key] = count_trained(self.settings, policy, self.start)
        return self._trained[key]


class UnknownShape(Exception):
    """The model cannot be built without its weights. The message is a warning for the user."""


def preset_config(path: str) -> dict[str, Any] | None:
    """The sizes of a preset's model, for a machine that cannot fetch its config.json."""
    return json.loads(Path(__file__).with_name("presets.json").read_text(encoding="utf-8")).get(path)


def read_shape(start: BaseModelSpec, trust_remote_code: bool) -> ModelShape:
    """Return the sizes of the model in these files. Raises UnknownShape."""
    try:
        settings = AutoConfig.from_pretrained(start.path, revision=start.revision, trust_remote_code=trust_remote_code)
        return _shape(settings, start, trust_remote_code)
    except Exception as error:  # any model's code can fail here
        log.debug("No sizes for %s", start.path, exc_info=True)
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise UnknownShape(f"Memory is not checked for {start.path}, whose sizes are not known ({cause}).") from error


@cache
def preset_shape(path: str) -> ModelShape | None:
    """Return the sizes of a preset's model without its files, or None for a model that has no preset."""
    settings = preset_config(path)
    if settings is None:
        return None
    return _shape(AutoConfig.for_model(**settings, dtype="bfloat16"), BaseModelSpec(path=path), False)


def _shape(config: Any, start: BaseModelSpec, trust_remote_code: bool) -> ModelShape:
    stored_width = getattr(config.dtype, "itemsize", 4)
    quantization = getattr(config, "quantization_config", None) or {}
    model = empty_model(config, own_code=trust_remote_code)
    text, head, embeddings = config.get_text_config(), model.get_output_embeddings(), model.get_input_embeddings()
    linears = tuple(linear_shape(model, layer) for layer in quantized_layers(model, []))
    per_layer = list(text.per_layer_config) if text.is_heterogeneous else [text]

    def setting(*names: str, default: int = 0) -> int:
        """The mean, where the layers differ."""
        for name in names:
            values = [getattr(layer, name, None) for layer in per_layer]
            if all(isinstance(value, int) and value for value in values):
                return sum(values) // len(values)  # type: ignore[arg-type]
        return default

    hidden, layers, heads = text.hidden_size, text.num_hidden_layers, setting("num_attention_heads", default=1)
    head_width = setting("head_dim", default=hidden // heads)
    query, key = heads * head_width, setting("num_key_value_heads", default=heads) * head_width
    routed = setting("num_experts_per_tok", "top_k_experts") * bool(setting(*EXPERT_COUNT_KEYS))
    dense = setting("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    intermediate = routed * setting("moe_intermediate_size", default=dense) or dense
    norms = [name.rpartition(".")[2] for name, module in model.named_modules() if "Norm" in type(module).__name__]
    mixers = [module for module in model.modules() if any(isinstance(one, nn.Conv1d) for one in module.children())]
    untied_head = 0 if head.weight is embeddings.weight else head.weight.numel()
    return ModelShape(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        embeddings=embeddings.weight.numel() + untied_head,
        untied_head=untied_head,
        linears=linears,
        layers=layers,
        vocabulary=len(head.weight),
        hidden=hidden,
        heads=heads,
        query=query,
        key=key,
        intermediate=intermediate + setting("shared_expert_intermediate_size"),
        normed=(sum({"q_norm": query, "k_norm": key}.get(name, hidden) for name in norms) - hidden) // layers,
        is_gated=any("gate" in name for name, _ in model.named_parameters()),
        has_experts=routed > 0,
        has_unknown_experts=has_unknown_experts(model),
        stored_width=stored_width,
        stored_bits=quantization.get("bits"),
        attention_layers=max(layers - len(mixers), 0),
        mixer_channels=sum(
            one.in_channels for mixer in mixers for one in mixer.children() if isinstance(one, nn.Conv1d)
        ),
        has_scans=any(hasattr(mixer, "A_log") for mixer in mixers),
        routed=routed,
        is_prequantized=bool(kept_quantization({"quantization_config": quantization})),
        settings=config,
        start=start,
    )


def linear_shape(model: Any, layer: Layer) -> LinearShape:
    if layer.parameter:
        owner, _, name = layer.parameter.rpartition(".")
        experts, inputs, outputs = stack_sizes(model.get_submodule(owner), name)
        return LinearShape(layer.name, inputs, outputs, experts)
    module = model.get_submodule(layer.name)
    return LinearShape(
        layer.name, *(module.weight.shape if isinstance(module, Conv1D) else reversed(module.weight.shape))
    )


def count_trained(settings: Any, policy: PolicySpec, start: BaseModelSpec) -> TrainedWeights:
    """`settings` is transformers' config of the model."""
    adapter, scalar_head = policy.adapter, policy.scalar_head
    own_code = policy.source.trust_remote_code
    model = empty_model(
        settings, scalar_head=scalar_head, own_code=own_code, libraries_choose=adapter.libraries_choose_layers
    )
    if (
        start.adapter
        and start.strict_adapter
        and lacks_towers(model)
        and StoredAdapter(start.adapter, model).changes_towers
    ):
        # Its part for the towers is not needed until the model is saved, which is too late to refuse it.
        whole_model = empty_model(settings, scalar_head=scalar_head, own_code=own_code, towers=True)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            StoredAdapter(start.adapter, whole_model).put_on(whole_model)
    if not adapter.is_lora or adapter.libraries_choose_layers or start.adapter:
        return _by_adapting(model, policy, start)
    layers, whole = choose_layers(model, adapter)
    if any(layer.role not in ("linear", "expert") for layer in layers):
        return _by_adapting(model, policy, start)
    # The usual case is worked out, because peft takes seconds to adapt a large model.
    adapted = tuple(linear_shape(model, layer) for layer in layers)
    count = sum(adapter.rank * (one.inputs + one.outputs) * max(one.experts, 1) for one in adapted)
    count += sum(one.outputs for one in adapted) * adapter.has_magnitudes
    for name in {*whole, *["score"] * scalar_head}:
        count += sum(parameter.numel() for parameter in model.get_submodule(name).parameters())
    return TrainedWeights(count, adapted)


def _by_adapting(model: Any, policy: PolicySpec, start: BaseModelSpec) -> TrainedWeights:
    if start.adapter:
        fit_to_adapter(model, None, start.adapter)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = with_adapter(model, policy, start)
    adapted = (
        LinearShape(name, layer.in_features, layer.out_features, getattr(layer, "num_experts", 0))
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer) and len(layer.lora_A)
    )
    return TrainedWeights(sum(weight.numel() for weight in model.parameters() if weight.requires_grad), tuple(adapted))
