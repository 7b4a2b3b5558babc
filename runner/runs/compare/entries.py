"""The runs of a comparison: where they are, how they ended, and which of their settings differ."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.schema import RunConfig
from runner.config.storage import walk, without_secrets
from runner.errors import Refusal
from runner.runs.compare.scores import RunScores
from runner.runs.folder import RunFolder

SEARCH_DEPTH = 4
NOT_SETTINGS = ("output_dir", "cache_dir", "rl_method.lr_adapter", "rl_method.lr_full")  # train.lr has the one used


@dataclass
class Entry:
    name: str
    folder: RunFolder
    config: RunConfig | None = None
    result: dict[str, Any] = field(default_factory=dict)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    status: str = "unreadable"
    problem: str | None = None  # why it has no scores
    scores: RunScores | None = None


def find_entries(folders: Sequence[Path]) -> list[Entry]:
    paths: list[Path] = []
    for folder in (folder.expanduser().resolve() for folder in folders):
        found = _runs_below(folder, SEARCH_DEPTH)
        if not found and len(folders) == 1:
            raise Refusal(f"{folder} holds no run. Name a run's output_dir, or the folder of a sweep.")
        if not found and not folder.is_dir():
            raise Refusal(f"There is no folder {folder}. Name a run's output_dir, or the folder of a sweep.")
        paths += found or [folder]  # a sweep's job that was refused before it wrote anything
    paths = list(dict.fromkeys(paths))
    if not any(RunFolder(path).config_file.is_file() for path in paths):
        raise Refusal("None of these folders holds a run. Name a run's output_dir, or the folder of a sweep.")
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return [_read(str(path.relative_to(root)), RunFolder(path)) for path in paths]


def _runs_below(folder: Path, depth: int) -> list[Path]:
    if RunFolder(folder).config_file.is_file():
        return [folder]
    if not depth or not folder.is_dir() or not os.access(folder, os.R_OK | os.X_OK):
        return []
    children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    return [run for child in children for run in _runs_below(child, depth - 1)]


def _read(name: str, folder: RunFolder) -> Entry:
    entry = Entry(name, folder)
    try:
        entry.config = folder.read_config()
        entry.result = folder.read_result() or {}
        entry.metrics = folder.read_metrics()
    except Refusal as error:
        entry.problem = str(error)
    except (OSError, ValueError, AttributeError) as error:
        entry.problem = f"Its metrics.jsonl or result.json is damaged: {error}"
    else:
        entry.status = str(entry.result.get("status", "unfinished"))
        if entry.status != "finished":
            entry.problem = str(entry.result.get("error") or "It is still running, or it was stopped.")
    return entry


def differing_settings(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """Each key that is not the same for all, with every entry's value."""
    settings = [_settings(entry.config) if entry.config else {} for entry in entries]
    keys = dict.fromkeys(key for own in settings for key in own)
    order = [field.name for field in dataclasses.fields(RunConfig)]
    return {
        key: [own.get(key, "") for own in settings]
        for key in sorted(keys, key=lambda key: order.index(key.partition(".")[0]))
        if len({own.get(key) for own in settings if own}) > 1
    }


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _settings(config: RunConfig) -> dict[str, str]:
    return {
        key: _text(without_secrets(value))
        for key, _, value in walk(config)
        if key not in NOT_SETTINGS and key != "data.mix" and not dataclasses.is_dataclass(value)
    }
