"""Translates what the peers' keys for the model have in common: the adapter, its layers and the dropout."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.config.sections.model import AdapterConfig, ModelConfig
from runner.core.errors import Refusal
from runner.migrate.json_files import read_json_file
from runner.migrate.translation import KeyReader
from runner.models.base.files import holds_run_or_adapter, read_model_config


def choose_lora(adapter: AdapterConfig, bits: int | None, *, use_dora: bool, four_bit_type: str = "nf4") -> None:
    """Choose LoRA or DoRA, on a base that bitsandbytes loads in 4 or 8 `bits`, or else as it is."""
    adapter.name = "lora"
    quantization = "auto"
    if bits == 4:
        adapter.name = "qlora"
        quantization = four_bit_type
    elif bits == 8:
        adapter.name = "lora8bit"
        quantization = "int8"
        adapter.int8_threshold = 6.0  # transformers' default
    if use_dora:
        adapter.name = "dora"
    if use_dora or quantization not in ("nf4", "int8"):
        adapter.quantization = quantization


def loaded_bits(keys: KeyReader) -> int | None:
    """Return the bits that transformers' `load_in_4bit` and `load_in_8bit` ask for, or None if neither is set."""
    is_4bit = keys.take("load_in_4bit", False, bool)
    is_8bit = keys.take("load_in_8bit", False, bool)
    if is_4bit:
        return 4
    if is_8bit:
        return 8
    return None


def translate_resuming(keys: KeyReader) -> None:
    """Record `resume_from_checkpoint` as lost, if it is set."""
    if keys.take("resume_from_checkpoint"):
        why = "Its optimizer state cannot be read. init_from starts from its weights."
        keys.record_lost("resume_from_checkpoint", why)


def translate_dropout(keys: KeyReader, model_key: str, *, is_disabled: bool) -> None:
    """Keep the adapter's and the model's dropout, unless the trainer disables it. `model_key` names the model."""
    config = keys.translation.config
    if is_disabled:
        if config.adapter.dropout and config.adapter.name != "none":
            config.adapter.dropout = 0.0
            trainer = f"{keys.translation.peer}'s trainer for {config.rl_method.name}"
            keys.note("lora_dropout", f"It is 0, because {trainer} turns it off.")
        return
    model_config = local_model_config(config.model)
    rates = [value for name, value in model_config.items() if name.endswith(("dropout", "pdrop"))]
    config.model.keep_dropout = any(rates)
    if not model_config:
        keys.note(model_key, "If its config.json has dropout, as few do, set model.keep_dropout=true.")


def translate_earlier_run(keys: KeyReader) -> None:
    """Make `model_name_or_path` the `init_from` if it is an earlier run's `output_dir`, as in DPO after SFT."""
    config = keys.translation.config
    if config.init_from is None and holds_run_or_adapter(Path(config.model.path)):
        config.init_from = config.model.path
        keys.translation.reset("model.path")
        keys.note("model_name_or_path", "It holds a run or an adapter, so the experiment continues from it.")


def drop_needless_trust(keys: KeyReader) -> None:
    """Turn `model.trust_remote_code` off if the model's files are here and name no code.

    Most configs have the key out of habit. A run that has it needs `--trust-code` each time that it is opened.
    """
    model = keys.translation.config.model
    folder = _local_folder(model)
    if not model.trust_remote_code or folder is None or model.tokenizer != "auto":
        return
    if not (folder / "tokenizer_config.json").is_file():
        return
    if not any("auto_map" in read_json_file(file) for file in folder.glob("*config.json")):
        model.trust_remote_code = False
        keys.record_not_needed("trust_remote_code", "the model has no code of its own")


def local_model_config(model: ModelConfig) -> dict[str, Any]:
    """Return the model's config.json from its folder or the hub's cache, where the peer has left it, or else {}."""
    if folder := _local_folder(model):
        with suppress(Refusal, ValueError):
            return read_model_config(str(folder), None)
    return {}


def _local_folder(model: ModelConfig) -> Path | None:
    """Return the folder on this machine that holds the model's config.json, or None if there is none."""
    from huggingface_hub import try_to_load_from_cache

    if Path(model.path, "config.json").is_file():
        return Path(model.path)
    with suppress(ValueError):  # the path is no id of the hub
        file = try_to_load_from_cache(model.path, "config.json", revision=model.revision)
        if isinstance(file, str):
            return Path(file).parent
    return None


def translate_lora_targets(keys: KeyReader) -> None:
    """Translate which layers and experts get an adapter."""
    adapter = keys.translation.config.adapter
    modules = keys.take("lora_target_modules", [], list[str])
    if keys.take("lora_target_linear") or modules == ["all-linear"]:
        if {"embed_tokens", "lm_head"} & set(modules):
            keys.record_lost("lora_target_modules", "List the linear layers beside these in adapter.targets.")
    elif modules:
        adapter.targets = modules
    else:
        keys.note("adapter", "No layers are named, so every linear layer gets an adapter.")

    parameters = keys.take("lora_target_parameters", [], list[str])
    if parameters:
        stacks = {name.rpartition("experts.")[2] for name in parameters if "experts." in name}
        if stacks == {"gate_up_proj", "down_proj"} and len(parameters) == 2 and not re.search(r"\d", str(parameters)):
            adapter.experts = True
        else:
            keys.record_lost(
                "lora_target_parameters", "adapter.experts=true adapts both stacks of every layer's experts."
            )
