"""Trains and plans one run from Python."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from runner.api.results import RunResult, run_result
from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.storage import from_dict
from runner.core.errors import Refusal

if TYPE_CHECKING:
    from runner.check.resolution import Resolution


def run(config: RunConfig) -> RunResult:
    """Train, and return the contents of result.json, with the run folder as `output_dir` and each step's `metrics`."""
    from runner.check.paths import default_output_dir
    from runner.launch import run as launcher

    config = _type_checked(config)
    config.output_dir = config.output_dir or default_output_dir(config)
    return run_result(launcher.run(config), Path(config.output_dir).expanduser().resolve())


def plan(config: RunConfig) -> "Resolution":
    """Validate and describe a run. The result has the resolved `config`, `warnings` and `memory`."""
    from runner.launch import plan as planner

    return planner.plan(_type_checked(config))


def _type_checked(config: RunConfig) -> RunConfig:
    """Return a copy of the config, validated against the schema as on the command line. Refuse a wrong type."""
    if not isinstance(config, RunConfig):
        raise Refusal(f"Pass a runner.RunConfig, not a {type(config).__name__}.")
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
