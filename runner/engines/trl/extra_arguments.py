"""Checks the arguments that `engine.args` and plugins pass through to TRL."""

import dataclasses
import re
import types
import typing
import warnings
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from typing import Any

import torch

from runner.core.errors import did_you_mean
from runner.core.json_values import as_list
from runner.engines.trl.arguments import run_arguments
from runner.engines.trl.choice import Choice, Unsupported
from runner.methods.base import Method
from runner.specs.engines import TrlSpec

# Patterns of arguments that the engine sets or replaces, by the keys that do their work.
SET_BY_ENGINE = {
    "output_dir": "output_dir resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint",
    "engine.micro_batch": "per_device_* auto_find_batch_size",
    "train.batch_size": "gradient_accumulation_steps generation_batch_size steps_per_generation",
    "train.epochs": "num_train_epochs",
    "train.max_steps": "max_steps",
    "train.lr": "learning_rate",
    "train.schedule": "lr_scheduler_type",
    "train.warmup": "warmup_*",
    "train.optimizer": "optim optim_*",
    "train.weight_decay": "weight_decay",
    "train.max_grad_norm": "max_grad_norm",
    "train.seed": "seed data_seed",
    "train.gradient_checkpointing": "activation_checkpointing* gradient_checkpointing*",
    "train.eval_every": "eval_* do_eval",
    "train.save_every": "save_* enable_jit_checkpoint",
    "hardware": "use_cpu local_rank ddp_backend ddp_timeout accelerator_config",
    "hardware.dtype": "bf16* fp16*",
    "hardware.strategy": "fsdp* deepspeed parallelism_config",
    "model.keep_dropout": "disable_dropout",
    "model.trust_remote_code": "trust_remote_code",
    "model.router_aux_loss_coef": "router_aux_loss_coef",
    "model.chat_template": "chat_template_path",
    "model.path": "model_init_kwargs is_encoder_decoder eos_token pad_token padding_value",
    "data.max_length": "max_length max_completion_length",
    "rl_method.max_turns": "max_tool_calling_iterations",
    "rl_method.teacher": "teacher_model_*",
    "data.overlong": "truncation_mode",
    "data.shuffle": "shuffle_dataset train_sampling_strategy length_column_name",
    "data.columns": "dataset_text_field chat_template_kwargs completion_only_loss assistant_only_loss",
    "engine=packed": "packing* precompute_ref_*",
    "engine.vllm": "use_vllm vllm_mode vllm_server_* vllm_group_port vllm_gpu_memory_utilization "
    "vllm_tensor_parallel_size vllm_enable_sleep_mode vllm_max_model_length",
    "the wandb section": "report_to run_name project trackio_*",
}

# Arguments that may be passed through unless this key of `train` is set too.
TRAIN_KEYS = {
    "adam_beta1": "betas",
    "adam_beta2": "betas",
    "adam_epsilon": "eps",
    "lr_scheduler_kwargs": "min_lr_ratio",
}

# Patterns of arguments that would be dropped, by the reason.
DROPPED = {
    "the engine reads and batches the rows itself": "dataloader_* dataset_* remove_unused_columns label_names "
    "average_tokens_across_devices",
    "the engine writes the metrics and samples itself": "log_* logging_* disable_tqdm num_completions_to_print "
    "skip_memory_metrics",
    "the engine evaluates by itself": "do_train do_predict prediction_loss_only include_for_metrics batch_eval_metrics "
    "generate_during_eval",
    "the engine saves the last step's model, and only in the run folder": "push_to_hub hub_* load_best_model_at_end "
    "metric_for_best_model greater_is_better use_cache",
    "checkpoints do not hold its state, so a resumed run would differ": "sync_ref_model ref_model_* "
    "use_adaptive_entropy entropy_coef_* entropy_target",
}


def _find_key(table: Mapping[str, str], name: str) -> str | None:
    """Return the first key of the table that has a pattern matching the argument's name, or None."""
    for key, patterns in table.items():
        if any(fnmatch(name, pattern) for pattern in patterns.split()):
            return key
    return None


def _why_dropped(spec: TrlSpec, choice: Choice, name: str) -> str | None:
    """Return why the argument would have no effect in this run, or None."""
    is_sft = choice.recipe.family.name == "SFT"
    if name in ("padding_free", "label_smoothing_factor") and not is_sft:
        return "this release of TRL applies it in SFTTrainer only"
    if name.startswith("vllm_") and spec.vllm is None:
        return "engine.vllm.mode is none"
    if name.startswith("adam_") and spec.optimizer.name == "sgd":
        return "train.optimizer is sgd"
    if name == "lr_scheduler_kwargs" and spec.optimizer.schedule.shape == "wsd":
        return "train.decay and train.min_lr_ratio set those of train.schedule=wsd"
    if TRAIN_KEYS.get(name) in spec.changed_train_keys:
        return f"train.{TRAIN_KEYS[name]} is set too"
    return _find_key(DROPPED, name)


def _has_type(value: Any, kind: Any) -> bool:
    """True if a scalar has the annotated type. Other types pass, as TRL converts and checks those itself."""
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return any(_has_type(value, option) for option in typing.get_args(kind))
    if kind in (bool, int, float, str, type(None)):
        return type(value) is kind or (kind is float and type(value) is int)
    return True


def _find_argument_problem(spec: TrlSpec, method: Method, choice: Choice, name: str, value: Any) -> Unsupported | None:
    """Return why this one argument cannot be passed to TRL, or None."""
    key = f"engine.args.{name}"
    fields = choice.fields
    if name in choice.recipe.arguments(method):
        reason = f"{key} is set by rl_method={method.name}."
        for method_key in choice.recipe.keys:
            if name in (method_key, f"{method.name}_{method_key}"):
                return Unsupported(reason, f"set rl_method.{method_key} instead")
        return Unsupported(reason, "remove it, or start from rl_method=dpo or cpo at its defaults")
    if name not in fields:
        hint = did_you_mean(name, fields)
        return Unsupported(f"{choice.config_class.__name__} has no argument {name}.{hint}", f"correct or remove {key}")

    replacement = _find_key(SET_BY_ENGINE, name)
    if replacement:
        return Unsupported(f"{key} is the engine's to set.", f"use {replacement} instead")
    why_dropped = _why_dropped(spec, choice, name)
    if why_dropped:
        return Unsupported(f"{key} cannot be honoured: {why_dropped}.", f"remove {key}")

    kind = fields[name].type
    if not _has_type(value, kind):
        return Unsupported(f"{key} is {value!r}, and TRL expects {getattr(kind, '__name__', kind)}.", f"correct {key}")
    choices = _allowed_values(fields[name])
    for word in as_list(value):
        if choices and isinstance(word, str) and word not in choices:
            hint = did_you_mean(word, choices)
            return Unsupported(f"{key} cannot be {word!r}.{hint}", f"set it to one of {', '.join(choices)}")
    return None


def _allowed_values(field: dataclasses.Field[Any]) -> list[str]:
    """Return the values that a config field allows, or an empty list if TRL does not list them."""
    listed = []
    if field.name == "loss_type":  # DPO's are only in the help text, and a wrong one would fail in the first step
        listed = re.findall(r"`'(\w+)'`", field.metadata.get("help", ""))
    return [str(choice) for choice in field.metadata.get("choices", listed)]


def argument_problems(spec: TrlSpec, method: Method, choice: Choice, extra: Mapping[str, Any]) -> Iterator[Unsupported]:
    """Yield an `Unsupported` for each extra argument that cannot be used, or else any error from TRL's checks."""
    found = [_find_argument_problem(spec, method, choice, name, value) for name, value in extra.items()]
    problems = [problem for problem in found if problem]
    yield from problems
    if not problems and (extra or spec.vllm is not None):
        yield from _trl_config_errors(spec, method, choice, extra)


def _trl_config_errors(
    spec: TrlSpec, method: Method, choice: Choice, extra: Mapping[str, Any]
) -> Iterator[Unsupported]:
    """Yield the error, if any, that TRL's config class raises for the run's arguments."""

    class WithoutHardware(choice.config_class):  # type: ignore[name-defined]
        """Runs TRL's own checks without joining a process group or touching a GPU."""

        device = torch.device("cpu")
        world_size = spec.hardware.world_size

    without_gpu = {"use_cpu": True, "bf16": False, "fp16": False, "tf32": None}
    try:
        with warnings.catch_warnings(action="ignore"):
            WithoutHardware(**run_arguments(spec, method, choice, 1, 1) | dict(extra) | without_gpu)
    except (ValueError, TypeError, NotImplementedError, ImportError) as error:
        yield Unsupported(f"{choice.config_class.__name__} refuses these settings: {error}", "change engine.args")
