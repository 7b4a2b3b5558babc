"""Translates Axolotl's keys for the model: its files, tokens, adapter, dropout and quantization."""

import re

from runner.migrate.known_models import known_settings
from runner.migrate.model import (
    choose_lora,
    loaded_bits,
    local_model_config,
    translate_dropout,
    translate_lora_targets,
    translate_resuming,
)
from runner.migrate.translation import KeyReader

ROW_SLICE = r"\[\d*(:\d*)?\]$"  # the rows of a weight, at the end of a pattern
USUAL_TOKENS = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"),
    "unk_token": ("<unk>", "<|endoftext|>"),
}
# Axolotl leaves TRL's `disable_dropout` at its default, which zeroes every dropout layer for these, LoRA's included.
WITHOUT_DROPOUT = ("dpo", "ipo", "kto", "orpo", "simpo", "reward")
# For each of Axolotl's keys under `qat`, our key and the values that it takes.
QAT_DTYPES = {"weight_dtype": ("qat.weights", ("int4", "int8")), "activation_dtype": ("qat.activations", ("int8",))}


def translate_model(keys: KeyReader) -> None:
    """Fill in the `model`, `adapter` and `qat` sections."""
    _translate_loading(keys)
    _translate_special_tokens(keys)
    _translate_adapter(keys)
    translate_dropout(keys, "base_model", is_disabled=keys.translation.config.rl_method.name in WITHOUT_DROPOUT)
    _translate_qat(keys)


def _translate_loading(keys: KeyReader) -> None:
    """Translate the keys that say how the base model is loaded."""
    config = keys.translation.config
    model_config = local_model_config(config.model) or known_settings(config.model.path)
    for key in ("base_model_config", "tokenizer_config"):
        keys.record_lost_unless(key, (config.model.path,), "The config and the tokenizer come from model.path.")
    if keys.take("tokenizer_use_mistral_common"):
        keys.record_lost(
            "tokenizer_use_mistral_common", "Chats are rendered by a chat template; see model.chat_template."
        )

    if keys.take("model_quantization_config") == "Mxfp4Config":
        arguments = keys.section("model_quantization_config_kwargs")
        if not arguments.take("dequantize"):
            keys.record_lost("model_quantization_config", "MXFP4 weights are dequantized for training.")
        keys.record_not_needed("model_quantization_config", "MXFP4 weights are dequantized as they load")
        arguments.finish()
    elif keys.take("model_quantization_config"):
        keys.record_lost("model_quantization_config", "A base is quantized by adapter=qlora or adapter=lora8bit only.")

    for key in ("model_config", "overrides_of_model_config"):
        overrides = keys.section(key)
        if overrides.take("output_router_logits"):
            config.model.router_aux_loss_coef = float(model_config.get("router_aux_loss_coef") or 0)
            if overrides.take("router_aux_loss_coef") is None and not config.model.router_aux_loss_coef:
                fix = "Set model.router_aux_loss_coef to the value in the model's config.json."
                overrides.record_lost("output_router_logits", fix)
            overrides.copy_to("router_aux_loss_coef", "model.router_aux_loss_coef")
        overrides.record_not_needed("use_cache", "training uses no cache")
        overrides.finish()

    if keys.values.get("attn_implementation") in ("s2", "sage", "fp8"):
        keys.record_lost("attn_implementation", "Attention is exact here.")
    translate_resuming(keys)


def _translate_special_tokens(keys: KeyReader) -> None:
    """Translate `special_tokens`."""
    special = keys.section("special_tokens")
    model = keys.translation.config.model
    special.copy_to("eos_token", "model.eos_token")
    special.copy_to("pad_token", "model.pad_token")
    model.new_tokens += special.take("additional_special_tokens", [], list[str])
    for key, usual in USUAL_TOKENS.items():
        special.record_lost_unless(
            key, usual, "The tokenizer's own is kept, which is the same if this only restates it."
        )
    special.finish()


def _translate_adapter(keys: KeyReader) -> None:
    """Choose the adapter and the quantization of its base, or full fine-tuning."""
    adapter = keys.translation.config.adapter
    name = keys.take("adapter")
    bits = loaded_bits(keys)
    if name == "qlora":
        bits = 4
    if not name:
        adapter.name = "none"
        for key in ("load_in_4bit", "load_in_8bit", "gptq"):
            keys.record_lost_unless(key, (False,), "A quantized base needs an adapter.")
        for key in ("lora_target_modules", "lora_target_linear", "peft_use_dora"):
            keys.record_not_needed(key, "there is no adapter")
        _translate_unfrozen(keys)
        return

    if name not in ("lora", "qlora"):
        keys.record_lost("adapter", "LoRA stands in for it.")
    use_dora = bool(keys.take("peft_use_dora"))
    choose_lora(adapter, bits, use_dora=use_dora)
    if use_dora:
        keys.record_lost_unless("gptq", (False,), "DoRA does not train on a GPTQ base.")
    elif keys.take("gptq"):
        adapter.name = "gptq_lora"

    if bits == 4:
        _translate_4bit_options(keys)
    elif bits == 8:
        keys.record_lost_unless(
            "quantize_moe_experts", (False,), "Experts are quantized to 4 bits only, by adapter=qlora."
        )
    keys.record_lost_unless("peft_init_lora_weights", (True,), "LoRA starts from its usual random A and zero B.")
    if keys.take("unfrozen_parameters"):
        keys.record_lost("unfrozen_parameters", "Beside an adapter, adapter.full_modules names what is trained whole.")
    translate_lora_targets(keys)


def _translate_4bit_options(keys: KeyReader) -> None:
    """Translate the options of bitsandbytes for a 4-bit base."""
    arguments = keys.section("bnb_config_kwargs")
    keys.translation.config.adapter.double_quant = arguments.take("bnb_4bit_use_double_quant", True, bool)
    if arguments.take("bnb_4bit_quant_type", "nf4") != "nf4":
        arguments.copy_to("bnb_4bit_quant_type", "adapter.quantization")
    for key in ("bnb_4bit_quant_storage", "bnb_4bit_compute_dtype"):
        arguments.record_not_needed(key, "they follow hardware.dtype")
    arguments.finish()
    keys.record_not_needed("quantize_moe_experts", "a 4-bit base has 4-bit experts")


def _translate_unfrozen(keys: KeyReader) -> None:
    """Translate the patterns of `unfrozen_parameters` into those of `adapter.unfreeze`."""
    patterns = keys.take("unfrozen_parameters", [], list[str])
    if any(re.search(ROW_SLICE, pattern) for pattern in patterns):
        keys.record_lost("unfrozen_parameters", "A weight is frozen whole, not by rows.")
    for pattern in patterns:
        pattern = re.sub(ROW_SLICE, "", pattern.lstrip("^"))
        # Axolotl matches from the start of a name, and a checkpoint with towers is loaded here without their wrapper.
        # On images the model has that wrapper for certain, and the looser pattern would reach its tower.
        if not keys.values.get("processor_type"):
            pattern = re.sub(r"language_model\.(\*$)?", r"(language_model\\.)?", pattern)
        keys.translation.config.adapter.unfreeze.append(f"^{pattern}")


def _translate_qat(keys: KeyReader) -> None:
    """Translate the options of quantization-aware training."""
    if not keys.values.get("qat"):
        return
    section = keys.section("qat")
    qat = keys.translation.config.qat
    qat.enabled = True
    qat.weights = "int8"
    qat.activations = "none"
    for key, (our_key, supported) in QAT_DTYPES.items():
        if section.take(key) in (None, *supported):
            section.copy_to(key, our_key)
        else:
            section.record_lost(key, "QAT has int4 or int8 weights, and int8 activations.")
    section.copy_to("group_size", "qat.group_size")
    qat.start_step = section.take("fake_quant_after_n_steps", 0, int) + 1
    section.finish()
