"""Translates a config of TRL into ours. Where TRL's default differs from ours, the translation states it.

The method is translated here, and the other parts in the modules beside this one.
"""

import dataclasses
from pathlib import Path
from typing import Any

from runner.config.peers import TRL, why_not_needed
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.methods.base import Method
from runner.methods.distill import Distill
from runner.methods.dpo import DPO
from runner.methods.grpo import GRPO
from runner.methods.online import OnlineMethod
from runner.methods.registry import METHODS
from runner.methods.simpo import SimPO
from runner.migrate.online import NO_SERVER, as_file_reference, translate_online_options, translate_reward_scaling
from runner.migrate.translation import KeyReader, Translation
from runner.migrate.trl.commands import COMMANDS, NAMED_COMMANDS, command_defaults, infer_command
from runner.migrate.trl.data import translate_data
from runner.migrate.trl.images import translate_images
from runner.migrate.trl.model import translate_model
from runner.migrate.trl.training import translate_training

# The import path of each reward that TRL's scripts know by name.
NAMED_REWARDS = {
    "accuracy_reward": "trl.rewards.accuracy_reward",
    "reasoning_accuracy_reward": "trl.rewards.reasoning_accuracy_reward",
    "think_format_reward": "trl.rewards.think_format_reward",
    "get_soft_overlong_punishment": "runner.migrate.trl.rewards.soft_overlong_punishment",
}


def translate_trl(values: dict[str, Any], gpus: int | None, path: Path, command: str | None) -> Translation:
    """Return our config for the `values` of TRL's config at `path`, with what became of each key.

    `gpus` is how many TRL would run on. Without a `command`, it is inferred.
    """
    evidence = None
    if command is None:
        command, evidence = infer_command(values, path)
    elif command not in COMMANDS | NAMED_COMMANDS:
        raise Refusal(f"--method is one of {', '.join(COMMANDS | NAMED_COMMANDS)}.")
    defaults = command_defaults(command)
    translation = Translation(RunConfig(rl_method=_method_of(command, values, defaults)), peer=TRL)
    keys = KeyReader(values, translation)
    if evidence:
        keys.note(
            "--method", f"It is taken for `trl {command}`, from {evidence}. Otherwise convert with --method NAME."
        )

    translation.config.adapter.dropout = defaults["lora_dropout"]
    keys.copy_renamed()

    _translate_method(keys, path.parent)
    translate_model(keys, defaults)
    translate_data(keys, defaults)
    translate_images(keys)
    translate_training(keys, defaults, gpus, path.parent)
    for key, default in defaults.items():
        if keys.is_unread(key) and keys.values[key] == default and not why_not_needed(key):
            keys.record_not_needed(key, "it is TRL's default, and adds nothing to what happens here")
    keys.finish()
    return translation


def _method_of(command: str, values: dict[str, Any], defaults: dict[str, Any]) -> Method:
    """Return our method for one of TRL's commands. Its CPO trainer also has the loss of SimPO."""
    if command == "cpo" and values.get("loss_type") == "simpo":
        return SimPO(beta=defaults["beta"], cpo_alpha=defaults["cpo_alpha"], gamma=defaults["simpo_gamma"])
    if command == "distillation":
        return Distill()
    return METHODS[command]()


def _translate_method(keys: KeyReader, folder: Path) -> None:
    """Set the method's own keys, most of which have the names and the defaults that they have in TRL."""
    method = keys.translation.config.rl_method
    for field in dataclasses.fields(method):
        if field.name not in ("name", "scale_rewards") and not field.name.startswith("vllm_"):
            keys.copy_to(field.name, f"rl_method.{field.name}")

    if method.name == "sft":
        keys.record_lost_unless("loss_type", ("nll", "chunked_nll"), "SFT has the plain negative log-likelihood.")
    elif method.name == "kto":
        keys.record_lost_unless("loss_type", ("kto",), "KTO has its own loss only.")
    elif method.name in ("cpo", "simpo"):
        keys.record_lost_unless("loss_type", ("sigmoid", "simpo"), "The sigmoid loss stands in for it.")
    elif isinstance(method, DPO) and method.label_smoothing and set(method.loss_types) <= {"sigmoid", "sft"}:
        method.label_smoothing = 0.0
        keys.note("label_smoothing", "It is 0, as TRL's sigmoid loss ignores it. rl_method.label_smoothing applies it.")
    elif isinstance(method, OnlineMethod):
        if method.learns_from_rewards:
            _translate_rewards(keys, method, folder)
        translate_online_options(keys, method)
        for key in keys.values:
            if key.startswith("vllm_") and key != "vllm_structured_outputs_regex" and keys.is_unread(key):
                keys.record_not_needed(key, NO_SERVER)

    if isinstance(method, GRPO):
        translate_reward_scaling(keys)
        if method.loss_type == "cispo" and method.epsilon_high is None:  # TRL then caps the ratio at epsilon
            method.cispo_cap = method.epsilon


def _translate_rewards(keys: KeyReader, method: OnlineMethod, folder: Path) -> None:
    """Set an online method's rewards in TRL's order, which `reward_weights` follows: the model, then the functions."""
    if model := keys.take("reward_model_name_or_path", None, str):
        method.rewards.append(model)
    entries = keys.take("reward_funcs", [], list[str])
    for entry in entries:
        if entry in NAMED_REWARDS:
            method.rewards.append(NAMED_REWARDS[entry])
        elif "." in entry:
            method.rewards.append(as_file_reference(entry, folder))
        else:
            keys.record_lost("reward_funcs", f"List a function for {entry} in rl_method.rewards, as FILE.py:FUNCTION.")

    if not method.rewards and not entries:
        keys.note("reward_funcs", "There are none. Give them to the run, as in 'rl_method.rewards=[FILE.py:FUNCTION]'.")
        keys.translation.noted_rules.add("no-reward")
