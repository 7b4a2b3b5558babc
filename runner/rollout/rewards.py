"""Turns `rl_method.rewards` into functions with TRL's signature, whose results are checked. Both engines use them."""

import asyncio
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.schema import RunConfig
from runner.errors import Refusal, RunFailed, did_you_mean
from runner.imports import load_object
from runner.models.start import read_json, trained_folder
from runner.rollout.builtin_rewards import BUILT_IN, RewardFunction

if TYPE_CHECKING:
    import torch

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class CheckedReward:
    def __init__(self, name: str, function: RewardFunction) -> None:
        self.__name__ = name
        self.function = function
        parameters = inspect.signature(function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._accepted = None if takes_all else set(parameters)

    def __call__(self, **arguments: Any) -> list[float | None]:
        """One number for each completion, or None where this reward does not apply."""
        count = len(arguments["completions"])
        try:
            result = self.function(
                **{k: v for k, v in arguments.items() if self._accepted is None or k in self._accepted}
            )
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
        except Exception as error:
            raise RunFailed(f"The reward {self.__name__} raised {type(error).__name__}: {error}") from error
        try:
            if isinstance(result, str | Mapping):
                raise TypeError
            values = [None if value is None else float(value) for value in result]
        except (TypeError, ValueError) as error:
            raise RunFailed(
                f"The reward {self.__name__} must return a list of numbers or None, and returned {result!r:.200}."
            ) from error
        if len(values) != count:
            raise RunFailed(f"The reward {self.__name__} returned {len(values)} values for {count} completions.")
        if any(value is not None and not math.isfinite(value) for value in values):
            raise RunFailed(
                f"The reward {self.__name__} returned NaN or infinity. Return None where it does not apply."
            )
        return values


def reward_model_folder(entry: str) -> Path | None:
    if entry.partition(":")[0] in BUILT_IN or not Path(entry).expanduser().is_dir():
        return None
    folder, _ = trained_folder(entry, "rl_method.rewards")
    if (folder / "adapter_config.json").is_file():
        is_classifier = read_json(folder / "adapter_config.json").get("task_type") == "SEQ_CLS"
    else:
        is_classifier = "ForSequenceClassification" in str(read_json(folder / "config.json").get("architectures"))
    if not is_classifier:
        raise Refusal(f"The reward {entry} is not a reward model. Train one with rl_method=reward.")
    return folder


def _function(entry: str) -> RewardFunction:
    name, _, argument = entry.partition(":")
    if name in BUILT_IN:
        return BUILT_IN[name](argument)
    if ("." not in entry and ":" not in entry) or ("/" in entry and ".py" not in entry):
        raise Refusal(
            f"The reward {entry} is not built in, not a function and not a folder.{did_you_mean(name, BUILT_IN)} "
            f"The built-in ones are {', '.join(BUILT_IN)}; give a function as package.module.name or file.py:name."
        )
    function = load_object(entry, "the reward")
    if not callable(function):
        raise Refusal(f"The reward {entry} is not a function.")
    return function


def check_rewards(entries: Sequence[str], columns: Mapping[str, Any]) -> None:
    """Refuses, before any model loads, a reward that cannot be found or that needs a column the data lacks."""
    for entry in entries:
        if reward_model_folder(entry):
            continue
        function = _function(entry)
        needed = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ]
        column = getattr(function, "column", None)
        for name in [*needed, *filter(None, [column])]:
            if name not in STANDARD_ARGUMENTS and (name not in columns or name == "prompt"):
                fix = f"Name the column as in {entry.partition(':')[0]}:COLUMN." if column else "Rename the argument."
                raise Refusal(
                    f"The reward {entry} needs a column {name}, and the data has {', '.join(columns)}. {fix}"
                    f"{did_you_mean(name, [*columns.keys() - {'prompt'}, *STANDARD_ARGUMENTS[:3]])}"
                )


def reward_names(entries: Sequence[str]) -> list[str]:
    """Short and distinct, for the metrics."""
    names: list[str] = []
    for entry in entries:
        if (name := entry.partition(":")[0]) not in BUILT_IN:
            name = "reward_model" if reward_model_folder(entry) else re.split("[.:]", entry)[-1]
        names.append(name if name not in names else f"{name}_{len(names) + 1}")
    return names


def load_rewards(config: RunConfig, entries: Sequence[str], device: "torch.device") -> list[CheckedReward]:
    from runner.rollout.reward_model import RewardModel

    return [
        CheckedReward(name, RewardModel(folder, config, device) if folder else _function(entry))
        for entry, name, folder in zip(entries, reward_names(entries), map(reward_model_folder, entries), strict=True)
    ]
