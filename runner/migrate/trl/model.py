"""Translates TRL's keys for the model: how it is loaded, its adapter, its quantization and its dropout."""

from collections.abc import Mapping
from typing import Any

from runner.migrate.model import (
    choose_lora,
    drop_needless_trust,
    loaded_bits,
    local_model_config,
    translate_dropout,
    translate_earlier_run,
    translate_lora_targets,
    translate_resuming,
)
from runner.migrate.translation import KeyReader
from runner.models.base.files import EXPERT_COUNT_KEYS

_ADAPTER_KEYS = ("lora_target_modules", "lora_target_parameters", "use_dora")
_FOUR_BIT_KEYS = ("bnb_4bit_quant_type", "use_bnb_nested_quant")


def translate_model(keys: KeyReader, defaults: Mapping[str, Any]) -> None:
    """Fill in the `model` and `adapter` sections. `defaults` are those of TRL's command."""
    config = keys.translation.config
    if not keys.values.get("model_name_or_path"):
        keys.record_lost("model_name_or_path", "The config names no model, so the default is used. Set model.path.")
    loading = keys.section("model_init_kwargs")
    loading.copy_to("revision", "model.revision")
    loading.copy_to("trust_remote_code", "model.trust_remote_code")
    _translate_precision(keys, loading)
    loading.finish()
    translate_resuming(keys)

    model_config = local_model_config(config.model)
    _translate_adapter(keys, model_config.get("model_type"))
    is_disabled = keys.take("disable_dropout", defaults.get("disable_dropout", False), bool)
    translate_dropout(keys, "model_name_or_path", is_disabled=is_disabled)

    # TRL adds a mixture's balancing loss with the weight in the model's own config, unless it is given another.
    if "router_aux_loss_coef" in defaults and any(model_config.get(key) for key in EXPERT_COUNT_KEYS):
        config.model.router_aux_loss_coef = float(model_config.get("router_aux_loss_coef") or 0)
    keys.copy_to("router_aux_loss_coef", "model.router_aux_loss_coef")
    drop_needless_trust(keys)
    translate_earlier_run(keys)


def _translate_precision(keys: KeyReader, loading: KeyReader) -> None:
    """Set `hardware.dtype` and `train.tf32` if TRL would compute in fp32, which takes `bf16: false`."""
    config = keys.translation.config
    # Each is taken, whichever decides. The later ones win.
    stored = [reader.take(key) for reader in (keys, loading) for key in ("torch_dtype", "dtype")]
    weights = next(filter(None, reversed(stored)), "float32")
    is_mixed = keys.take("bf16", True, bool) or keys.take("fp16", False, bool)
    if weights == "float32" and not is_mixed and keys.take("mixed_precision") not in ("bf16", "fp16"):
        config.hardware.dtype = "fp32"
        config.train.tf32 = keys.take("tf32") is True
    else:
        keys.record_not_needed("tf32", "it matters in fp32 only")


def _translate_adapter(keys: KeyReader, model_type: str | None) -> None:
    """Choose the adapter and the quantization of its base, or full fine-tuning."""
    config = keys.translation.config
    adapter = config.adapter
    for key in ("bnb_4bit_quant_storage", "bnb_4bit_compute_dtype"):
        keys.record_not_needed(key, "they follow hardware.dtype")
    if not keys.take("use_peft", False, bool):
        adapter.name = "none"
        adapter.dropout = 0.0
        for key in ("load_in_4bit", "load_in_8bit"):
            keys.record_lost_unless(key, (False,), "A quantized base needs an adapter.")
        for key in (*_ADAPTER_KEYS, *_FOUR_BIT_KEYS, "lora_dropout"):
            keys.record_not_needed(key, "there is no adapter without use_peft")
        return

    bits = loaded_bits(keys)
    if bits == 4:
        adapter.double_quant = keys.take("use_bnb_nested_quant", False, bool)
    else:
        for key in _FOUR_BIT_KEYS:
            keys.record_not_needed(key, "the base is not loaded in 4 bits")
    four_bit_type = keys.take("bnb_4bit_quant_type", "nf4", str)
    choose_lora(adapter, bits, use_dora=keys.take("use_dora", False, bool), four_bit_type=four_bit_type)

    if config.rl_method.scalar_head:  # its head is always trained
        adapter.full_modules = [name for name in adapter.full_modules if name != "score"]
    if not keys.values.get("lora_target_modules"):
        keys.values["lora_target_modules"] = _peft_targets(keys, model_type)
    translate_lora_targets(keys)


def _peft_targets(keys: KeyReader, model_type: str | None) -> list[str]:
    """Return the layers that peft adapts when none are named, and note them."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    targets = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(str(model_type))
    which = "this model"
    if targets is None:
        targets = ["q_proj", "v_proj"]
        which = "most models"
    keys.note("lora_target_modules", f"There are none, and peft then adapts {', '.join(targets)} of {which}.")
    return list(targets)
