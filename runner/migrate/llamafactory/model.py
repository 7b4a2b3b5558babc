"""Translates LLaMA-Factory's keys for the model: its tokens, its adapter, its quantization and its reference."""

import re
import shlex

from runner.core.errors import command
from runner.migrate.llamafactory.lists import take_list
from runner.migrate.model import (
    choose_lora,
    drop_needless_trust,
    local_model_config,
    translate_dropout,
    translate_earlier_run,
    translate_resuming,
)
from runner.migrate.translation import KeyReader

_LORA_KEYS = ("lora_target", "additional_target", "use_dora", "create_new_adapter", "loraplus_lr_embedding")
_FREEZE_KEYS = ("freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules")
_QUANTIZATION_KEYS = ("quantization_method", "quantization_type", "double_quantization")
# What a saved adapter decides. LLaMA-Factory ignores its own keys for these when it goes on training one.
_SHAPE_KEYS = ("adapter.r", "adapter.alpha", "adapter.use_rslora", "adapter.targets", "adapter.full_modules")
_LAYER_COUNT_KEYS = ("num_hidden_layers", "num_layers", "n_layer")


def translate_model(keys: KeyReader) -> None:
    """Fill in the `model` and `adapter` sections, and `init_from`."""
    config = keys.translation.config
    config.model.new_tokens = take_list(keys, "add_tokens") + take_list(keys, "add_special_tokens")
    keys.record_lost_unless(
        "init_special_tokens", ("noise_init",), "A new token starts near the pieces of its spelling."
    )
    translate_resuming(keys)

    kind = keys.take("finetuning_type", "lora", str)
    if kind in ("full", "freeze"):
        _translate_full_tuning(keys)
    else:
        _translate_lora(keys, kind)
    if kind == "freeze":
        _translate_trained_layers(keys)
    else:
        for key in _FREEZE_KEYS:
            keys.record_not_needed(key, "finetuning_type is not freeze")

    _translate_earlier_adapter(keys)
    _translate_reference(keys)
    is_disabled = keys.values.get("stage") in ("dpo", "kto")
    translate_dropout(keys, "model_name_or_path", is_disabled=is_disabled)
    drop_needless_trust(keys)
    translate_earlier_run(keys)


def _translate_full_tuning(keys: KeyReader) -> None:
    """Train the model's own weights."""
    translation = keys.translation
    translation.config.adapter.name = "none"
    if "adapter.r" not in translation.origins:
        translation.reset("adapter.r")
    if keys.take("quantization_bit"):
        keys.record_lost("quantization_bit", "A quantized base needs an adapter.")
    for key in (*_LORA_KEYS, *_QUANTIZATION_KEYS):
        keys.record_not_needed(key, "there is no adapter")
    keys.record_not_needed("resize_vocab", "the vocabulary grows with model.new_tokens")


def _translate_lora(keys: KeyReader, kind: str) -> None:
    """Translate the adapter's shape and layers, and the quantization of its base. `kind` is the `finetuning_type`."""
    translation = keys.translation
    adapter = translation.config.adapter
    if kind != "lora":
        keys.record_lost("finetuning_type", "LoRA stands in for it.")
    for key in ("oft_rank", "oft_block_size", "oft_target", "module_dropout"):
        keys.record_not_needed(key, "they belong to a feature that is lost or off")
    if "adapter.alpha" not in translation.origins:
        adapter.alpha = 2.0 * adapter.r
    _translate_quantization(keys)

    targets = take_list(keys, "lora_target")
    if targets not in ([], ["all"]):
        adapter.targets = targets
    if "embed_tokens" not in targets:
        keys.record_not_needed("loraplus_lr_embedding", "no embedding has an adapter")

    adapter.full_modules = take_list(keys, "additional_target")
    if keys.take("resize_vocab", False, bool) and not adapter.full_modules:
        adapter.full_modules = ["embed_tokens", "lm_head"]
        keys.note(
            "resize_vocab",
            "LLaMA-Factory then trains the embedding and the head whole, and so does the experiment. With "
            "'adapter.full_modules=[]', only the rows of new tokens are trained.",
        )


def _translate_quantization(keys: KeyReader) -> None:
    """Choose the adapter by how its base is quantized: already in its files, or as it is loaded."""
    config = keys.translation.config
    adapter = config.adapter
    bits = keys.take("quantization_bit", None, int)
    if bits not in (None, 4, 8):
        keys.record_lost("quantization_bit", "bitsandbytes quantizes to 4 or 8 bits, and 4 stands in for it.")
        bits = 4
    if bits:
        keys.record_lost_unless("quantization_method", ("bnb", "bitsandbytes"), "bitsandbytes stands in for it.")
    if bits == 4:
        adapter.double_quant = keys.take("double_quantization", True, bool)
    four_bit_type = keys.values.get("quantization_type") or "nf4"
    choose_lora(adapter, bits, use_dora=keys.take("use_dora", False, bool), four_bit_type=str(four_bit_type))
    if bits == 4:
        keys.take("quantization_type")
    for key in _QUANTIZATION_KEYS:
        if keys.is_unread(key):
            keys.record_not_needed(key, "the base is not loaded in 4 bits")

    stored = _stored_quantization(keys)
    if stored == "gptq" and adapter.name == "lora":
        adapter.name = "gptq_lora"
    elif stored in ("awq", "aqlm"):
        fix = f"A base in {stored.upper()} cannot be trained. Name the unquantized model, with adapter=qlora."
        keys.record_lost("model_name_or_path", fix)


def _stored_quantization(keys: KeyReader) -> str | None:
    """Return the method by which the model's files are quantized, from its config.json or else from its name."""
    model = keys.translation.config.model
    if settings := local_model_config(model):
        return (settings.get("quantization_config") or {}).get("quant_method")
    named = re.search("gptq|awq|aqlm", model.path.rpartition("/")[2].lower())
    if named is None:
        return None
    return named[0]


def _translate_trained_layers(keys: KeyReader) -> None:
    """Set `adapter.unfreeze` to the last layers, or with a negative count to the first, and to the extra modules."""
    config = keys.translation.config
    count = keys.take("freeze_trainable_layers", 2, int)
    modules = take_list(keys, "freeze_trainable_modules")
    extra = take_list(keys, "freeze_extra_modules")
    settings = local_model_config(config.model)
    settings = settings.get("text_config") or settings
    total = next((settings[key] for key in _LAYER_COUNT_KEYS if settings.get(key)), None)
    if total is None:
        download = f"hf download {shlex.quote(config.model.path)} config.json"
        why = f"The number of layers is unknown, so all are trained. Run `{download}`, and convert again."
        keys.record_lost("finetuning_type", why)
        return

    layers = range(min(-count, total))
    if count > 0:
        layers = range(max(total - count, 0), total)
    pattern = rf"\.({'|'.join(map(str, layers))})\."
    if modules and "all" not in modules:
        pattern += f"({'|'.join(map(re.escape, modules))})"
    if layers:
        config.adapter.unfreeze.append(pattern)
    config.adapter.unfreeze += map(re.escape, extra)


def _translate_earlier_adapter(keys: KeyReader) -> None:
    """Translate `adapter_name_or_path`. LLaMA-Factory goes on training the last adapter, and merges the others."""
    translation = keys.translation
    adapters = take_list(keys, "adapter_name_or_path")
    folder = keys.take("adapter_folder", None, str)
    is_new = keys.take("create_new_adapter", False, bool)
    if not adapters:
        return

    last = adapters[-1]
    if folder:
        last = f"{last}/{folder}"
    merging = (
        f"run `{command('export', adapters[0], 'merged')}`, set `model_name_or_path: merged` in the config, take "
        f"{adapters[0]} out of adapter_name_or_path, and convert again."
    )
    if len(adapters) > 1:
        keys.record_lost("adapter_name_or_path", f"Only the last adapter is loaded. To keep the first, {merging}")
    elif is_new:
        why = "The experiment starts from the same model, but trains the earlier adapter and adds no new one."
        keys.record_lost("create_new_adapter", f"{why} For a new one, {merging}")
    translation.config.init_from = last
    for our_key in _SHAPE_KEYS:
        translation.reset(our_key)
    keys.note("adapter_name_or_path", "It goes on training, so its own rank, alpha and layers apply.")


def _translate_reference(keys: KeyReader) -> None:
    """Record as lost a reference model that is not the model as training begins, which ours always is."""
    config = keys.translation.config
    model = keys.take("ref_model", None, str)
    adapters = take_list(keys, "ref_model_adapters")
    if not config.rl_method.uses_reference:
        for key in ("ref_model", "ref_model_adapters", "ref_model_quantization_bit"):
            keys.record_not_needed(key, "the loss has no reference model")
        return

    if model is None:
        for key in ("ref_model_adapters", "ref_model_quantization_bit"):
            keys.record_not_needed(key, "LLaMA-Factory reads them with a ref_model only")
        # Under a new adapter, LLaMA-Factory's reference has the earlier ones merged into it, and so equals ours.
        if config.init_from and config.adapter.name != "none" and not keys.take("create_new_adapter", False, bool):
            keys.record_lost(
                "adapter_name_or_path",
                "The experiment goes on training this adapter, and can be run as it is. Only the reference model "
                "differs: LLaMA-Factory's is the base model without the adapter, and here it is the model with the "
                "adapter, as is usual after SFT.",
            )
        return

    same_bits = keys.take("ref_model_quantization_bit", None, int) == keys.take("quantization_bit", None, int)
    if model == config.model.path and adapters == take_list(keys, "adapter_name_or_path") and same_bits:
        keys.record_not_needed("ref_model", "the reference is the model as training begins")
    else:
        keys.record_lost("ref_model", "The reference is always the model as training begins.")
