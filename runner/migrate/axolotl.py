"""An Axolotl config as ours. Where Axolotl's default differs from ours, the translation states it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.config.peers import RENAMED
from runner.config.sections.model import ModelConfig
from runner.core.errors import Refusal
from runner.migrate.data import translate_data
from runner.migrate.methods import translate_method
from runner.migrate.training import translate_training
from runner.migrate.translation import Keys, Translation

# Plugins that bring kernels, logging or a way to spread the work, by their package under axolotl.integrations.
INCIDENTAL_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "swanlab", "lm_eval", "expert_parallel")
ROWS = r"\[\d*(:\d*)?\]$"  # of a weight, at the end of a pattern
USUAL_TOKENS = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"),
    "unk_token": ("<unk>", "<|endoftext|>"),
}
# Axolotl leaves TRL's `disable_dropout` at its default, which zeroes every dropout layer for these, LoRA's included.
WITHOUT_DROPOUT = ("dpo", "ipo", "kto", "orpo", "simpo", "reward")
QAT_DTYPES = {"weight_dtype": ("int4", "int8"), "activation_dtype": ("int8",)}


def translate(values: dict[str, Any], gpus: int | None, folder: Path) -> Translation:
    """`gpus` is how many Axolotl would run on. `folder` holds the config, and perhaps files that it names."""
    translation = Translation()
    keys = Keys(values, translation)
    translate_method(keys, folder)
    translation.config.data.max_length, translation.config.data.eval_fraction = 512, 0.0
    for theirs, ours in RENAMED.items():
        keys.carry(theirs, ours)
    _model(keys)
    _tokens(keys)
    _adapter(keys)
    _dropout(keys)
    _qat(keys)
    translate_data(keys)
    translate_training(keys, gpus, folder)
    _plugins(keys)
    if translation.config.wandb.project and "wandb.mode" not in translation.origins:
        translation.config.wandb.mode = "online"
    keys.skip("use_wandb", "wandb.project turns it on")
    keys.finish()
    return translation


def _model(keys: Keys) -> None:
    config = keys.translation.config
    own = _model_config(config.model)
    for key in ("base_model_config", "tokenizer_config"):
        keys.lose_unless(key, (config.model.path,), "The config and the tokenizer come from model.path.")
    if keys.take("tokenizer_use_mistral_common"):
        keys.lose("tokenizer_use_mistral_common", "Chats are rendered by a chat template; see model.chat_template.")
    if keys.take("processor_type") or keys.take("is_multimodal"):
        key = "processor_type" if keys.take("processor_type") else "is_multimodal"
        keys.lose(key, "Only text is trained on, and a row with an image or audio is refused.")
    if keys.take("model_quantization_config") == "Mxfp4Config":
        arguments = keys.section("model_quantization_config_kwargs")
        if not arguments.take("dequantize"):
            keys.lose("model_quantization_config", "MXFP4 weights are dequantized for training.")
        keys.skip("model_quantization_config", "MXFP4 weights are dequantized as they load")
        arguments.finish()
    elif keys.take("model_quantization_config"):
        keys.lose("model_quantization_config", "A base is quantized by adapter=qlora or adapter=lora8bit only.")
    for key in ("model_config", "overrides_of_model_config"):
        overrides = keys.section(key)
        if overrides.take("output_router_logits"):
            config.model.router_aux_loss_coef = float(own.get("router_aux_loss_coef") or 0)
            if overrides.take("router_aux_loss_coef") is None and not config.model.router_aux_loss_coef:
                fix = "Set model.router_aux_loss_coef to the value in the model's config.json."
                overrides.lose("output_router_logits", fix)
            overrides.carry("router_aux_loss_coef", "model.router_aux_loss_coef")
        overrides.skip("use_cache", "training uses no cache")
        overrides.finish()
    if keys.values.get("attn_implementation") in ("s2", "sage", "fp8"):
        keys.lose("attn_implementation", "Attention is exact here.")
    if keys.take("resume_from_checkpoint"):
        keys.lose("resume_from_checkpoint", "Its optimizer state cannot be read. init_from starts from its weights.")


def _dropout(keys: Keys) -> None:
    config = keys.translation.config
    if config.rl_method.name in WITHOUT_DROPOUT:
        if config.adapter.dropout and config.adapter.name != "none":
            config.adapter.dropout = 0.0
            keys.note("lora_dropout", f"It is 0, because Axolotl's trainer for {config.rl_method.name} turns it off.")
        return
    own = _model_config(config.model)
    rates = [value for name, value in own.items() if name.endswith(("dropout", "pdrop"))]
    config.model.keep_dropout = any(rates)
    if not own:
        keys.note("base_model", "If its config.json has dropout, as few do, set model.keep_dropout=true.")


def _model_config(model: ModelConfig) -> dict[str, Any]:
    """Its config.json if that is in a folder or in the hub's cache, as it is where Axolotl has run. Or nothing."""
    from huggingface_hub import try_to_load_from_cache

    from runner.models.base.files import read_model_config

    with suppress(Refusal, ValueError):
        if Path(model.path).is_dir():
            return read_model_config(model.path, None)
        if isinstance(file := try_to_load_from_cache(model.path, "config.json", revision=model.revision), str):
            return read_model_config(str(Path(file).parent), None)
    return {}


def _tokens(keys: Keys) -> None:
    special, model = keys.section("special_tokens"), keys.translation.config.model
    special.carry("eos_token", "model.eos_token")
    special.carry("pad_token", "model.pad_token")
    model.new_tokens += special.take("additional_special_tokens", [], list[str])
    for key, usual in USUAL_TOKENS.items():
        special.lose_unless(key, usual, "The tokenizer's own is kept, which is the same if this only restates it.")
    special.finish()


def _adapter(keys: Keys) -> None:
    adapter, name = keys.translation.config.adapter, keys.take("adapter") or None
    is_4bit, is_8bit = keys.take("load_in_4bit") or name == "qlora", keys.take("load_in_8bit")
    if name is None:
        adapter.name = "none"
        for key in ("load_in_4bit", "load_in_8bit", "gptq"):
            keys.lose_unless(key, (False,), "A quantized base needs an adapter.")
        for key in ("lora_target_modules", "lora_target_linear", "peft_use_dora"):
            keys.skip(key, "there is no adapter")
        _unfrozen(keys)
        return
    if name not in ("lora", "qlora"):
        keys.lose("adapter", "LoRA stands in for it.")
    adapter.name = "gptq_lora" if keys.take("gptq") else "qlora" if is_4bit else "lora8bit" if is_8bit else "lora"
    if keys.take("peft_use_dora"):
        adapter.name, adapter.quantization = "dora", "nf4" if is_4bit else "int8" if is_8bit else "auto"
        keys.lose_unless("gptq", (False,), "DoRA does not train on a GPTQ base.")
    if is_4bit:
        arguments = keys.section("bnb_config_kwargs")
        adapter.double_quant = arguments.take("bnb_4bit_use_double_quant", True, bool)
        if arguments.take("bnb_4bit_quant_type", "nf4") != "nf4":
            arguments.carry("bnb_4bit_quant_type", "adapter.quantization")
        for key in ("bnb_4bit_quant_storage", "bnb_4bit_compute_dtype"):
            arguments.skip(key, "they follow hardware.dtype")
        arguments.finish()
        keys.skip("quantize_moe_experts", "a 4-bit base has 4-bit experts")
    elif is_8bit:
        adapter.int8_threshold = 6.0
        keys.lose_unless("quantize_moe_experts", (False,), "Experts are quantized to 4 bits only, by adapter=qlora.")
    keys.lose_unless("peft_init_lora_weights", (True,), "LoRA starts from its usual random A and zero B.")
    if keys.take("unfrozen_parameters"):
        keys.lose("unfrozen_parameters", "Beside an adapter, adapter.full_modules names what is trained whole.")
    _targets(keys)


def _targets(keys: Keys) -> None:
    adapter = keys.translation.config.adapter
    modules = keys.take("lora_target_modules", [], list[str])
    if keys.take("lora_target_linear") or modules == ["all-linear"]:
        if {"embed_tokens", "lm_head"} & set(modules):
            keys.lose("lora_target_modules", "List the linear layers beside these in adapter.targets.")
    elif modules:
        adapter.targets = modules
    else:
        keys.note("adapter", "No layers are named, so every linear layer gets an adapter.")
    if parameters := keys.take("lora_target_parameters", [], list[str]):
        stacks = {name.rpartition("experts.")[2] for name in parameters if "experts." in name}
        if stacks == {"gate_up_proj", "down_proj"} and len(parameters) == 2 and not re.search(r"\d", str(parameters)):
            adapter.experts = True
        else:
            keys.lose("lora_target_parameters", "adapter.experts=true adapts both stacks of every layer's experts.")


def _unfrozen(keys: Keys) -> None:
    """Axolotl matches from the start of a name. A checkpoint with towers is loaded here without their wrapper."""
    patterns = keys.take("unfrozen_parameters", [], list[str])
    if any(re.search(ROWS, pattern) for pattern in patterns):
        keys.lose("unfrozen_parameters", "A weight is frozen whole, not by rows.")
    for pattern in patterns:
        pattern = re.sub(r"language_model\.(\*$)?", r"(language_model\\.)?", re.sub(ROWS, "", pattern.lstrip("^")))
        keys.translation.config.adapter.unfreeze.append(f"^{pattern}")


def _qat(keys: Keys) -> None:
    if not keys.values.get("qat"):
        return
    section, qat = keys.section("qat"), keys.translation.config.qat
    qat.enabled, qat.weights, qat.activations = True, "int8", "none"
    for (key, supported), ours in zip(QAT_DTYPES.items(), ("qat.weights", "qat.activations"), strict=True):
        if section.take(key) in (None, *supported):
            section.carry(key, ours)
        else:
            section.lose(key, "QAT has int4 or int8 weights, and int8 activations.")
    section.carry("group_size", "qat.group_size")
    qat.start_step = section.take("fake_quant_after_n_steps", 0, int) + 1
    section.finish()


def _plugins(keys: Keys) -> None:
    for plugin in keys.take("plugins", [], list[str]):
        package = plugin.removeprefix("axolotl.integrations.").partition(".")[0]
        if package in INCIDENTAL_PLUGINS:
            keys.translation.not_needed.setdefault("plugins for speed or logging", []).append(plugin.rpartition(".")[2])
        else:
            keys.translation.lost.append(f"plugins: {plugin}. Axolotl's plugins do not run here.")
