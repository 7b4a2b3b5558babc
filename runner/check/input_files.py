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

# For each key of the config that names files, the digest of each file by name. Some are a commit, or a size and time.
InputFiles = dict[str, dict[str, str]]

# The rest of a judge's file says how to reach the server, and may have to change for a run to go on.
JUDGE_KEYS = ("model", "rubric", "scale", "columns", "request", "show_thoughts")


def data_and_model_hashes(config: RunConfig, data: "PreparedData") -> dict[str, str]:
    """Return the hashes of the rows and of the starting weights, as inputs.json holds them."""
    start = find_start(policy_spec(config))
    return {"data": data.fingerprint, "model": start.identity().files}


def input_file_digests(config: RunConfig, data: "PreparedData") -> InputFiles:
    """Return a digest of each stream's file, piece of code, model and template that the config names."""
    method = config.rl_method
    files: InputFiles = {"data": data.stream_digests}
    code: dict[str, Sequence[str | None]] = {
        "plugins": [entry["path"] for entry in config.plugins],
        "data.transform": [config.data.transform, *(source.transform for source in config.data.mix)],
        "engine.trainer_cls": [config.engine.trainer_cls],
    }
    if isinstance(method, OnlineMethod):
        code |= {"rl_method.tools": method.tools, "rl_method.environment": [method.environment]}
        files["rl_method.rewards"] = _reward_digests(config, method.rewards)
    for key, entries in code.items():
        files[key] = {}
        for entry in filter(None, entries):
            files[key] |= code_digests(entry)
    if isinstance(method, Distill) and method.teacher:
        files["rl_method.teacher"] = _model_digests(method.teacher)
    files["model.chat_template"] = _file_digests(config.model.chat_template or "")
    retain = retain_spec(config)
    if retain.weight and retain.source:
        files["retain.path"] = content_digests([retain_source(retain.source)])
    return {key: digests for key, digests in files.items() if digests}


def _reward_digests(config: RunConfig, entries: list[str]) -> dict[str, str]:
    """Return the digests, by name, of what defines each reward: a judge's file, a plugin's file, a model or code."""
    registry = RewardRegistry(Plugins(config.plugins))
    digests = {}
    for entry in entries:
        name, _, argument = entry.partition(":")
        file = registry.judge_file(entry)
        if file:
            settings = dataclasses.asdict(read_judge_file(Path(file).expanduser()))
            digests[file] = digest([repr(settings[key]) for key in JUDGE_KEYS])
            continue
        if name in registry.factories:
            digests |= _file_digests(argument)  # a plugin's reward may take a file
            continue
        model = registry.model_entry(entry)
        if model:
            digests |= _model_digests(model.path)
        else:
            digests |= code_digests(entry)
    return digests


def _file_digests(text: str) -> dict[str, str]:
    """Return `{path: digest}` for the file that `text` names, or an empty dict if it names none."""
    if not os.path.isfile(os.path.expanduser(text)):  # noqa: PTH111, PTH113 - these take any text, however long
        return {}
    file = Path(text).expanduser().resolve()
    return {str(file): file_digest(file)}


def _model_digests(name: str) -> dict[str, str]:
    """Return `{name: digest}` of a local model's weights or a hub model's commit, or an empty dict if unreachable."""
    with suppress(Refusal):  # a login node that cannot reach the hub
        if not Path(name).is_dir():
            return {name: COMMIT + config_file(name, None).parent.name}
        saved = open_model(name)
        if saved.checkpoint:  # its index holds the checksums of its weights
            return {name: file_digest(saved.checkpoint / "checkpoint.json")}
        return {name: hash_weights(saved.path)}
    return {}


def files_digest(files: InputFiles) -> str | None:
    """Return one hash of all the files' digests, or None if there are none.

    Digests that are hub commits are left out, because not every node can reach the hub to look them up.
    """
    digests = sorted(value for by_name in files.values() for value in by_name.values() if not value.startswith(COMMIT))
    if not digests:
        return None
    return digest(digests)


def changed_files(before: InputFiles, now: InputFiles) -> list[str]:
    """Return a message line for each file that is changed, new or gone. A file that only moved is not reported."""
    lines = []
    for key, old in before.items():
        if key not in now:
            continue
        new = now[key]
        old_digests = set(old.values())
        new_digests = set(new.values())
        for name, value in new.items():
            if name in old and old[name] != value:
                lines.append(f"{name} ({key}) has changed{_change_detail(key, old[name])}")
            elif value not in old_digests:
                lines.append(f"{name} ({key}) is new")
        lines += [f"{name} ({key}) is gone" for name in old if name not in new and old[name] not in new_digests]
    return lines


def _change_detail(key: str, value: str) -> str:
    """Return a suffix for "has changed" that says how, given the file's former digest. It may be empty."""
    if value.startswith(COMMIT) and key == "data":
        return f"; it was at data.revision={value.removeprefix(COMMIT)}"
    if value.startswith(COMMIT):
        return f"; it was at commit {value.removeprefix(COMMIT)}"
    if value.startswith(TIME):
        return ", by its size and time"
    return ""
