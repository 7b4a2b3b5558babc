"""Translates transformers' `TrainingArguments`, which TRL and LLaMA-Factory both take under their own names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.migrate.training import (
    check_stable_steps,
    evaluation_strategy,
    set_batch_size,
    translate_evaluation_and_saving,
    translate_optimizer,
    translate_scheduler,
    translate_sharding,
)
from runner.migrate.translation import KeyReader


def translate_training_arguments(
    keys: KeyReader, defaults: Mapping[str, Any], gpus: int | None, folder: Path, *, is_packed: bool
) -> None:
    """Fill in the `train`, `hardware` and `wandb` sections. The renamed keys and the data must have been translated.

    `defaults` are the peer's values for the keys that a config leaves out. `gpus` is how many it would run on, and
    `folder` holds its config. With `is_packed`, its batch counts sequences that are filled with several rows.
    """
    translation = keys.translation
    train = translation.config.train
    if train.lr is None:
        train.lr = defaults["learning_rate"]
    if "train.epochs" not in translation.origins:
        train.epochs = defaults["num_train_epochs"]
    if train.max_steps is not None and train.max_steps < 1:  # transformers' way to leave it unset
        train.max_steps = None
    for key in ("use_cpu", "no_cuda"):
        if keys.take(key, False, bool):
            translation.config.hardware.device = "cpu"
    keys.record_lost_unless("average_tokens_across_devices", (True,), "The loss is a mean over the whole step.")
    keys.record_not_needed("full_determinism", "it only makes the rounding repeatable")
    keys.record_not_needed("data_seed", "train.seed orders the rows")

    _translate_half_precision(keys)
    translate_optimizer(keys, "optim")
    _translate_schedule(keys, defaults)
    check_stable_steps(keys)
    _translate_intervals(keys, defaults)
    translate_sharding(keys, folder)
    key = "per_device_train_batch_size"
    micro = keys.take(key, defaults[key], int)
    accumulation = keys.take("gradient_accumulation_steps", 1, int)
    set_batch_size(keys, key, micro, accumulation, gpus, is_packed=is_packed)
    _translate_trackers(keys)


def _translate_half_precision(keys: KeyReader) -> None:
    """Account for the keys that turn on 16-bit training, and leave `hardware.dtype` at `auto`.

    Nearly every config has one. `auto` trains in 16 bits on any GPU, and also lets the experiment be tried on a CPU.
    """
    for key in ("bf16", "pure_bf16", "mixed_precision"):
        if keys.take(key) not in (None, False, "no"):
            keys.record_not_needed(key, "hardware.dtype=auto is bf16 on a GPU that has it, and fp16 on an older one")
    if keys.take("fp16", False, bool):
        keys.note("fp16", "Only a GPU without bf16 trains in fp16, unless you set hardware.dtype=fp16.")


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


def _translate_intervals(keys: KeyReader, defaults: Mapping[str, Any]) -> None:
    """Translate how often the run evaluates and saves."""
    train = keys.translation.config.train
    strategy = evaluation_strategy(keys)
    if strategy == "steps" and not train.eval_every:
        keys.set("train.eval_every", keys.take("logging_steps", defaults["logging_steps"]), "logging_steps")
    elif strategy != "steps" and train.eval_every:
        train.eval_every = 0
        keys.record_not_needed("eval_steps", "eval_strategy is not steps")
    if train.keep_checkpoints < 1:  # transformers' way to keep them all
        keys.translation.reset("train.keep_checkpoints")
        keys.note(
            "save_total_limit", f"The last {train.keep_checkpoints} are kept. Raise train.keep_checkpoints for more."
        )
    if train.max_steps:
        train.epochs = 1.0
        keys.record_not_needed("num_train_epochs", "max_steps wins")
    translate_evaluation_and_saving(keys)


def _translate_trackers(keys: KeyReader) -> None:
    """Translate `report_to`."""
    config = keys.translation.config
    keys.record_not_needed("project", "it names a project of Trackio")
    trackers = set(keys.take("report_to", [], list[str])) - {"none"}
    if trackers & {"wandb", "all"}:
        config.wandb.mode = "online"
    config.tensorboard = bool(trackers & {"tensorboard", "all"})
    for tracker in sorted(trackers - {"wandb", "tensorboard", "all"}):
        keys.note("report_to", f"A plugin's tracker can send the metrics to {tracker}.")
