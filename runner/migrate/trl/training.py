"""Translates TRL's keys for training that transformers lacks: its launcher, its sampling and its variables."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from runner.config.composition.experiments import read_config_file
from runner.methods.online import OnlineMethod
from runner.migrate.training_arguments import translate_training_arguments
from runner.migrate.translation import KeyReader

_WANDB_VARIABLES = {"WANDB_PROJECT": "wandb.project", "WANDB_ENTITY": "wandb.entity"}


def translate_training(keys: KeyReader, defaults: Mapping[str, Any], gpus: int | None, folder: Path) -> None:
    """Fill in the `train`, `hardware` and `wandb` sections. `defaults` are those of TRL's command.

    `gpus` is how many TRL would run on. `folder` holds its config, and perhaps files that it names.
    """
    _translate_activation_memory(keys)
    launched = _translate_launcher(keys, folder)
    is_packed = bool(keys.values.get("packing"))
    translate_training_arguments(keys, defaults, gpus or launched, folder, is_packed=is_packed)
    _check_generation_batch(keys)
    _translate_environment(keys)


def _translate_activation_memory(keys: KeyReader) -> None:
    """Translate gradient checkpointing, which TRL has on by default and under two names."""
    is_on = keys.take("gradient_checkpointing", keys.take("activation_checkpointing", True, bool), bool)
    keys.translation.config.train.gradient_checkpointing = is_on
    for key in ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"):
        keys.record_not_needed(key, "checkpointing is not reentrant, and the gradients are the same")
    if keys.take("activation_offloading"):
        keys.note("activation_offloading", "Activations stay on the GPU, which takes more of its memory.")


def _translate_launcher(keys: KeyReader, folder: Path) -> int | None:
    """Translate the keys that TRL passes to accelerate, and return the number of processes if they give it."""
    hardware = keys.translation.config.hardware
    launcher = _accelerate_config(keys, folder)
    if launcher.take("distributed_type") == "FSDP":
        hardware.strategy = "fsdp"
        hardware.cpu_offload = launcher.section("fsdp_config").take("fsdp_offload_params", False, bool)
    elif launcher.values.get("deepspeed_config"):
        zero = launcher.section("deepspeed_config")
        if stage := zero.take("zero_stage", 0, int):
            hardware.strategy = f"zero{max(stage, 2)}"
        devices = [zero.take(key, "none") for key in ("offload_optimizer_device", "offload_param_device")]
        hardware.cpu_offload = devices != ["none", "none"]
        if zero.take("deepspeed_config_file"):
            zero.record_lost("deepspeed_config_file", "Name that file under the key deepspeed, and convert again.")

    # GPUs that share one sequence see the same rows, so these change the batch.
    parallelism = launcher.section("parallelism_config")
    for key in ("parallelism_config_cp_size", "parallelism_config_sp_size"):
        if parallelism.take(key, 1, int) > 1:
            parallelism.copy_to(key, "hardware.context_parallel")
    why = "Each GPU has rows of its own here. Divide train.batch_size by this number."
    parallelism.record_lost_unless("parallelism_config_tp_size", (1,), why)

    if keys.take("num_machines", launcher.take("num_machines", 1, int), int) > 1:
        keys.note("num_machines", "The batch is that of all of them. hardware.nodes runs on several.")
    processes: int | None = keys.take("num_processes", launcher.take("num_processes", None, int), int)
    return processes


def _accelerate_config(keys: KeyReader, folder: Path) -> KeyReader:
    """Return a reader for the file or the preset of TRL's that `accelerate_config` names. Without one it is empty."""
    values = {}
    if name := keys.take("accelerate_config", None, str):
        preset = Path(str(files("trl"))) / "accelerate_configs" / f"{name}.yaml"
        file = next((file for file in (Path(name), folder / name, preset) if file.is_file()), None)
        if file is None:
            keys.record_lost("accelerate_config", "The file is not here. Set hardware.strategy, and give --gpus N.")
        else:
            values = read_config_file(file)
    return KeyReader(values, keys.translation, "accelerate_config.")


def _check_generation_batch(keys: KeyReader) -> None:
    """Record as lost the keys that make an online method sample for more than one step at a time."""
    config = keys.translation.config
    accumulation = keys.take("gradient_accumulation_steps", 1, int)
    method = config.rl_method
    if isinstance(method, OnlineMethod):
        why = "Each step has its own samples, unless rl_method.num_iterations repeats it."
        keys.record_lost_unless("steps_per_generation", (accumulation,), why)
        keys.record_lost_unless("generation_batch_size", (config.train.batch_size * method.num_generations,), why)


def _translate_environment(keys: KeyReader) -> None:
    """Translate the environment variables under `env`."""
    variables = keys.section("env")
    for name in variables.values:
        if name in _WANDB_VARIABLES:
            variables.copy_to(name, _WANDB_VARIABLES[name])
        else:
            variables.note(name, "An experiment sets no variables. If it is needed, set it in the shell.")
