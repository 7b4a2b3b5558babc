"""Adds the rows and functions of a sweep or a race to its overrides."""

from collections.abc import Sequence
from typing import Any

from runner.api.inputs.staging import Callables, Staging, check_no_other_rows
from runner.config.composition.compose import compose
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.overrides import hydra_value
from runner.methods.online import OnlineMethod
from runner.sweep.setup import read_grid

# An axis of one of these keys may change a job's method, rewards, tools or data.
_DECIDING_KEYS = ("rl_method", "experiment", "data", "race")


def with_inputs(
    words: list[str],
    staged: Staging,
    *,
    train_data: Any,
    eval_data: Any,
    rewards: Callables | None,
    tools: Callables | None,
    racing: bool,
) -> list[str]:
    """Store the rows and functions, and return the overrides with those that name them.

    In a race of methods that do not sample, the rewards score the jobs' answers, as `race.rewards`.
    """
    if all(given is None for given in (train_data, eval_data, rewards, tools)):
        return words
    configs = _representative_configs(words)
    for config in configs:
        check_no_other_rows(config.data, train_data, eval_data)

    values: dict[str, Any] = {}
    if rewards is not None:
        key = "rl_method.rewards"
        if racing and not any(isinstance(config.rl_method, OnlineMethod) for config in configs):
            key = "race.rewards"
        _check_takes(configs, key)
        values[key] = staged.entries(rewards, "reward")
    if tools is not None:
        _check_takes(configs, "rl_method.tools")
        values["rl_method.tools"] = staged.entries(tools, "tool")
    staged.store_functions()

    if train_data is not None:
        values["data.path"] = staged.rows(train_data, "train_data")
    if eval_data is not None:
        values["data.eval_path"] = staged.rows(eval_data, "eval_data")
    return [*words, *(f"{key}={hydra_value(value)}" for key, value in values.items())]


def _representative_configs(words: Sequence[str]) -> list[RunConfig]:
    """Return the config of the first job, and of each that differs from it in one of `_DECIDING_KEYS`."""
    grid, _ = read_grid(words)
    first = {key: axis[0] for key, axis in grid.axes.items()}
    jobs = [first]
    for key, axis in grid.axes.items():
        if key.startswith(_DECIDING_KEYS):
            jobs += [first | {key: option} for option in axis[1:]]
    # A key such as rl_method.beta may be meant for some of the methods only.
    return [compose([text for key, text in job.items() if not _is_method_setting(key)]) for job in jobs]


def _is_method_setting(key: str) -> bool:
    """True for a key of the method, other than its rewards and tools."""
    return key.startswith("rl_method.") and key not in ("rl_method.rewards", "rl_method.tools")


def _check_takes(configs: Sequence[RunConfig], key: str) -> None:
    """Refuse rewards or tools for `key` if a job lacks that key, or has set it already."""
    section, _, name = key.partition(".")
    for config in configs:
        if not hasattr(getattr(config, section), name):
            raise Refusal(
                f"{name}= is for methods that sample their own answers, and rl_method={config.rl_method.name} does "
                f"not. Name only such methods, as in rl_method=grpo,rloo, or remove {name}=."
            )
        if getattr(getattr(config, section), name):
            raise Refusal(f"Both {name}= and {key} are given. List them all in {name}=, which takes names too.")
