"""The sizes of a model, from building it without any weights."""

import json
import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from runner.config.schema import RunConfig
from runner.models.start import Start

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Shape:
    parameters: int
    embeddings: int  # parameters of the input embeddings and the head
    untied_head: int  # those that a reward model does without
    linears: tuple[Linear, ...]  # all but the head: what bitsandbytes quantizes and LoRA adapts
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
    stored_width: int  # bytes per parameter in the files
    stored_bits: int | None  # of a checkpoint that is already quantized


def preset_config(path: str) -> dict[str, Any] | None:
    """The sizes of a preset's model, for a machine that cannot fetch its config.json."""
    return json.loads(Path(__file__).with_name("presets.json").read_text(encoding="utf-8")).get(path)


def shape_of(start: Start, config: RunConfig) -> Shape | None:
    trusted = config.model.trust_remote_code
    try:
        settings = AutoConfig.from_pretrained(start.base, revision=start.revision, trust_remote_code=trusted)
        return _shape(settings, trusted)
    except Exception:  # any model's code can fail here, and loading the model will say why
        log.debug("No sizes for %s", start.base, exc_info=True)
        return None


@cache
def preset_shape(path: str) -> Shape | None:
    settings = preset_config(path)
    return None if settings is None else _shape(AutoConfig.for_model(**settings, dtype="bfloat16"), False)


def _shape(config: Any, trust_remote_code: bool) -> Shape:
    stored_width = getattr(config.dtype, "itemsize", 4)
    quantization = getattr(config, "quantization_config", None) or {}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    text, head, embeddings = config.get_text_config(), model.get_output_embeddings(), model.get_input_embeddings()
    linears = tuple(
        Linear(name, *(module.weight.shape if isinstance(module, Conv1D) else reversed(module.weight.shape)))
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    )

    def setting(*names: str, default: int = 0) -> int:
        return next((value for name in names if isinstance(value := getattr(text, name, None), int) and value), default)

    hidden, layers, heads = text.hidden_size, text.num_hidden_layers, setting("num_attention_heads", default=1)
    head_width = setting("head_dim", default=hidden // heads)
    query, key = heads * head_width, setting("num_key_value_heads", default=heads) * head_width
    routed = setting("num_experts_per_tok")
    intermediate = setting("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    norms = [name.rpartition(".")[2] for name, module in model.named_modules() if "Norm" in type(module).__name__]
    untied_head = 0 if head.weight is embeddings.weight else head.weight.numel()
    return Shape(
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
        intermediate=intermediate * max(routed, 1) + setting("shared_expert_intermediate_size"),
        normed=(sum({"q_norm": query, "k_norm": key}.get(name, hidden) for name in norms) - hidden) // layers,
        is_gated=any("gate" in name for name, _ in model.named_parameters()),
        has_experts=routed > 0,
        stored_width=stored_width,
        stored_bits=quantization.get("bits"),
    )
