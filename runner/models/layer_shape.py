"""The sizes of each decoder layer, read from a model that was built without weights."""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from runner.models.base.files import EXPERT_COUNT_KEYS
from runner.models.fusion.blocks import gated_mlps

DELTA_RULE_CHUNK = 64  # the same in transformers and in flash-linear-attention
_ATTENTION_NAME = re.compile(r"attn|attention", re.IGNORECASE)
_SINGLE_EXPERT_NAME = re.compile(r"\bexperts\.(expert_)?\d+\.")


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """The sizes of a layer's attention."""

    heads: int
    key_heads: int
    head_width: int
    has_output_gate: bool = False  # the query projection also gives a gate for the output, as in Qwen3.5
    needs_own_softmax: bool = False  # it has sinks or soft-capping, which transformers computes without SDPA

    @property
    def query(self) -> int:
        """The width of the queries, over all heads."""
        return self.heads * self.head_width

    @property
    def key(self) -> int:
        """The width of the keys, over all heads."""
        return self.key_heads * self.head_width


class Scan(Enum):
    """The recurrence that follows a mixer's convolution. The value is the package that has its GPU kernel."""

    DELTA_RULE = "fla"
    STATE_SPACE = "mamba_ssm"


@dataclass(frozen=True, kw_only=True)
class MixerShape:
    """The sizes of a recurrent or convolution layer. Each head of a scan has a state of [key_width, value_width]."""

    channels: int  # of its convolutions
    scan: Scan | None = None
    heads: int = 0  # 0 if the scan's sizes are not known
    key_width: int = 0
    value_width: int = 0
    chunk: int = 1  # the scan pads a sequence to a multiple of this

    @property
    def value(self) -> int:
        """The width of the scan's output, over all heads."""
        return self.heads * self.value_width


@dataclass(frozen=True, kw_only=True)
class ExpertsShape:
    """The sizes of a layer's routed experts."""

    count: int
    routed: int  # experts for each token
    width: int  # of one expert's hidden layer
    clamps: bool  # its gate clamps both halves, as gpt-oss's does


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    """The sizes of one decoder layer. It may have attention, a mixer, both or neither."""

    attention: AttentionShape | None
    mixer: MixerShape | None
    experts: ExpertsShape | None
    intermediate: int  # the widths of the MLPs that every token passes through, shared experts included
    has_gated_mlp: bool
    has_fusable_mlp: bool  # of a form that the swiglu kernel covers
    readers: int  # how many linear layers take the hidden states
    normed: int  # the widths of its norms together
    normed_without_weight: int  # the same for norms that have no weight, and so no fused kernel
    side_input: int  # the width of an embedding that it is given besides the hidden states, as in Gemma 4


def layer_shapes(model: Any) -> tuple[LayerShape, ...]:
    """Return the sizes of each of the text model's layers."""
    text = model.config.get_text_config()
    settings = [text] * text.num_hidden_layers
    if text.is_heterogeneous:
        settings = list(text.per_layer_config)
    layers = _decoder_layers(model, len(settings))
    if layers is None:
        return tuple(_shape_from_settings(each, text.hidden_size) for each in settings)
    return tuple(_shape_from_layer(*pair, text.hidden_size) for pair in zip(layers, settings, strict=True))


def _decoder_layers(model: nn.Module, count: int) -> list[nn.Module] | None:
    """Return the model's `count` layers, or None if it does not hold them one by one."""
    layers: list[nn.Module] = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if len(layers) == count:
        return layers
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == count)
    return next(map(list, lists), None)


def _size(owner: Any, *names: str, default: int = 0) -> int:
    """Return the first of these attributes of a config or a module that is a positive integer, or else `default`."""
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), default)


def _shape_from_settings(settings: Any, hidden: int) -> LayerShape:
    """Return the sizes of a usual transformer layer with these settings."""
    return LayerShape(
        attention=_attention_shape(settings, hidden, {}),
        mixer=None,
        experts=None,
        intermediate=_size(settings, "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden),
        has_gated_mlp=True,
        has_fusable_mlp=False,
        readers=5,
        normed=2 * hidden,
        normed_without_weight=0,
        side_input=0,
    )


def _shape_from_layer(layer: nn.Module, settings: Any, hidden: int) -> LayerShape:
    """Return the sizes of a layer, from its modules and its settings."""
    modules = dict(layer.named_modules())
    # A mixer is known by its convolutions.
    mixer = None
    in_mixer: set[nn.Module] = set()
    for module in modules.values():
        if any(isinstance(child, nn.Conv1d) for child in module.children()):
            mixer = _mixer_shape(module)
            in_mixer = set(module.modules())
    others = {name: module for name, module in modules.items() if module not in in_mixer}

    in_attention: dict[str, nn.Module] = {}
    for name, module in others.items():
        if _ATTENTION_NAME.search(f"{name} {type(module).__name__}") and any(module.children()):
            in_attention |= dict(module.named_modules(prefix=name))
    attention = None
    if in_attention:
        attention = _attention_shape(settings, hidden, in_attention)

    intermediate = widened = readers = 0
    for name, module in modules.items():
        if _SINGLE_EXPERT_NAME.search(name):
            continue
        inputs, outputs = _linear_sizes(module)
        readers += inputs == hidden
        if name not in others or name in in_attention:
            continue
        if outputs == hidden:  # the end of an MLP
            intermediate += inputs
        elif inputs == hidden:
            widened += outputs

    side_input = _size(settings, "hidden_size_per_layer_input")
    normed, normed_without_weight = _norm_widths(others, attention, hidden)
    return LayerShape(
        attention=attention,
        mixer=mixer,
        experts=_experts_shape(settings, others),
        intermediate=intermediate,
        has_gated_mlp=widened >= 2 * intermediate - side_input,
        has_fusable_mlp=bool(gated_mlps(layer)),
        readers=readers,
        normed=normed,
        normed_without_weight=normed_without_weight,
        side_input=side_input,
    )


def _linear_sizes(module: nn.Module | None) -> tuple[int, int]:
    """Return a linear layer's inputs and outputs, or zeros for any other module."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return 0, 0


def _attention_shape(settings: Any, hidden: int, modules: dict[str, nn.Module]) -> AttentionShape:
    """Return the sizes of attention with these settings, which consists of `modules`."""
    heads = _size(settings, "num_attention_heads", default=1)
    head_width = _size(settings, "head_dim", default=hidden // heads)
    query_projection = next((module for name, module in modules.items() if name.endswith("q_proj")), None)
    has_sinks = any(hasattr(module, "sinks") for module in modules.values())
    return AttentionShape(
        heads=heads,
        key_heads=_size(settings, "num_key_value_heads", default=heads),
        head_width=head_width,
        has_output_gate=_linear_sizes(query_projection)[1] == 2 * heads * head_width,
        needs_own_softmax=has_sinks or bool(getattr(settings, "attn_logit_softcapping", None)),
    )


def scan_of(mixer: nn.Module) -> Scan | None:
    """Return the kind of a mixer's scan, or None if it has no learned decay, as a plain convolution has none."""
    if not any("A_log" in name for name, _ in mixer.named_parameters()):
        return None
    if _size(mixer, "ssm_state_size"):
        return Scan.STATE_SPACE
    return Scan.DELTA_RULE


def _mixer_shape(mixer: nn.Module) -> MixerShape:
    """Return the sizes of a module that holds convolutions."""
    channels = sum(child.in_channels for child in mixer.children() if isinstance(child, nn.Conv1d))
    scan = scan_of(mixer)
    if scan is None:
        return MixerShape(channels=channels)
    if scan is Scan.STATE_SPACE:
        return MixerShape(
            channels=channels,
            scan=scan,
            heads=_size(mixer, "num_heads"),
            key_width=_size(mixer, "ssm_state_size"),
            value_width=_size(mixer, "head_dim"),
            chunk=_size(mixer, "chunk_size", default=1),
        )
    return MixerShape(
        channels=channels,
        scan=scan,
        heads=_size(mixer, "num_v_heads", "num_heads"),
        key_width=_size(mixer, "head_k_dim", "head_dim"),
        value_width=_size(mixer, "head_v_dim", "head_dim"),
        chunk=DELTA_RULE_CHUNK,
    )


def _experts_shape(settings: Any, modules: dict[str, nn.Module]) -> ExpertsShape | None:
    """Return the sizes of the routed experts among a layer's modules, or None if it has none."""
    count = _size(settings, *EXPERT_COUNT_KEYS)
    routed = _size(settings, "num_experts_per_tok", "top_k_experts")
    experts = next((module for name, module in modules.items() if name.rpartition(".")[2] == "experts"), None)
    if experts is None or not (count and routed):
        return None
    width = _size(settings, "moe_intermediate_size", "intermediate_size")
    return ExpertsShape(count=count, routed=routed, width=width, clamps=hasattr(experts, "limit"))


def _norm_widths(modules: dict[str, nn.Module], attention: AttentionShape | None, hidden: int) -> tuple[int, int]:
    """Return the total width of the norms that have a weight, and that of the others."""
    widths = {}
    if attention:
        widths = {"q_norm": attention.query, "k_norm": attention.key, "v_norm": attention.key}
    with_weight = without_weight = 0
    for name, module in modules.items():
        if "Norm" not in type(module).__name__:
            continue
        width = widths.get(name.rpartition(".")[2], hidden)
        if list(module.parameters()):
            with_weight += width
        else:
            without_weight += width
    return with_weight, without_weight
