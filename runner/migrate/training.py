"""Translates the batch, the optimizer, the schedule and the sharding, which every peer leaves to transformers."""

import math
import re
from pathlib import Path

from runner.core.machine import detect_machine
from runner.methods.online import OnlineMethod
from runner.migrate.json_files import find_json
from runner.migrate.translation import KeyReader

# Each of our optimizers, with transformers' and Axolotl's names for it.
OPTIMIZER_NAMES = {
    "adamw": "adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused",
    "adamw_8bit": "adamw_8bit adamw_bnb_8bit adamw_torch_8bit ao_adamw_8bit",
    "adamw_4bit": "adamw_torch_4bit ao_adamw_4bit",
    "paged_adamw": "paged_adamw_32bit",
    "paged_adamw_8bit": "paged_adamw_8bit",
    "sgd": "sgd",
    "muon": "muon",
}
OPTIMIZERS = {name: ours for ours, names in OPTIMIZER_NAMES.items() for name in names.split()}
SCHEDULES = {"cosine": "cosine", "cosine_with_min_lr": "cosine", "linear": "linear"}
SCHEDULES |= {"constant": "constant", "constant_with_warmup": "constant", "warmup_stable_decay": "wsd"}
SCHEDULES["cosine_with_restarts"] = "cosine"  # it has one cycle, unless `lr_scheduler_kwargs` asks for more
SAME_RESULT = "which does not change what is learned"


def set_batch_size(
    keys: KeyReader, key: str, micro: int, accumulation: int, gpus: int | None, *, is_packed: bool
) -> None:
    """Set the global batch to what one of the peer's steps has over all its GPUs, and note the arithmetic under `key`.

    Without `gpus`, the peer is taken to have run on this machine.
    """
    config = keys.translation.config
    gpu_count = gpus or max(len(detect_machine().gpus), 1)
    # GPUs that share one sequence or one layer see the same rows.
    gpus_per_replica = config.hardware.context_parallel * keys.take("tensor_parallel_size", 1, int)
    replicas = max(gpu_count // (gpus_per_replica or 1), 1)
    rows = micro * accumulation * replicas
    config.train.batch_size = rows

    unit = "GPUs" if replicas > 1 else "GPU"
    text = f"A step has {micro} x {accumulation} accumulated x {replicas} {unit} = {rows}"
    method = config.rl_method
    if isinstance(method, OnlineMethod):
        config.train.batch_size, remainder = divmod(rows, max(method.num_generations, 1))
        text += f" completions, so train.batch_size is {config.train.batch_size} prompts of {method.num_generations}."
        if remainder:
            config.train.batch_size = max(config.train.batch_size, 1)
            keys.record_lost(key, f"{rows} completions are no whole groups of {method.num_generations}.")
    elif is_packed and config.rl_method.row_kind in ("completions", "text"):
        config.train.batch_tokens = rows * config.data.max_length
        text += (
            f" sequences, each packed to {config.data.max_length} tokens. train.batch_tokens keeps that size, and "
            "replaces train.batch_size once the rows' lengths are known."
        )
    else:
        text += " rows."
    if not gpus:
        text += f" If {keys.translation.peer} ran on another number of GPUs, convert again with --gpus N."
    keys.note(key, text)

    if gpus == 1 and config.hardware.strategy != "ddp" and config.hardware.context_parallel == 1:
        config.hardware.strategy = "ddp"
        config.hardware.cpu_offload = False
        keys.note("--gpus 1", "One GPU has nothing to shard over.")


def translate_optimizer(keys: KeyReader, key: str) -> None:
    """Translate the optimizer that `key` names, and its betas."""
    train = keys.translation.config.train
    name = keys.take(key, "adamw_torch", str)
    if name not in OPTIMIZERS:
        keys.record_lost(key, f"AdamW stands in for it. There are {', '.join(OPTIMIZER_NAMES)}.")
    train.optimizer = OPTIMIZERS.get(name, "adamw")
    train.betas = [keys.take("adam_beta1", 0.9, float), keys.take("adam_beta2", 0.999, float)]
    if train.lr is None:
        keys.note("learning_rate", "There is none, so the method's own is used.")


def translate_scheduler(keys: KeyReader, key: str, name: str) -> None:
    """Set the schedule and its floor for transformers' scheduler `name`, which `key` gave."""
    train = keys.translation.config.train
    if name not in SCHEDULES:
        keys.record_lost(key, "Cosine stands in for it. There are also linear, constant and wsd.")
    train.schedule = SCHEDULES.get(name, "cosine")
    arguments = keys.json_section("lr_scheduler_kwargs")
    if name == "cosine_with_min_lr":
        floor = arguments.take("min_lr", 0.0, float) / keys.translation.config.learning_rate
        train.min_lr_ratio = arguments.take("min_lr_rate", floor, float)
    elif name == "warmup_stable_decay":
        _translate_decay(arguments)
    arguments.finish()
    if train.min_lr_ratio == 1:
        train.schedule = "constant"
        train.min_lr_ratio = 0.0


def _translate_decay(arguments: KeyReader) -> None:
    """Translate the `lr_scheduler_kwargs` of a warmup-stable-decay schedule."""
    train = arguments.translation.config.train
    if arguments.values.get("num_decay_steps") is None:
        arguments.note("num_decay_steps", f"There is none, so the decay takes the last {train.decay:.0%} of the steps.")
    elif arguments.take("num_decay_steps", kind=float) == 0:
        train.schedule = "constant"
    else:
        arguments.copy_to("num_decay_steps", "train.decay")
    arguments.copy_to("min_lr_ratio", "train.min_lr_ratio")
    arguments.take("num_stable_steps")  # for `check_stable_steps`
    arguments.record_lost_unless("warmup_type", ("linear",), "The warm-up is linear.")
    arguments.record_lost_unless("decay_type", ("cosine",), "The decay is half a cosine wave.")
    arguments.record_lost_unless("num_cycles", (0.5,), "The decay is half a cosine wave.")


def check_stable_steps(keys: KeyReader) -> None:
    """Account for `num_stable_steps` once the warm-up is known. Here the decay always ends with the run."""
    train = keys.translation.config.train
    arguments = keys.json_section("lr_scheduler_kwargs")
    stable = arguments.take("num_stable_steps", None, int)
    if stable is None or train.schedule != "wsd":
        return
    warmup = train.warmup
    if train.max_steps and warmup < 1:
        warmup = math.ceil(warmup * train.max_steps)
    if train.max_steps is None:
        arguments.note("num_stable_steps", "The rate is stable until the decay, which ends with the run's last step.")
    elif warmup + stable + train.decay != train.max_steps:
        arguments.record_lost("num_stable_steps", "The three phases do not add up to max_steps, as they do here.")


def evaluation_strategy(keys: KeyReader) -> str:
    """Return `eval_strategy`, which was once named `evaluation_strategy`. YAML reads a bare no as false."""
    former = keys.take("evaluation_strategy")
    return str(keys.take("eval_strategy") or former or "no")


def translate_evaluation_and_saving(keys: KeyReader) -> None:
    """Translate how often the run evaluates and saves, and which checkpoint counts as the best."""
    config = keys.translation.config
    train = config.train
    if evaluation_strategy(keys) == "epoch":
        train.evals_per_epoch = 1
    if not config.data.evaluates and (train.evals_per_epoch or train.eval_every):
        train.evals_per_epoch = None
        train.eval_every = 0
        for key in ("evals_per_epoch", "eval_steps"):
            keys.record_not_needed(key, "no rows are held out")

    saving = keys.take("save_strategy")
    if saving == "epoch":
        train.saves_per_epoch = 1
    elif saving in ("no", False):  # YAML reads a bare no as false
        train.saves_per_epoch = None
        train.save_every = 0
    elif saving not in (None, "steps"):
        keys.record_lost("save_strategy", "train.keep_best=true keeps the weights of the best evaluation.")

    has_no_epochs = config.data.streaming or train.max_steps
    for per_epoch, every in (("evals_per_epoch", "eval_every"), ("saves_per_epoch", "save_every")):
        count = getattr(train, per_epoch)
        # With max_steps, Axolotl still divides the run by its num_epochs.
        if count and has_no_epochs:
            share = 1 / (count * train.epochs)
            if share < 1:
                setattr(train, every, share)
        if not count or has_no_epochs:
            setattr(train, per_epoch, None)
    if train.max_steps:
        train.epochs = 1.0
        keys.record_not_needed("num_epochs", "max_steps wins")

    train.keep_best = train.keep_best or train.patience is not None
    keys.record_lost_unless("metric_for_best_model", ("loss", "eval_loss"), "The best evaluation has the lowest loss.")
    keys.record_lost_unless("greater_is_better", (False,), "The best evaluation has the lowest loss.")


def translate_sharding(keys: KeyReader, folder: Path) -> None:
    """Choose `hardware.strategy` from the keys for FSDP, DeepSpeed and other kinds of parallelism."""
    config = keys.translation.config
    hardware = config.hardware
    train = config.train
    section = keys.json_section("fsdp_config", folder)
    fsdp = {key.removeprefix("fsdp_"): value for key, value in section.values.items()}
    flags = keys.take("fsdp")
    if flags or fsdp:
        hardware.strategy = "fsdp"
        hardware.cpu_offload = bool(fsdp.get("offload_params")) or "offload" in str(flags)
        train.gradient_checkpointing |= bool(fsdp.get("activation_checkpointing"))
        read = ("offload_params", "activation_checkpointing")
        if any(key not in read for key in fsdp):
            why = "FSDP shards each layer, and checkpoints load on any number of GPUs"
            keys.translation.not_needed.setdefault(why, []).append("the rest of fsdp_config")
    if keys.take("deepspeed"):
        _translate_deepspeed(keys, folder)

    for key in ("sequence_parallel_degree", "context_parallel_size"):
        keys.copy_to(key, "hardware.context_parallel")
    for key in ("tensor_parallel_size", "expert_parallel_size", "dp_shard_size"):
        if keys.take(key, 1, int) > 1:
            if hardware.strategy == "ddp":
                hardware.strategy = "fsdp"
            keys.note(key, f"The weights are sharded by hardware.strategy={hardware.strategy}, {SAME_RESULT}.")
    keys.record_not_needed("dp_replicate_size", "weights are sharded over all GPUs")

    if hardware.strategy != "ddp" and train.optimizer.startswith("paged_"):
        train.optimizer = train.optimizer.removeprefix("paged_")
        keys.note("optimizer", f"Sharded state is not paged, {SAME_RESULT}.")
    if hardware.strategy.startswith("zero") and train.optimizer not in ("adamw", "sgd"):
        hardware.strategy = "fsdp"
        keys.note("deepspeed", f"FSDP shards instead, because it can hold the state of {train.optimizer}.")
    if hardware.strategy.startswith("zero") and config.adapter.vision:
        hardware.strategy = "fsdp"
        keys.note("deepspeed", "FSDP shards instead, because it can train the vision tower.")


def _translate_deepspeed(keys: KeyReader, folder: Path) -> None:
    """Translate the ZeRO stage and the offloading of a DeepSpeed config, which is a mapping or a file."""
    hardware = keys.translation.config.hardware
    given = keys.take("deepspeed")
    settings = given
    if not isinstance(given, dict):
        settings = find_json(str(given), folder)

    if settings is None:  # Axolotl's and LLaMA-Factory's own files are known by their names
        named = re.match(r"(?:zero|ds_z)(\d)", Path(str(given)).name)
        if not named:
            keys.record_lost("deepspeed", "The file is not here. Set hardware.strategy to zero2 or zero3.")
            return
        stage = int(named[1])
        offloads = "offload" in str(given)
    else:
        inner = KeyReader(settings, keys.translation, "deepspeed.")
        zero = inner.section("zero_optimization")
        stage = zero.take("stage", 0, int)
        offloads = any(
            zero.section(key).take("device", "none") != "none" for key in ("offload_optimizer", "offload_param")
        )
        for key in ("optimizer", "scheduler", "gradient_clipping"):
            inner.record_lost_unless(key, ("auto",), "Set it under `train` instead.")

    if stage:
        hardware.strategy = f"zero{max(stage, 2)}"
        hardware.cpu_offload = offloads
    if stage == 1:
        keys.note("deepspeed", f"ZeRO-2 stands in for ZeRO-1, {SAME_RESULT}.")
