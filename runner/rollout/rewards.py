"""Turns the entries of `rl_method.rewards` into functions with TRL's signature, whose results are checked."""

import asyncio
import inspect
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.plugins import Plugins, RewardFunction
from runner.config.schema import RunConfig
from runner.core.errors import Refusal, RunFailed, did_you_mean
from runner.core.imports import absolute_code, load_object
from runner.models.start import base_of
from runner.rollout.builtin_rewards import BUILT_IN, judge
from runner.rollout.judge import ModelJudge
from runner.rollout.limits import call_within
from runner.runs.opening import SavedModel, open_model

if TYPE_CHECKING:
    import torch

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


def accepted_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


class CheckedReward:
    def __init__(self, name: str, function: RewardFunction, timeout: float | None = None) -> None:
        self.__name__ = name
        self.function, self.timeout = function, timeout

    def _call(self, arguments: dict[str, Any]) -> Any:
        try:
            result = self.function(**accepted_by(self.function, arguments))
            return asyncio.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:
            raise RunFailed(f"The reward {self.__name__} raised {type(error).__name__}: {error}") from error

    def __call__(self, **arguments: Any) -> list[float | None]:
        """One number for each completion, or None where this reward does not apply."""
        what = f"The reward {self.__name__}"
        result = call_within(self.timeout, lambda: self._call(arguments), what, "rl_method.reward_timeout")
        return checked_values(self.__name__, result, len(arguments["completions"]))


def checked_values(name: str, result: Any, count: int) -> list[float | None]:
    try:
        if isinstance(result, str | Mapping):
            raise TypeError
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError) as error:
        raise RunFailed(
            f"The reward {name} must return a list of numbers or None, and returned {result!r:.200}."
        ) from error
    if len(values) != count:
        raise RunFailed(f"The reward {name} returned {len(values)} values for {count} completions.")
    if any(value is not None and not math.isfinite(value) for value in values):
        raise RunFailed(f"The reward {name} returned NaN or infinity. Return None where it does not apply.")
    return values


class RewardRegistry:
    """What an entry can name: a built-in reward, one of these plugins', a function, or a reward model's folder."""

    def __init__(self, plugins: Plugins | None = None) -> None:
        self.plugins = plugins or Plugins()
        self.factories = self.plugins.rewards_with(BUILT_IN)

    def _is_named(self, entry: str) -> bool:
        return entry.partition(":")[0] in self.factories

    def _is_folder(self, entry: str) -> bool:
        return not self._is_named(entry) and os.path.isdir(os.path.expanduser(entry))  # noqa: PTH111, PTH112 - any length

    def judge_file(self, entry: str) -> str:
        """Return the file of an entry that names the judge, and else an empty string."""
        name, _, file = entry.partition(":")
        return file if self.factories.get(name) is judge else ""

    def is_code(self, entry: str) -> bool:
        """A judge's file counts too, as it can send any variable of the environment to any server."""
        return bool(self.judge_file(entry)) or not (self._is_named(entry) or self._is_folder(entry))

    def absolute(self, entry: str) -> str:
        """The entry as it reads the same from any working folder."""
        if file := self.judge_file(entry):
            return f"judge:{Path(file).expanduser().resolve()}"
        return str(Path(entry).expanduser().resolve()) if self._is_folder(entry) else absolute_code(entry)

    def model(self, entry: str) -> SavedModel | None:
        if not self._is_folder(entry):
            return None
        saved = open_model(entry, "rl_method.rewards")
        if not saved.scalar_head:
            raise Refusal(f"The reward {entry} is not a reward model. Train one with rl_method=reward.")
        return saved

    def _function(self, entry: str) -> RewardFunction:
        name, _, argument = entry.partition(":")
        if name in self.factories:
            return self.factories[name](argument)
        if ("." not in entry and ":" not in entry) or ("/" in entry and ".py" not in entry):
            raise Refusal(
                f"The reward {entry} is not built in, not a function and not a folder."
                f"{did_you_mean(name, self.factories)} The built-in ones are {', '.join(self.factories)}; "
                "give a function as package.module.name or file.py:name."
            )
        function = load_object(entry, "the reward")
        if not callable(function):
            raise Refusal(f"The reward {entry} is not a function.")
        return function

    def check(self, entries: Sequence[str], columns: Mapping[str, Any]) -> None:
        """Refuses, before any model loads, a reward that cannot be found or that needs a column the data lacks."""
        for entry in entries:
            if saved := self.model(entry):
                base_of(saved)
            else:
                _check_columns(entry, self._function(entry), columns)

    def names(self, entries: Sequence[str]) -> list[str]:
        """Short and distinct, for the metrics."""
        names: list[str] = []
        for entry in entries:
            if (name := entry.partition(":")[0]) not in self.factories:
                name = "reward_model" if self._is_folder(entry) else re.split("[.:]", entry)[-1]
            names.append(name if name not in names else f"{name}_{len(names) + 1}")
        return names

    def load(self, entries: Sequence[str], config: RunConfig, device: "torch.device") -> list[CheckedReward]:
        from runner.rollout.reward_model import RewardModel

        def function(entry: str) -> RewardFunction:
            if saved := self.model(entry):
                return RewardModel(saved, config, device, self.plugins)
            if isinstance(function := self._function(entry), ModelJudge):
                function.cache_path = config.cache_path
            return function

        timeout = getattr(config.rl_method, "reward_timeout", None)
        named = zip(entries, self.names(entries), strict=True)
        return [CheckedReward(name, function(entry), timeout) for entry, name in named]


def _check_columns(entry: str, function: RewardFunction, columns: Mapping[str, Any]) -> None:
    needed = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    for name in function.columns if isinstance(function, ModelJudge) else ():
        if name not in columns or name == "prompt":
            others = ", ".join(sorted(columns.keys() - {"prompt"})) or "no other"
            raise Refusal(f"The reward {entry} lists the column {name}, and beside the prompt the data has {others}.")
    column = getattr(function, "column", None)
    for name in [*needed, *filter(None, [column])]:
        if name not in STANDARD_ARGUMENTS and (name not in columns or name == "prompt"):
            fix = f"Name the column as in {entry.partition(':')[0]}:COLUMN." if column else "Rename the argument."
            raise Refusal(
                f"The reward {entry} needs a column {name}, and the data has {', '.join(columns)}. {fix}"
                f"{did_you_mean(name, [*columns.keys() - {'prompt'}, *STANDARD_ARGUMENTS[:3]])}"
            )
