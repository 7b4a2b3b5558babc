"""Knows the keys and defaults of TRL's training commands, and works out which of them a config is for."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from runner.core.console import quiet_libraries
from runner.core.errors import Refusal
from runner.core.user_code import load_object
from runner.data.layouts.detection import ColumnLayout
from runner.data.readers.paths import is_hub_id
from runner.data.records import Tally
from runner.data.sources import Source
from runner.specs.data import SourceSpec

# Each command, which is also the name of our method, with the class of its options.
COMMANDS = {
    "sft": "SFTConfig",
    "dpo": "DPOConfig",
    "kto": "KTOConfig",
    "reward": "RewardConfig",
    "grpo": "GRPOConfig",
    "rloo": "RLOOConfig",
}
# These share most of their keys with a command above, so a config is taken for one of them only if it says so.
# ORPO and CPO have example scripts that read the same YAML.
NAMED_COMMANDS = {
    "distillation": "DistillationConfig",
    "orpo": "experimental.orpo.ORPOConfig",
    "cpo": "experimental.cpo.CPOConfig",
}
_TELLING_KEYS = {"teacher_model_name_or_path": "distillation", "cpo_alpha": "cpo", "simpo_gamma": "cpo"}
# The keys that a command's script adds, or that earlier versions of TRL had.
_MORE_KEYS = {
    "sft": ("max_seq_length",),
    "dpo": ("max_prompt_length", "max_completion_length", "rpo_alpha"),
    "kto": ("max_prompt_length", "max_completion_length"),
    "orpo": ("max_prompt_length",),
    "cpo": ("max_prompt_length",),
    "grpo": ("max_prompt_length", "reward_funcs", "reward_model_name_or_path"),
    "rloo": ("max_prompt_length", "reward_funcs", "reward_model_name_or_path"),
}
_COMMANDS_BY_FORM = {
    "text": {"sft"},
    "completions": {"sft", "grpo", "rloo"},
    "labels": {"kto"},
    "pairs": {"dpo", "reward"},
}
_LOSSES = {"sft": ("nll", "dft", "chunked_nll"), "kto": ("kto", "apo_zero_unpaired")}
_ONLINE = {"grpo", "rloo"}


@cache
def command_defaults(command: str) -> dict[str, Any]:
    """Return every key that the installed TRL's command takes, with its default."""
    quiet_libraries()
    import trl

    with warnings.catch_warnings(action="ignore"):  # importing trl.experimental warns
        arguments = load_object(f"trl.{(COMMANDS | NAMED_COMMANDS)[command]}", "TRL's class")
    defaults: dict[str, Any] = dict.fromkeys(_MORE_KEYS.get(command, ()))
    for options in (trl.ScriptArguments, trl.ModelConfig, trl.DatasetMixtureConfig, arguments):
        for field in dataclasses.fields(options):
            if field.default_factory is dataclasses.MISSING:
                defaults[field.name] = field.default
            else:
                defaults[field.name] = field.default_factory()
    return defaults


def infer_command(values: Mapping[str, Any], path: Path) -> tuple[str, str]:
    """Return the command that a config is for, and what shows that. Refuse a config that fits several.

    The keys decide first, then a command's name in that of the file or of its `output_dir`, then the data, and
    last a folder that is named after a command.
    """
    for key, command in _TELLING_KEYS.items():
        if values.get(key) is not None:
            return command, "its keys"
    if values.get("loss_type") == "simpo":
        return "cpo", "its keys"
    fitting = _commands_by_keys(values)
    output_dir = Path(str(values.get("output_dir")))
    words = set(re.findall("[a-z]+", f"{path.stem} {output_dir.name}".lower()))
    if "dpo" in fitting and len(scripts := words & {"orpo", "cpo"}) == 1 and "dpo" not in words:
        return scripts.pop(), "its name or its output_dir"
    if len(fitting) == 1:
        return fitting.pop(), "its keys"

    named = fitting & words
    if len(named) == 1:
        return named.pop(), "its name or its output_dir"
    if fitting == _ONLINE:
        return "grpo", "its keys, which also fit rloo"

    layout = local_layout(_first_data_path(values))
    if layout is not None:
        fitting = (fitting & _COMMANDS_BY_FORM.get(layout.form, set())) or fitting
        if len(fitting) == 1:
            return fitting.pop(), "its keys and its data"
    folders = fitting & {path.absolute().parent.name, *output_dir.parts}
    if len(folders) == 1:
        return folders.pop(), "its folder or that of its output_dir"
    choices = " or ".join(f"--method {command}" for command in COMMANDS if command in fitting)
    raise Refusal(f"It is a config of TRL whose keys fit more than one command. Add {choices}.")


def _first_data_path(values: Mapping[str, Any]) -> Any:
    """Return the path of the first data set that a config names, under `datasets` or as `dataset_name`."""
    match values.get("datasets"):
        case [{"data_files": str(file) | [file, *_]}, *_]:
            return file
        case [{"path": path}, *_]:
            return path
    return values.get("dataset_name")


def _commands_by_keys(values: Mapping[str, Any]) -> set[str]:
    """Return the commands that know the most of a config's keys, and that have its `loss_type`."""
    known = {command: len(values.keys() & command_defaults(command).keys()) for command in COMMANDS}
    fitting = {command for command in COMMANDS if known[command] == max(known.values())}
    # The online commands cannot run without rewards, though these may be given beside the config.
    if fitting - _ONLINE:
        fitting -= _ONLINE

    loss = values.get("loss_type")
    if loss is not None and len(fitting) > 1:
        for command, losses in _LOSSES.items():
            if loss in losses and command in fitting:
                return {command}
        return (fitting - _LOSSES.keys()) or fitting
    return fitting


def local_layout(path: Any) -> ColumnLayout | None:
    """Return the column layout of the data at `path`, or None if it is not on this machine or cannot be read."""
    if not isinstance(path, str) or "://" in path or is_hub_id(path):
        return None
    with suppress(Refusal):
        for chunk in Source(SourceSpec(path=path), None).chunks(True, Tally()):
            return chunk.parser.layout
    return None
