"""Rules on the model, its attention, its tokens, its adapter and its quantization."""

import re
from collections.abc import Iterator

from runner.check.rules.base import Fact, rule
from runner.check.rules.values import without_effect
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.config.storage import changed_keys
from runner.core.json_values import as_list
from runner.models.base.files import EXPERT_COUNT_KEYS, kept_quantization, stored_quantization

_CONVOLUTION_KEY = r"conv_kernel|d_conv|conv_L_cache|conv1d_width"


@rule("quantized-without-adapter")
def quantized_without_adapter(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The base model is quantized, by `adapter.quantization` or in its files, and there is no adapter to train."""
    if config.adapter.trains_base and config.adapter.base_quantization != "none":
        yield Problem("Quantized weights cannot be trained directly.", "adapter=qlora or adapter.quantization=none")


@rule("quantized-without-adapter", needs=Fact.MODEL)
def stored_quantized_without_adapter(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The model is stored quantized, and there is no adapter to train."""
    if not config.adapter.trains_base or config.adapter.base_quantization != "none":
        return
    if kept_quantization(facts.model) not in (None, "gptq") and not _dequantizes_base(config, facts):
        yield Problem(
            f"{config.model.path} is stored quantized, and quantized weights cannot be trained directly.",
            "adapter=lora, or a model.path that is not quantized",
        )


def _dequantizes_base(config: RunConfig, facts: Facts) -> bool:
    """True if the run has `init_from` and a base stored by bitsandbytes, which is then dequantized."""
    return config.init_from is not None and kept_quantization(facts.model) == "bitsandbytes"


@rule("quantization-conflict")
def quantization_conflict(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Quantization settings contradict the adapter's name, each other, or the way the model is stored."""
    adapter = config.adapter
    base = adapter.base_quantization
    if adapter.has_conflicting_quantization:
        yield Problem(f"adapter={adapter.name} contradicts adapter.quantization={base}.", "adapter.quantization=auto")
    if adapter.double_quant and not adapter.is_4bit:
        yield Problem(
            "Double quantization applies to a 4-bit base only.", "adapter.double_quant=false or adapter=qlora"
        )
    if changed_keys(adapter, "int8_threshold") and base != "int8":
        yield Problem("adapter.int8_threshold applies to an 8-bit base only.", "remove it, or set adapter=lora8bit")


@rule("quantization-conflict", needs=Fact.MODEL)
def quantization_conflict_with_model(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The model is stored quantized in another way than the adapter asks for."""
    adapter = config.adapter
    base = adapter.base_quantization
    kind = kept_quantization(facts.model)
    if facts.model and base != "none" and kind not in (None, "gptq"):  # gptq-mismatch speaks of those
        stored = facts.model["quantization_config"]
        if kind == "bitsandbytes" and stored.get("load_in_4bit"):
            kind = stored.get("bnb_4bit_quant_type", "fp4")
        elif kind == "bitsandbytes":
            kind = "int8"
        if kind != base or (adapter.double_quant and not stored.get("bnb_4bit_use_double_quant")):
            yield Problem(
                f"{config.model.path} is already quantized ({kind}), and cannot be quantized again as {base}.",
                "adapter=lora to train on it as it is, or a model.path that is not quantized",
            )


@rule("no-targets")
def no_targets(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`adapter.targets` is an empty list."""
    if config.adapter.targets == []:
        yield Problem("An adapter on no layer trains nothing.", "adapter.targets=null for all linear layers")


@rule("bad-pattern")
def bad_pattern(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """An entry of `adapter.targets`, `.full_modules`, `.freeze` or `.unfreeze` is not a name or regular expression."""
    adapter = config.adapter
    for key in ("targets", "full_modules", "freeze", "unfreeze"):
        value = getattr(adapter, key)
        if value is None:
            continue
        for entry in as_list(value):
            try:
                re.compile(entry)
            except (re.error, TypeError) as error:
                why = "it is not text"
                if isinstance(entry, str):
                    why = str(error)
                yield Problem(
                    f"adapter.{key} has {entry!r}, which is neither a name nor a regular expression ({why}).",
                    f"correct it, and quote it as in \"adapter.{key}=['.*_proj']\"",
                )


@rule("adapter-keys")
def adapter_keys(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A LoRA key such as `adapter.experts` is set without LoRA, or `adapter.freeze` is set without full fine-tuning."""
    adapter = config.adapter
    why = f"with adapter={adapter.name}"
    if not adapter.is_lora:
        yield from without_effect("adapter.", adapter, ["use_rslora", "full_modules", "experts"], why, "adapter=lora")
    elif adapter.legacy_layers:
        why_not = "while peft chooses the layers"
        yield from without_effect(
            "adapter.", adapter, ["full_modules", "experts"], why_not, "adapter.legacy_layers=false"
        )
    if not adapter.trains_base:
        yield from without_effect("adapter.", adapter, ["freeze", "unfreeze"], why, "adapter=none")


def _has_experts(facts: Facts) -> bool:
    """True if the model's config.json describes a mixture of experts."""
    return any((facts.model or {}).get(key) for key in EXPERT_COUNT_KEYS)


@rule("experts-need-plain-lora")
def experts_need_plain_lora(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`adapter.experts=true` is combined with DoRA or adapter dropout, which peft does not support for experts."""
    if config.adapter.experts and not config.adapter.fits_stacks:
        yield Problem(
            "The experts take plain LoRA only, without DoRA or dropout.",
            "adapter=lora adapter.dropout=0, or adapter.experts=false",
        )


@rule("experts-left-out", needs=Fact.MODEL, warns=True)
def experts_left_out(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The experts of a mixture-of-experts model get no adapter because DoRA or dropout is on, or they stay
    unquantized in an 8-bit base model.
    """
    adapter = config.adapter
    if not _has_experts(facts) or adapter.legacy_layers or kept_quantization(facts.model):
        return
    if adapter.is_lora and adapter.experts is None and not adapter.fits_stacks:
        yield Problem(
            "The experts get no adapter, because they take plain LoRA only, without DoRA or dropout.",
            "adapter=lora adapter.dropout=0 to adapt them, or adapter.experts=false",
        )
    if adapter.base_quantization == "int8":
        yield Problem("The experts, which are most of the model, are not quantized to 8 bits.", "adapter=qlora")


@rule("unknown-experts", needs=Fact.MEMORY, warns=True)
def unknown_experts(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Espalier does not recognise how the model implements its experts, so it cannot adapt or quantize them."""
    adapter = config.adapter
    if not facts.has_unknown_experts or adapter.legacy_layers:
        return
    cause = f"The experts of {config.model.path} compute in a form that Espalier does not know"
    if adapter.is_lora and adapter.experts is None and adapter.target_list is None:
        yield Problem(f"{cause}, so they get no adapter.", "adapter=none to train them, or adapter.experts=false")
    if adapter.is_4bit:
        yield Problem(f"{cause}, so they are not quantized, and QLoRA saves little memory.", "adapter=lora")


@rule("packed-experts-with-vllm", needs=Fact.MODEL)
def packed_experts_with_vllm(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`engine.vllm.mode` is set for a mixture-of-experts model whose experts are quantized to 4 bits."""
    adapter = config.adapter
    if config.engine.vllm.mode != "none" and adapter.is_4bit and not adapter.legacy_layers and _has_experts(facts):
        yield Problem(
            "TRL sends vLLM the merged weights, and cannot read experts that are in 4 bits.",
            "adapter=lora, or engine.vllm.mode=none",
        )


@rule("serving-format", needs=Fact.MODEL)
def serving_format(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The model is stored in an FP8 or FP4 format that has no backward pass and cannot be dequantized as it loads."""
    method = stored_quantization(facts.model)
    stored = (facts.model or {}).get("quantization_config") or {}
    groups = (stored.get("config_groups") or {}).values()
    has_floats = any((group.get("weights") or {}).get("type") == "float" for group in groups)
    if method in ("fbgemm_fp8", "modelopt") or (method == "compressed-tensors" and has_floats):
        yield Problem(
            f"{config.model.path} is stored for serving ({method}), and cannot be trained in that form.",
            "the model's 16-bit release as model.path, with adapter=qlora if memory is short",
        )


@rule("router-loss-without-experts", needs=Fact.MODEL)
def router_loss_without_experts(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`model.router_aux_loss_coef` is set for a model that is not a mixture of experts."""
    if config.model.router_aux_loss_coef and facts.model and not _has_experts(facts):
        yield Problem(f"{config.model.path} has no experts to balance.", "model.router_aux_loss_coef=0")


@rule("beyond-context", needs=Fact.DATA, warns=True)
def beyond_context(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A sequence in the data is longer than the context that a model with rotary positions was built for."""
    limit = (facts.model or {}).get("max_position_embeddings")
    if limit and (facts.longest_sequence or 0) > limit and not has_position_table(facts):
        yield Problem(
            f"The longest sequence has {facts.longest_sequence} tokens, and the model was built for {limit}.",
            _max_length_fix(config, limit),
        )


@rule("beyond-position-table", needs=Fact.DATA)
def beyond_position_table(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A sequence in the data is longer than the model's table of learned positions, as in GPT-2."""
    model = facts.model or {}
    limit = model.get("n_positions") or model.get("max_position_embeddings")
    if limit and (facts.longest_sequence or 0) > limit and has_position_table(facts):
        yield Problem(
            f"The longest sequence has {facts.longest_sequence} tokens, and the model has {limit} positions.",
            _max_length_fix(config, limit),
        )


def _max_length_fix(config: RunConfig, limit: int) -> str:
    """Return the overrides that limit rows to `limit` tokens, and allow dropping the longer ones if need be."""
    if config.data.overlong == "auto":
        return f"data.max_length={limit} data.overlong=drop"
    return f"data.max_length={limit}"


def has_position_table(facts: Facts) -> bool:
    """True if the model has learned positions, as GPT-2 has, and no rotary ones."""
    model = facts.model or {}
    return "n_positions" in model or model.get("model_type") in ("opt", "gpt_neo", "biogpt")


@rule("context-parallel-recurrent", needs=Fact.MODEL)
def context_parallel_recurrent(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`hardware.context_parallel` is set for a model with recurrent or convolution layers."""
    model = facts.model or {}
    kinds = model.get("layer_types") or model.get("layers_block_type")
    if isinstance(kinds, list):
        has_state = bool({"linear_attention", "conv", "mamba", "hybrid"} & set(map(str, kinds)))
    else:
        has_state = any(re.search(_CONVOLUTION_KEY, key) for key in model)
    if config.hardware.context_parallel > 1 and has_state:
        yield Problem(
            f"{config.model.path} has recurrent or convolution layers, which need a whole sequence on one process.",
            "hardware.context_parallel=1",
        )


@rule("reentrant-shared-key-values", needs=Fact.MODEL)
def reentrant_shared_key_values(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Reentrant checkpointing is used with a model whose layers share keys and values, as Gemma 4's do."""
    is_reentrant = config.train.gradient_checkpointing and config.train.use_reentrant
    if is_reentrant and (facts.model or {}).get("num_kv_shared_layers"):
        yield Problem(
            f"Layers of {config.model.path} share keys and values, whose gradient reentrant checkpointing would lose.",
            "train.use_reentrant=false",
        )


@rule("tokens-of-a-reward-model")
def tokens_of_a_reward_model(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A reward model is given stop tokens, or is given a padding token although the base model's config names one."""
    if config.rl_method.scalar_head and config.model.stop_tokens:
        yield Problem("A reward model writes no text, so it has no stops.", "model.stop_tokens=[]", "model.stop_tokens")


@rule("tokens-of-a-reward-model", needs=Fact.MODEL)
def pad_token_of_a_reward_model(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A reward model is given a padding token, and its base's config names one."""
    if not config.rl_method.scalar_head:
        return
    if config.model.pad_token is not None and (facts.model or {}).get("pad_token_id") is not None:
        yield Problem(
            "A reward model finds the end of a text by the padding token in its base's config.",
            "model.pad_token=null",
            "model.pad_token",
        )
