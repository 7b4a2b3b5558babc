"""Hashes of the rows, the weights and the other files that decide what a run learns, and which have changed."""

import dataclasses
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.hashing import digest, file_digest
from runner.core.user_code import code_digests
from runner.data.retain import retain_source
from runner.data.streams.contents import COMMIT, TIME, content_digests
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.models.base.files import config_file, hash_weights
from runner.models.start import find_start
from runner.rewards.judge.grading import read_judge_file
from runner.rewards.registry import RewardRegistry
from runner.runs.opening import open_model
from runner.specs.from_config import policy_spec, retain_spec

if TYPE_CHECKING:
    from runner.data.base import PreparedData

# For each key of the config that names files, a mark of each file by its name.
InputFiles = dict[str, dict[str, str]]

# The rest of a judge's file says how to reach the server, and may have to change for a run to go on.
JUDGE_KEYS = ("model", "rubric", "scale", "columns", "request", "show_thoughts")


def fingerprints(config: RunConfig, data: "PreparedData") -> dict[str, str]:
    """Return the hashes of the rows and of the starting weights, as inputs.json holds them."""
    start = find_start(policy_spec(config))
    return {"data": data.fingerprint, "model": start.identity().files}


def input_files(config: RunConfig, data: "PreparedData") -> InputFiles:
    """Return a mark of each stream's file, piece of code, model and template that the config names."""
    method = config.rl_method
    files: InputFiles = {"data": data.stream_digests}
    code: dict[str, Sequence[str | None]] = {
        "plugins": [entry["path"] for entry in config.plugins],
        "engine.trainer_cls": [config.engine.trainer_cls],
    }
    if isinstance(method, OnlineMethod):
        code |= {"rl_method.tools": method.tools, "rl_method.environment": [method.environment]}
        files["rl_method.rewards"] = _reward_marks(config, method.rewards)
    for key, entries in code.items():
        files[key] = {name: mark for entry in entries if entry for name, mark in code_digests(entry).items()}
    if isinstance(method, Distill) and method.teacher:
        files["rl_method.teacher"] = _model_marks(method.teacher)
    files["model.chat_template"] = _file_marks(config.model.chat_template or "")
    retain = retain_spec(config)
    if retain.weight and retain.source:
        files["retain.path"] = content_digests([retain_source(retain.source)])
    return {key: marks for key, marks in files.items() if marks}


def _reward_marks(config: RunConfig, entries: list[str]) -> dict[str, str]:
    registry = RewardRegistry(Plugins(config.plugins))
    marks = {}
    for entry in entries:
        name, _, argument = entry.partition(":")
        if file := registry.judge_file(entry):
            settings = dataclasses.asdict(read_judge_file(Path(file).expanduser()))
            marks[file] = digest([repr(settings[key]) for key in JUDGE_KEYS])
        elif name in registry.factories:
            marks |= _file_marks(argument)  # a plugin's reward may take a file
        elif model := registry.model_entry(entry):
            marks |= _model_marks(model.path)
        else:
            marks |= code_digests(entry)
    return marks


def _file_marks(text: str) -> dict[str, str]:
    """Return nothing for text that names no file."""
    if not os.path.isfile(os.path.expanduser(text)):  # noqa: PTH111, PTH113 - these take any text, however long
        return {}
    file = Path(text).expanduser().resolve()
    return {str(file): file_digest(file)}


def _model_marks(name: str) -> dict[str, str]:
    with suppress(Refusal):  # a login node that cannot reach the hub
        if Path(name).is_dir():
            saved = open_model(name)
            # A checkpoint's index holds the checksums of its weights.
            index = saved.checkpoint and saved.checkpoint / "checkpoint.json"
            return {name: file_digest(index) if index else hash_weights(saved.path)}
        return {name: COMMIT + config_file(name, None).parent.name}
    return {}


def files_digest(files: InputFiles) -> str | None:
    """Return one hash for all the files, or None without any. A commit is left out, as not every node sees the hub."""
    marks = sorted(mark for own in files.values() for mark in own.values() if not mark.startswith(COMMIT))
    return digest(marks) if marks else None


def changed_files(before: InputFiles, now: InputFiles) -> list[str]:
    """Return a line for each file that differs. One that has only moved does not."""
    lines = []
    for key in (key for key in before if key in now):
        old, new = before[key], now[key]
        old_marks, new_marks = set(old.values()), set(new.values())
        for name, mark in new.items():
            if name in old and old[name] != mark:
                lines.append(f"{name} ({key}) has changed{_detail(key, old[name])}")
            elif mark not in old_marks:
                lines.append(f"{name} ({key}) is new")
        lines += [f"{name} ({key}) is gone" for name in old if name not in new and old[name] not in new_marks]
    return lines


def _detail(key: str, mark: str) -> str:
    if mark.startswith(COMMIT):
        return f"; it was at {'data.revision=' if key == 'data' else 'commit '}{mark.removeprefix(COMMIT)}"
    return ", by its size and time" if mark.startswith(TIME) else ""
