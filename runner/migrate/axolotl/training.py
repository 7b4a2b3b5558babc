"""Translates Axolotl's keys for the batch, the optimizer, the schedule and the hardware."""

from pathlib import Path

from runner.migrate.training import (
    check_stable_steps,
    set_batch_size,
    translate_evaluation_and_saving,
    translate_optimizer,
    translate_scheduler,
    translate_sharding,
)
from runner.migrate.translation import KeyReader


def translate_training(keys: KeyReader, gpus: int | None, folder: Path) -> None:
    """Fill in the `train` and `hardware` sections.

    `gpus` is how many Axolotl would run on. `folder` holds its config, and perhaps a DeepSpeed file.
    """
    train = keys.translation.config.train
    if train.max_steps is not None and train.max_steps < 1:  # transformers' way to leave it unset
        train.max_steps = None
    translate_optimizer(keys, "optimizer")
    _translate_activation_memory(keys)
    _translate_schedule(keys)
    translate_evaluation_and_saving(keys)
    _translate_precision(keys)
    translate_sharding(keys, folder)
    _translate_batch_size(keys, gpus)


def _translate_batch_size(keys: KeyReader, gpus: int | None) -> None:
    """Read the sizes that make up one of Axolotl's steps, and set the global batch."""
    micro = keys.take("micro_batch_size", 1, int)
    accumulation = keys.take("gradient_accumulation_steps", None, int)
    if not accumulation:
        accumulation = keys.take("batch_size", micro, int) // max(micro, 1)

    workers = None
    if keys.values.get("use_ray"):
        workers = keys.take("ray_num_workers", None, int)
    is_packed = bool(keys.values.get("sample_packing"))
    set_batch_size(keys, "micro_batch_size", micro, accumulation, gpus or workers, is_packed=is_packed)


def _translate_activation_memory(keys: KeyReader) -> None:
    """Translate gradient checkpointing, and note the offloading that is not done here."""
    train = keys.translation.config.train
    if keys.take("activation_offloading") or keys.take("gradient_checkpointing"):
        train.gradient_checkpointing = True
    values_without_offloading = {"activation_offloading": (None, False), "gradient_checkpointing": (None, False, True)}
    for key, values in values_without_offloading.items():
        if keys.take(key) not in values:
            keys.note(key, "Layers are checkpointed, but their inputs stay on the GPU, which takes more of its memory.")
    if keys.take("layer_offloading"):
        keys.note("layer_offloading", "The layers stay on the GPU, unless FSDP has hardware.cpu_offload=true.")
    keys.record_not_needed(
        "gradient_checkpointing_kwargs", "checkpointing is not reentrant, and the gradients are the same"
    )
    keys.record_not_needed("selective_checkpointing", "whole layers are recomputed, and the gradients are the same")
    _translate_checkpointing_section(keys)


def _translate_checkpointing_section(keys: KeyReader) -> None:
    """Translate `activation_checkpointing`, which is true or a section, and replaces the older keys in Axolotl."""
    train = keys.translation.config.train
    if not isinstance(keys.values.get("activation_checkpointing"), dict):
        train.gradient_checkpointing |= keys.take("activation_checkpointing", False, bool)
        return
    section = keys.section("activation_checkpointing")
    train.gradient_checkpointing |= section.take("enabled", True, bool)
    for key in ("implementation", "reentrant", "kwargs", "selective"):
        section.record_not_needed(key, "whole layers are recomputed, and the gradients are the same")
    if section.take("offload"):
        section.note("offload", "Activations stay on the GPU, which takes more of its memory.")
    section.finish()


def _translate_schedule(keys: KeyReader) -> None:
    """Translate the learning rate's schedule, with its floor and its warm-up."""
    train = keys.translation.config.train
    name = keys.take("lr_scheduler", "cosine", str)
    if name != "cosine" and train.min_lr_ratio:
        train.min_lr_ratio = 0.0
        keys.record_not_needed("cosine_min_lr_ratio", "Axolotl reads it for the cosine schedule only")
    translate_scheduler(keys, "lr_scheduler", name)
    _translate_warmup(keys, name)
    check_stable_steps(keys)


def _translate_warmup(keys: KeyReader, scheduler: str) -> None:
    """Set `train.warmup`, which is a fraction or a number of steps. `scheduler` is Axolotl's `lr_scheduler`."""
    train = keys.translation.config.train
    steps = keys.take("warmup_steps", None, float)
    ratio = keys.take("warmup_ratio", None, float)
    if scheduler == "constant":
        for key in ("warmup_steps", "warmup_ratio"):
            keys.record_not_needed(key, "Axolotl's constant schedule has no warm-up")
    elif steps is None and ratio is None:
        train.warmup = 0.03
        if train.max_steps:
            train.warmup = min(int(0.03 * train.max_steps), 100)
        keys.note("warmup_ratio", "There is none, and Axolotl then warms up for 3% of the steps, 100 at most.")
    elif not steps and ratio and ratio >= 1:
        keys.record_lost("warmup_ratio", "train.warmup is a fraction below 1, or a number of steps.")
    elif steps == 1:
        train.warmup = 2.0  # Axolotl makes two steps of one
    else:
        train.warmup = steps or ratio or 0.0


def _translate_precision(keys: KeyReader) -> None:
    """Set `hardware.dtype` and `train.tf32`."""
    config = keys.translation.config
    # Each is taken, whichever decides.
    bf16 = keys.take("bf16", "auto")
    bfloat16 = keys.take("bfloat16")
    fp16 = keys.take("fp16")
    float16 = keys.take("float16")
    float32 = keys.take("float32")
    if bf16 in (True, "full") or bfloat16:
        config.hardware.dtype = "bf16"
    elif fp16 or float16:
        config.hardware.dtype = "fp16"
    elif not bf16 or float32:
        config.hardware.dtype = "fp32"

    if config.hardware.dtype == "fp32":
        config.train.tf32 = keys.take("tf32") is True
    else:
        keys.record_not_needed("tf32", "it matters in fp32 only")
