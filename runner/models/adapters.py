"""Puts the run's adapter on a base model, new or continued from `init_from`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import (
    LoraConfig,
    PeftModel,
    PromptTuningConfig,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.tuners.tuners_utils import BaseTunerLayer

from runner.config.schema import RunConfig
from runner.errors import Refusal, did_you_mean
from runner.models.start import Start, read_json

TRAINED, REFERENCE = "default", "reference"

# Settings of a stored adapter that change what its weights mean, and that a run has no key for.
CARRIED_OVER = ("use_rslora", "rank_pattern", "alpha_pattern", "lora_bias")


def peft_config(config: RunConfig, start: Start, model: Any = None) -> Any:
    adapter = config.adapter
    task = "SEQ_CLS" if config.rl_method.scalar_head else "CAUSAL_LM"
    if adapter.name == "prompt_tuning":
        return PromptTuningConfig(task_type=task, num_virtual_tokens=adapter.virtual_tokens, revision=start.revision)
    stored = read_json(start.adapter / "adapter_config.json") if start.adapter else {}
    return LoraConfig(
        task_type=task,
        r=adapter.r,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        target_modules=adapter.targets or _gptq_layers(model) or "all-linear",
        use_dora=adapter.name == "dora",
        revision=start.revision,
        **{key: stored[key] for key in CARRIED_OVER if key in stored},
    )


def _gptq_layers(model: Any) -> list[str]:
    """peft does not count these as linear layers."""
    modules = model.named_modules() if model is not None else []
    return sorted({name.rpartition(".")[2] for name, module in modules if hasattr(module, "qweight")})


def with_adapter(model: Any, config: RunConfig, start: Start) -> Any:
    """The model to train. Equal seeds give equal adapters on every process and engine."""
    if config.adapter.name == "none":
        return merged(model, start.adapter).requires_grad_(True) if start.adapter and _has_data(model) else model
    _check_targets(model, config.adapter.targets or [])
    torch.manual_seed(config.train.seed)
    try:
        model = get_peft_model(model, peft_config(config, start, model))
    except ValueError as error:
        raise Refusal(f"adapter={config.adapter.name} does not fit {config.model.path}: {error}") from error
    for parameter in model.parameters():
        if parameter.requires_grad:  # peft leaves a scalar head in the base's dtype
            parameter.data = parameter.data.float()
    if start.adapter and _has_data(model):
        _load_weights(model, start.adapter)
    return model


def merged(model: Any, adapter: Path) -> Any:
    settings = LoraConfig.from_pretrained(str(adapter))
    if model.get_output_embeddings() is None and settings.task_type != "SEQ_CLS":
        settings.task_type = None  # a language model's adapter under a new scalar head
    return PeftModel.from_pretrained(model, str(adapter), config=settings).merge_and_unload()


def add_reference_adapter(model: Any) -> None:
    """Keep a frozen copy of the adapter as it is now."""
    model.add_adapter(REFERENCE, copy.deepcopy(model.peft_config[TRAINED]))
    if _has_data(model):
        set_peft_model_state_dict(model, get_peft_model_state_dict(model, adapter_name=TRAINED), adapter_name=REFERENCE)
    model.set_adapter(TRAINED)


@contextmanager
def starting_policy(model: Any) -> Iterator[None]:
    """Run a PEFT model as it was before training."""
    if REFERENCE not in model.peft_config:
        with model.disable_adapter():
            yield
        return
    model.set_adapter(REFERENCE, inference_mode=True)
    try:
        yield
    finally:
        model.set_adapter(TRAINED)


def _has_data(model: Any) -> bool:
    """Under FSDP, all processes but the first build the model empty and are sent its weights later."""
    return not next(model.parameters()).is_meta


def _check_targets(model: Any, targets: list[str]) -> None:
    """peft objects only when no target matches, so one misspelt name among several would pass."""
    names = [name for name, _ in model.named_modules()]
    leaves = sorted({name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")})
    for target in targets:
        if not any(name == target or name.endswith(f".{target}") for name in names):
            raise Refusal(
                f"adapter.targets names {target}, and the model has no such layer.{did_you_mean(target, leaves)} "
                f"Its layers are {', '.join(leaves)}."
            )


def _load_weights(model: Any, folder: Path) -> None:
    stored = load_peft_weights(str(folder), device="cpu")
    expected = get_peft_model_state_dict(model)

    def shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
        return {key: value.shape for key, value in weights.items() if ".score." not in key}

    if shapes(stored) != shapes(expected):
        theirs = {key.split(".lora_")[0].rpartition(".")[2] for key in stored if ".lora_" in key}
        ours = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}
        fix = f"adapter.targets=[{','.join(sorted(theirs))}]" if theirs != ours else "adapter=none to merge it"
        raise Refusal(f"The adapter in {folder} covers other layers or shapes than this run's. Set {fix}.")
    set_peft_model_state_dict(model, expected | stored)
