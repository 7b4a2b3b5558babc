"""Trains and plans one run from Python."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.api.caller import restoring_process
from runner.api.inputs.staging import Callables, Staging, staging
from runner.api.results import RunResult, run_result
from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.storage import from_dict
from runner.core.errors import Refusal

if TYPE_CHECKING:
    from runner.check.resolution import Resolution


def run(
    config: RunConfig,
    *,
    train_data: Any = None,
    eval_data: Any = None,
    rewards: Callables | None = None,
    tools: Callables | None = None,
) -> RunResult:
    """Train, and return the contents of result.json, with the run folder as `output_dir` and each step's `metrics`.

    `train_data` and `eval_data` are each a `datasets.Dataset`, a DataFrame or a list of dicts. `rewards` and `tools`
    are lists of functions and of the strings that the config takes. The run folder keeps a copy of them all.
    """
    from runner.check.paths import default_output_dir
    from runner.launch import run as launcher

    with restoring_process(), staging() as staged:
        config = _with_inputs(config, staged, train_data, eval_data, rewards, tools)
        config.output_dir = config.output_dir or default_output_dir(config)
        return run_result(launcher.run(config), Path(config.output_dir).expanduser().resolve())


def plan(
    config: RunConfig,
    *,
    train_data: Any = None,
    eval_data: Any = None,
    rewards: Callables | None = None,
    tools: Callables | None = None,
) -> "Resolution":
    """Validate and describe what `run` would train. The result has the resolved `config`, `warnings` and `memory`."""
    from runner.launch import plan as planner

    with restoring_process(), staging() as staged:
        return planner.plan(_with_inputs(config, staged, train_data, eval_data, rewards, tools))


def _with_inputs(
    config: RunConfig,
    staged: Staging,
    train_data: Any,
    eval_data: Any,
    rewards: Callables | None,
    tools: Callables | None,
) -> RunConfig:
    """Store the rows and functions, and return a checked copy of the config that names them. The rows take longest."""
    if not isinstance(config, RunConfig):
        raise Refusal(f"Pass a runner.RunConfig, not a {type(config).__name__}.")
    config = staged.with_functions(config, rewards, tools)
    staged.store_functions()
    return staged.with_rows(_type_checked(config), train_data, eval_data)


def _type_checked(config: RunConfig) -> RunConfig:
    """Return a copy of the config, validated against the schema as on the command line. Refuse a wrong type."""
    if not isinstance(config.plugins, list | tuple):
        raise Refusal(f"plugins is a list. Write plugins=[{config.plugins!r}].")
    plugins = Plugins(config.plugins)
    checked = from_dict(dataclasses.asdict(dataclasses.replace(config, plugins=plugins.entries)), plugins.methods)
    # Workers find a method by its name, so an unregistered subclass would silently train as its parent.
    if not isinstance(config.rl_method, dict) and type(config.rl_method) is not type(checked.rl_method):
        raise Refusal(
            f"rl_method is a {type(config.rl_method).__name__}, and its name {checked.rl_method.name!r} belongs to "
            f"{type(checked.rl_method).__name__}. Give it a name of its own, and return it from a plugin's methods()."
        )
    return checked
