"""The runs of a comparison: where they are, how they ended, and which of their settings differ."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.config.credentials import without_secrets
from runner.config.storage import training_keys, walk
from runner.core.errors import Refusal
from runner.evaluation.answers.scores import RunScores
from runner.evaluation.provenance import stored_inputs
from runner.evaluation.report.data_notes import stored_data_notes
from runner.runs.folder import RunFolder
from runner.runs.opening import ADAPTER_FILE
from runner.runs.race_record import RaceRecord, read_race
from runner.specs.from_config import config_of
from runner.specs.run import ResolvedRun

SEARCH_DEPTH = 4
NOT_SETTINGS = (
    *("output_dir", "cache_dir", "data.mix"),
    *("rl_method.lr_adapter", "rl_method.lr_full"),  # train.lr has the one used
    *("train.pause_at", "train.shrink_packs", "train.held_tokens"),  # a race and `resolve` set these
)


@dataclass
class Entry:
    """A run, one of its checkpoints, or a model from elsewhere, which has no `run`."""

    name: str
    folder: RunFolder
    run: ResolvedRun | None = None
    result: dict[str, Any] = field(default_factory=dict)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    status: str = "unreadable"
    problem: str | None = None  # why it has no scores
    scores: RunScores | None = None
    step: int | None = None  # of a checkpoint
    sources: str | None = None  # a digest of the data that it trained on
    data_notes: list[str] = field(default_factory=list)  # on what was read, dropped and cut

    @property
    def path(self) -> Path:
        return self.folder.path if self.step is None else self.folder.checkpoint(self.step)

    @property
    def steps(self) -> int | None:
        return self.step or self.result.get("steps")

    @cached_property
    def settings(self) -> dict[str, str]:
        """Return the run's keys with their values as a report shows them, which is without credentials."""
        if self.run is None:
            return {}
        shown = {}
        for key, _, value in walk(config_of(self.run)):
            if key not in NOT_SETTINGS and not dataclasses.is_dataclass(value):
                shown[key] = _text(without_secrets(value, key))
        return shown

    @cached_property
    def training_keys(self) -> dict[str, Any]:
        """Return the keys that decided what the run learned, with their values."""
        if self.run is None:
            return {}
        return training_keys(config_of(self.run))


def find_entries(folders: Sequence[Path]) -> list[Entry]:
    paths: list[Path] = []
    for folder in (folder.expanduser().resolve() for folder in folders):
        if folder.name == "final" and _is_run(folder.parent):
            folder = folder.parent
        found = [folder] if _step_of(folder) or _is_model(folder) else runs_below(folder)
        if not found and len(folders) == 1:
            raise Refusal(f"{folder} holds no run. Name a run's output_dir, or the folder of a sweep.")
        if not found and not folder.is_dir():
            raise Refusal(f"There is no folder {folder}. Name a run's output_dir, or the folder of a sweep.")
        paths += found or [folder]  # a sweep's job that was refused before it wrote anything
    paths = list(dict.fromkeys(paths))
    if not any(_is_run(path) or _step_of(path) or _is_model(path) for path in paths):
        raise Refusal("None of these folders holds a run. Name a run's output_dir, or the folder of a sweep.")
    root = Path(os.path.commonpath([path.parents[2 if _step_of(path) else 0] for path in paths]))
    return [_read(str(path.relative_to(root)), path) for path in paths]


def runs_below(folder: Path, depth: int = SEARCH_DEPTH) -> list[Path]:
    if _is_run(folder):
        return [folder]
    if not depth or not folder.is_dir() or not os.access(folder, os.R_OK | os.X_OK):
        return []
    children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    # A link to a neighbour, such as a race's `best`, is no further run.
    own = [child for child in children if not (child.is_symlink() and child.resolve().is_relative_to(folder))]
    return [run for child in own for run in runs_below(child, depth - 1)]


def _is_run(path: Path) -> bool:
    return RunFolder(path).config_file.is_file()


def _is_model(path: Path) -> bool:
    return not _is_run(path) and any((path / name).is_file() for name in ("config.json", ADAPTER_FILE))


def _step_of(path: Path) -> int | None:
    run = RunFolder(path.parent.parent)
    return next((s for s in run.checkpoint_steps() if run.checkpoint(s) == path), None) if _is_run(run.path) else None


def _read(name: str, path: Path) -> Entry:
    step = _step_of(path)
    if not step and _is_model(path):
        return Entry(name, RunFolder(path), status="model")
    folder = RunFolder(path.parent.parent if step else path)
    entry = Entry(name, folder, step=step)
    try:
        entry.run = folder.read_run()
        entry.result = {} if step else folder.read_result() or {}
        entry.metrics = [line for line in folder.read_metrics() if not step or line["step"] <= step]
        entry.sources = stored_inputs(folder).get("sources")
        entry.data_notes = stored_data_notes(folder)
    except Refusal as error:
        entry.problem = str(error)
    except (OSError, ValueError, AttributeError) as error:
        entry.problem = f"Its metrics.jsonl or result.json is damaged: {error}"
    else:
        entry.status = "checkpoint" if step else str(entry.result.get("status", "unfinished"))
        if entry.status == "interrupted" and (race := read_race(path.parent)) and (why := race.why_stopped(path.name)):
            entry.status, entry.problem = "stopped", f"The race stopped it ({why})."
        elif entry.status not in ("finished", "checkpoint"):
            entry.problem = str(entry.result.get("error") or "It is still running, or it was stopped.")
    return entry


def race_of(entries: Sequence[Entry]) -> RaceRecord | None:
    """The race whose jobs these are, unless a sweep has since finished those that it stopped."""
    home, states = entries[0].folder.path.parent, {entry.folder.path: entry.status for entry in entries}
    if (race := read_race(home)) is None:
        return None
    jobs = [(home / name, lane) for lane in race.lanes for name in lane.jobs if _is_run(home / name)]
    has_gone_on = any(lane.stopped for _, lane in jobs) and set(states.values()) == {"finished"}
    return race if all(path in states for path, _ in jobs) and not has_gone_on else None


def differing_settings(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """Each key that is not the same for all, with every entry's value."""
    settings = [entry.settings for entry in entries]
    keys = dict.fromkeys(key for own in settings for key in own)
    order = list(dict.fromkeys(section for entry in entries if entry.run for section in entry.run.settings))
    return {
        key: [own.get(key, "") for own in settings]
        for key in sorted(keys, key=lambda key: order.index(key.partition(".")[0]))
        if len({own.get(key) for own in settings if own}) > 1
    }


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
