"""Paths as a run folder must hold them, so that they mean the same from any working folder."""

import copy
import glob
import os
from pathlib import Path

from runner.config.schema import RunConfig
from runner.methods.online import OnlineMethod
from runner.plugins import as_entry
from runner.rollout.builtin_rewards import BUILT_IN


def resolve_paths(config: RunConfig) -> RunConfig:
    """Returns a copy."""
    config = copy.deepcopy(config)
    if (local := Path(config.model.path).expanduser()).is_dir():
        config.model.path = str(local.resolve())
    for key in ("init_from", "output_dir", "cache_dir"):
        if (path := getattr(config, key)) is not None:
            setattr(config, key, str(Path(path).expanduser().resolve()))
    config.data.path = absolute_data(config.data.path)
    config.data.eval_path = config.data.eval_path and absolute_data(config.data.eval_path)
    for source in config.data.mix:
        source.path = absolute_data(source.path)
    if isinstance(method := config.rl_method, OnlineMethod):
        method.rewards = [absolute_reward(entry) for entry in method.rewards]
    config.plugins = [{**entry, "path": _absolute_code(entry["path"])} for entry in map(as_entry, config.plugins)]
    return config


def absolute_data(path: str) -> str:
    if _exists(path):
        return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 - a link's own name gives the format
    is_relative_glob = any(mark in path for mark in "*?[") and ":" not in path and not path.startswith(("/", "~"))
    return f"{glob.escape(str(Path.cwd()))}/{path}" if is_relative_glob else path


def absolute_reward(entry: str) -> str:
    is_folder = entry.partition(":")[0] not in BUILT_IN and _exists(entry)
    return str(Path(entry).expanduser().resolve()) if is_folder else _absolute_code(entry)


def is_code(reward: str) -> bool:
    """Whether it is neither built in nor a reward model's folder."""
    return reward.partition(":")[0] not in BUILT_IN and not (_exists(reward) and Path(reward).expanduser().is_dir())


def _absolute_code(path: str) -> str:
    file, _, name = path.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}" if file.endswith(".py") and _exists(file) else path


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 - these take any text, however long
