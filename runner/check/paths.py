"""Paths as a run folder must hold them, so that they mean the same from any working folder."""

import copy
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from runner.config.plugins import serialize_plugin
from runner.config.schema import RunConfig
from runner.core.python_inputs import check_inputs_can_be_copied
from runner.core.user_code import absolute_code_path
from runner.data.readers.paths import absolute_data_path
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.runs.folder import unused_name


def resolve_paths(config: RunConfig) -> RunConfig:
    """Return a copy of the config with its paths absolute."""
    config = copy.deepcopy(config)
    if Path(config.model.path).expanduser().is_dir():
        config.model.path = _absolute(config.model.path)
    tokenizer = config.model.separate_tokenizer
    if tokenizer and Path(tokenizer).expanduser().is_dir():
        config.model.tokenizer = _absolute(tokenizer)
    for key in ("init_from", "output_dir", "cache_dir"):
        path = getattr(config, key)
        if path is not None:
            setattr(config, key, _absolute(path))

    config.data.path = absolute_data_path(config.data.path)
    if config.data.eval_path:
        config.data.eval_path = absolute_data_path(config.data.eval_path)
    if config.retain.path:
        config.retain.path = absolute_data_path(config.retain.path)
    if config.data.transform:
        config.data.transform = absolute_code_path(config.data.transform)
    for source in config.data.mix:
        source.path = absolute_data_path(source.path)
        if source.transform:
            source.transform = absolute_code_path(source.transform)
    for info in (config.data.dataset_info, *(source.dataset_info for source in config.data.mix)):
        if isinstance(info.get("media_dir"), str):
            info["media_dir"] = _absolute(info["media_dir"])

    method = config.rl_method
    if isinstance(method, OnlineMethod):
        from runner.rewards.registry import RewardRegistry  # slow to import, and no rule has run yet

        method.rewards = [RewardRegistry().absolute_entry(entry) for entry in method.rewards]
        method.tools = [absolute_code_path(entry) for entry in method.tools]
        if method.environment:
            method.environment = absolute_code_path(method.environment)
    if isinstance(method, Distill) and method.teacher and Path(method.teacher).expanduser().exists():
        method.teacher = _absolute(method.teacher)
    config.plugins = [
        {**entry, "path": absolute_code_path(entry["path"])} for entry in map(serialize_plugin, config.plugins)
    ]
    check_inputs_can_be_copied(asdict(config))
    return config


def _absolute(path: str) -> str:
    """Return the path without `~`, links or relative parts."""
    return str(Path(path).expanduser().resolve())


def default_output_dir(config: RunConfig) -> str:
    """Return a folder for a run that names none: by the time, the method and the adapter, and not yet in use."""
    return unused_name(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}-{config.rl_method.name}-{config.adapter.name}")
