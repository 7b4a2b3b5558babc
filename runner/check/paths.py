"""Paths as a run folder must hold them, so that they mean the same from any working folder."""

import copy
from datetime import datetime
from pathlib import Path

from runner.config.plugins import as_entry
from runner.config.schema import RunConfig
from runner.core.user_code import absolute_code
from runner.data.readers.paths import absolute_data
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.runs.folder import unused_name


def resolve_paths(config: RunConfig) -> RunConfig:
    """Return a copy of the config with its paths absolute."""
    config = copy.deepcopy(config)
    if (local := Path(config.model.path).expanduser()).is_dir():
        config.model.path = str(local.resolve())
    if (tokenizer := config.model.other_tokenizer) and (local := Path(tokenizer).expanduser()).is_dir():
        config.model.tokenizer = str(local.resolve())
    for key in ("init_from", "output_dir", "cache_dir"):
        if (path := getattr(config, key)) is not None:
            setattr(config, key, str(Path(path).expanduser().resolve()))
    config.data.path = absolute_data(config.data.path)
    config.data.eval_path = config.data.eval_path and absolute_data(config.data.eval_path)
    config.retain.path = config.retain.path and absolute_data(config.retain.path)
    for source in config.data.mix:
        source.path = absolute_data(source.path)
    method = config.rl_method
    if isinstance(method, OnlineMethod):
        from runner.rewards.registry import RewardRegistry  # slow to import, and no rule has run yet

        method.rewards = [RewardRegistry().absolute(entry) for entry in method.rewards]
        method.tools = [absolute_code(entry) for entry in method.tools]
        method.environment = method.environment and absolute_code(method.environment)
    if isinstance(method, Distill) and method.teacher and (local := Path(method.teacher).expanduser()).exists():
        method.teacher = str(local.resolve())
    config.plugins = [{**entry, "path": absolute_code(entry["path"])} for entry in map(as_entry, config.plugins)]
    return config


def default_output_dir(config: RunConfig) -> str:
    """Return a folder for a run that names none: by the time, the method and the adapter, and not yet in use."""
    return unused_name(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}-{config.rl_method.name}-{config.adapter.name}")
