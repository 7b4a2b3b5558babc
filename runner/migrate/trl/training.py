"""Translates TRL's keys for the batch, the schedule, the processes and the trackers."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from runner.config.composition.experiments import read_config_file
from runner.methods.online import OnlineMethod
from runner.migrate.training import (
    set_batch_size,
    translate_evaluation_and_saving,
    translate_optimizer,
    translate_scheduler,
    translate_sharding,
)
from runner.migrate.translation import KeyReader

_WANDB_VARIABLES = {"WANDB_PROJECT": "wandb.project", "WANDB_ENTITY": "wandb.entity"}


def translate_training(keys: KeyReader, defaults: Mapping[str, Any], gpus: int | None, folder: Path) -> None:
    """Fill in the `train`, `hardware` and `wandb` sections. `defaults` are those of TRL's command.

    `gpus` is how many TRL would run on. `folder` holds its config, and perhaps files that it names.
    """
    config = keys.translation.config
    train = config.train
    if train.max_steps is not None and train.max_steps < 1:  # transformers' way to leave it unset
        train.max_steps = None
    translate_optimizer(keys, "optim")
    _translate_schedule(keys, defaults)
    _translate_activation_memory(keys)
    _translate_intervals(keys, defaults)
    if keys.take("use_cpu", False, bool):
        config.hardware.device = "cpu"

    launched = _translate_launcher(keys, folder)
    translate_sharding(keys, folder)
    _translate_batch_size(keys, defaults, gpus or launched)
    _translate_trackers(keys)


def _translate_schedule(keys: KeyReader, defaults: Mapping[str, Any]) -> None:
    """Translate the learning rate's schedule and its warm-up."""
    name = keys.take("lr_scheduler_type", defaults["lr_scheduler_type"], str)
    translate_scheduler(keys, "lr_scheduler_type", name)
    steps = keys.take("warmup_steps", 0.0, float)  # below 1 it is a fraction, as ours is
    ratio = keys.take("warmup_ratio", 0.0, float)
    if name == "constant":
        for key in ("warmup_steps", "warmup_ratio"):
            keys.record_not_needed(key, "transformers' constant schedule has no warm-up")
    elif not steps and ratio >= 1:
        keys.record_lost("warmup_ratio", "train.warmup is a fraction below 1, or a number of steps.")
    else:
        keys.translation.config.train.warmup = steps or ratio


def _translate_activation_memory(keys: KeyReader) -> None:
    """Translate gradient checkpointing, which TRL has on by default and under two names."""
    is_on = keys.take("gradient_checkpointing", keys.take("activation_checkpointing", True, bool), bool)
    keys.translation.config.train.gradient_checkpointing = is_on
    for key in ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"):
        keys.record_not_needed(key, "checkpointing is not reentrant, and the gradients are the same")
    if keys.take("activation_offloading"):
        keys.note("activation_offloading", "Activations stay on the GPU, which takes more of its memory.")


def _translate_intervals(keys: KeyReader, defaults: Mapping[str, Any]) -> None:
    """Translate how often the run evaluates and saves."""
    train = keys.translation.config.train
    strategy = keys.values.get("eval_strategy") or keys.values.get("evaluation_strategy")
    if strategy == "steps" and not train.eval_every:
        keys.set("train.eval_every", keys.take("logging_steps", defaults["logging_steps"]), "logging_steps")
    elif strategy != "steps" and train.eval_every:
        train.eval_every = 0
        keys.record_not_needed("eval_steps", "eval_strategy is not steps")
    if train.max_steps:
        train.epochs = 1.0
        keys.record_not_needed("num_train_epochs", "max_steps wins")
    translate_evaluation_and_saving(keys)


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


def _translate_batch_size(keys: KeyReader, defaults: Mapping[str, Any], gpus: int | None) -> None:
    """Read the sizes that make up one of TRL's steps, and set the global batch."""
    config = keys.translation.config
    key = "per_device_train_batch_size"
    micro = keys.take(key, defaults[key], int)
    accumulation = keys.take("gradient_accumulation_steps", 1, int)
    set_batch_size(keys, key, micro, accumulation, gpus, is_packed=bool(keys.values.get("packing")))

    method = config.rl_method
    if isinstance(method, OnlineMethod):
        why = "Each step has its own samples, unless rl_method.num_iterations repeats it."
        keys.record_lost_unless("steps_per_generation", (accumulation,), why)
        keys.record_lost_unless("generation_batch_size", (config.train.batch_size * method.num_generations,), why)


def _translate_trackers(keys: KeyReader) -> None:
    """Translate `report_to`, and the environment variables under `env`."""
    config = keys.translation.config
    variables = keys.section("env")
    for name in variables.values:
        if name in _WANDB_VARIABLES:
            variables.copy_to(name, _WANDB_VARIABLES[name])
        else:
            variables.note(name, "An experiment sets no variables. If it is needed, set it in the shell.")

    keys.record_not_needed("project", "it names a project of Trackio")
    trackers = set(keys.take("report_to", [], list[str])) - {"none"}
    if trackers & {"wandb", "all"}:
        config.wandb.mode = "online"
    config.tensorboard = bool(trackers & {"tensorboard", "all"})
    for tracker in sorted(trackers - {"wandb", "tensorboard", "all"}):
        keys.note("report_to", f"A plugin's tracker can send the metrics to {tracker}.")
