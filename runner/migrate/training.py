"""Axolotl's batch, optimizer, schedule and hardware as ours."""

import json
import re
from pathlib import Path
from typing import Any

from runner.core.errors import Refusal
from runner.core.machine import detect_machine
from runner.methods.online import OnlineMethod
from runner.migrate.translation import Keys

_OPTIMIZERS = {
    "adamw": "adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused",
    "adamw_8bit": "adamw_8bit adamw_bnb_8bit adamw_torch_8bit ao_adamw_8bit",
    "adamw_4bit": "adamw_torch_4bit ao_adamw_4bit",
    "paged_adamw": "paged_adamw_32bit",
    "paged_adamw_8bit": "paged_adamw_8bit",
    "sgd": "sgd",
    "muon": "muon",
}
OPTIMIZERS = {theirs: ours for ours, names in _OPTIMIZERS.items() for theirs in names.split()}
SCHEDULES = {"cosine": "cosine", "cosine_with_min_lr": "cosine", "linear": "linear"}
SCHEDULES |= {"constant": "constant", "constant_with_warmup": "constant"}
SAME_RESULT = "which does not change what is learned"


def translate_training(keys: Keys, gpus: int | None, folder: Path) -> None:
    train = keys.translation.config.train
    if train.max_steps is not None and train.max_steps < 1:  # transformers' way to leave it unset
        train.max_steps = None
    _optimizer(keys)
    _schedule(keys)
    _cadence(keys)
    _precision(keys)
    _sharding(keys, folder)
    _batch(keys, gpus)


def _batch(keys: Keys, gpus: int | None) -> None:
    config = keys.translation.config
    micro, accumulation = keys.take("micro_batch_size", 1, int), keys.take("gradient_accumulation_steps", None, int)
    accumulation = accumulation or keys.take("batch_size", micro, int) // max(micro, 1)
    workers = keys.take("ray_num_workers", None, int) if keys.values.get("use_ray") else None
    count = gpus or workers or max(len(detect_machine().gpus), 1)
    # GPUs that share one sequence or one layer see the same rows.
    replicas = max(count // (config.hardware.context_parallel * keys.take("tensor_parallel_size", 1, int) or 1), 1)
    rows = config.train.batch_size = micro * accumulation * replicas
    text = f"A step has {micro} x {accumulation} accumulated x {replicas} GPU{'s' * (replicas > 1)} = {rows}"
    if isinstance(method := config.rl_method, OnlineMethod):
        config.train.batch_size, left = divmod(rows, max(method.num_generations, 1))
        text += f" completions, so train.batch_size is {config.train.batch_size} prompts of {method.num_generations}."
        if left:
            config.train.batch_size = max(config.train.batch_size, 1)
            keys.lose("micro_batch_size", f"{rows} completions are no whole groups of {method.num_generations}.")
    elif keys.values.get("sample_packing") and config.rl_method.row_kind in ("completions", "text"):
        config.train.batch_tokens = rows * config.data.max_length
        text += (
            f" sequences, each packed to {config.data.max_length} tokens. train.batch_tokens keeps that size, and "
            "replaces train.batch_size once the rows' lengths are known."
        )
    else:
        text += " rows."
    assumed = "" if gpus or workers else " If Axolotl ran on another number of GPUs, convert again with --gpus N."
    keys.note("micro_batch_size", text + assumed)
    if gpus == 1 and config.hardware.strategy != "ddp" and config.hardware.context_parallel == 1:
        config.hardware.strategy, config.hardware.cpu_offload = "ddp", False
        keys.note("--gpus 1", "One GPU has nothing to shard over.")


def _optimizer(keys: Keys) -> None:
    train, name = keys.translation.config.train, keys.take("optimizer", "adamw_torch", str)
    if name not in OPTIMIZERS:
        keys.lose("optimizer", f"AdamW stands in for it. There are {', '.join(_OPTIMIZERS)}.")
    train.optimizer = OPTIMIZERS.get(name, "adamw")
    train.betas = [keys.take("adam_beta1", 0.9, float), keys.take("adam_beta2", 0.999, float)]
    if train.lr is None:
        keys.note("learning_rate", "There is none, so the method's own is used.")
    if keys.take("activation_offloading") or keys.take("gradient_checkpointing"):
        train.gradient_checkpointing = True
    for key in ("activation_offloading", "gradient_checkpointing"):
        if keys.take(key) not in (None, False, key == "gradient_checkpointing"):
            keys.note(key, "Layers are checkpointed, but their inputs stay on the GPU, which takes more of its memory.")
    if keys.take("layer_offloading"):
        keys.note("layer_offloading", "The layers stay on the GPU, unless FSDP has hardware.cpu_offload=true.")
    keys.skip("gradient_checkpointing_kwargs", "checkpointing is not reentrant, and the gradients are the same")


def _schedule(keys: Keys) -> None:
    train, name = keys.translation.config.train, keys.take("lr_scheduler", "cosine", str)
    if name not in SCHEDULES:
        keys.lose("lr_scheduler", "Cosine stands in for it. There are also linear and constant.")
    train.schedule = SCHEDULES.get(name, "cosine")
    if name != "cosine" and train.min_lr_ratio:
        train.min_lr_ratio = 0.0
        keys.skip("cosine_min_lr_ratio", "Axolotl reads it for the cosine schedule only")
    arguments = keys.section("lr_scheduler_kwargs")
    if name == "cosine_with_min_lr":
        floor = arguments.take("min_lr", 0.0, float) / keys.translation.config.learning_rate
        train.min_lr_ratio = arguments.take("min_lr_rate", floor, float)
    arguments.finish()
    if train.min_lr_ratio == 1:
        train.schedule, train.min_lr_ratio = "constant", 0.0

    steps, ratio = keys.take("warmup_steps", None, float), keys.take("warmup_ratio", None, float)
    if name == "constant":
        for key in ("warmup_steps", "warmup_ratio"):
            keys.skip(key, "Axolotl's constant schedule has no warm-up")
    elif steps is None and ratio is None:
        train.warmup = min(int(0.03 * train.max_steps), 100) if train.max_steps else 0.03
        keys.note("warmup_ratio", "There is none, and Axolotl then warms up for 3% of the steps, 100 at most.")
    elif not steps and ratio and ratio >= 1:
        keys.lose("warmup_ratio", "train.warmup is a fraction below 1, or a number of steps.")
    else:
        train.warmup = 2.0 if steps == 1 else steps or ratio or 0.0  # Axolotl makes two steps of one


def _cadence(keys: Keys) -> None:
    config = keys.translation.config
    train = config.train
    evaluation = keys.take("eval_strategy") or keys.take("evaluation_strategy")
    keys.take("evaluation_strategy")
    if evaluation == "epoch":
        train.evals_per_epoch = 1
    if not config.data.evaluates and (train.evals_per_epoch or train.eval_every):
        train.evals_per_epoch, train.eval_every = None, 0
        for key in ("evals_per_epoch", "eval_steps"):
            keys.skip(key, "no rows are held out")
    saving = keys.take("save_strategy")
    if saving == "epoch":
        train.saves_per_epoch = 1
    elif saving in ("no", False):  # YAML reads a bare no as false
        train.saves_per_epoch, train.save_every = None, 0
    elif saving not in (None, "steps"):
        keys.lose("save_strategy", "train.keep_best=true keeps the weights of the best evaluation.")
    for per_epoch, every in (("evals_per_epoch", "eval_every"), ("saves_per_epoch", "save_every")):
        count = getattr(train, per_epoch)
        # With max_steps, Axolotl still divides the run by its num_epochs.
        if count and (config.data.streaming or train.max_steps):
            share = 1 / (count * train.epochs)
            setattr(train, every, share if share < 1 else getattr(train, every))
        if not count or config.data.streaming or train.max_steps:
            setattr(train, per_epoch, None)
    if train.max_steps:
        train.epochs = 1.0
        keys.skip("num_epochs", "max_steps wins")
    train.keep_best = train.keep_best or train.patience is not None
    keys.lose_unless("metric_for_best_model", ("loss", "eval_loss"), "The best evaluation has the lowest loss.")
    keys.lose_unless("greater_is_better", (False,), "The best evaluation has the lowest loss.")


def _precision(keys: Keys) -> None:
    config = keys.translation.config
    bf16, bfloat16 = keys.take("bf16", "auto"), keys.take("bfloat16")
    fp16, float16, float32 = keys.take("fp16"), keys.take("float16"), keys.take("float32")
    if bf16 in (True, "full") or bfloat16:
        config.hardware.dtype = "bf16"
    elif fp16 or float16:
        config.hardware.dtype = "fp16"
    elif not bf16 or float32:
        config.hardware.dtype = "fp32"
    if config.hardware.dtype == "fp32":
        config.train.tf32 = keys.take("tf32") is True
    else:
        keys.skip("tf32", "it matters in fp32 only")


def _sharding(keys: Keys, folder: Path) -> None:
    config = keys.translation.config
    hardware, train = config.hardware, config.train
    section = keys.section("fsdp_config")
    fsdp = {key.removeprefix("fsdp_"): value for key, value in section.values.items()}
    if (flags := keys.take("fsdp")) or fsdp:
        hardware.strategy = "fsdp"
        hardware.cpu_offload = bool(fsdp.get("offload_params")) or "offload" in str(flags)
        train.gradient_checkpointing |= bool(fsdp.get("activation_checkpointing"))
        read = ("offload_params", "activation_checkpointing")
        if any(key not in read for key in fsdp):
            why = "FSDP shards each layer, and checkpoints load on any number of GPUs"
            keys.translation.not_needed.setdefault(why, []).append("the rest of fsdp_config")
    if keys.take("deepspeed"):
        _deepspeed(keys, folder)
    for key in ("sequence_parallel_degree", "context_parallel_size"):
        keys.carry(key, "hardware.context_parallel")
    for key in ("tensor_parallel_size", "expert_parallel_size", "dp_shard_size"):
        if keys.take(key, 1, int) > 1:
            hardware.strategy = "fsdp" if hardware.strategy == "ddp" else hardware.strategy
            keys.note(key, f"The weights are sharded by hardware.strategy={hardware.strategy}, {SAME_RESULT}.")
    keys.skip("dp_replicate_size", "weights are sharded over all GPUs")
    if hardware.strategy != "ddp" and train.optimizer.startswith("paged_"):
        train.optimizer = train.optimizer.removeprefix("paged_")
        keys.note("optimizer", f"Sharded state is not paged, {SAME_RESULT}.")
    if hardware.strategy.startswith("zero") and train.optimizer not in ("adamw", "sgd"):
        hardware.strategy = "fsdp"
        keys.note("deepspeed", f"FSDP shards instead, because it can hold the state of {train.optimizer}.")


def _deepspeed(keys: Keys, folder: Path) -> None:
    """Axolotl's own files are known by their names, where they are not at hand."""
    hardware, given = keys.translation.config.hardware, keys.take("deepspeed")
    settings = given if isinstance(given, dict) else _read_json(str(given), folder)
    if settings is None:
        named = re.match(r"zero(\d)", Path(str(given)).name)
        if not named:
            keys.lose("deepspeed", "The file is not here. Set hardware.strategy to zero2 or zero3.")
            return
        stage, offloads = int(named[1]), "offload" in str(given)
    else:
        inner = Keys(settings, keys.translation, "deepspeed.")
        zero = inner.section("zero_optimization")
        stage = zero.take("stage", 0, int)
        offloads = any(
            zero.section(key).take("device", "none") != "none" for key in ("offload_optimizer", "offload_param")
        )
        for key in ("optimizer", "scheduler", "gradient_clipping"):
            inner.lose_unless(key, ("auto",), "Set it under `train` instead.")
    if stage:
        hardware.strategy, hardware.cpu_offload = f"zero{max(stage, 2)}", offloads
    if stage == 1:
        keys.note("deepspeed", f"ZeRO-2 stands in for ZeRO-1, {SAME_RESULT}.")


def _read_json(name: str, folder: Path) -> Any:
    file = next((file for file in (Path(name), folder / name) if file.is_file()), None)
    try:
        return file and json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"Cannot read {file}: {error}") from error
