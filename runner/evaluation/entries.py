"""The runs of a comparison: where they are, how they ended, and which of their settings differ."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.config.credentials import without_secrets
from runner.config.storage import training_keys, walk
from runner.core.errors import Refusal
from runner.core.input_labels import with_input_labels
from runner.evaluation.measures.scores import RunScores
from runner.evaluation.provenance import read_identifying_inputs, stored_data_notes
from runner.runs.folder import RunFolder
from runner.runs.opening import ADAPTER_FILE
from runner.runs.race_record import RaceRecord, read_race
from runner.specs.from_config import config_from_run
from runner.specs.run import ResolvedRun

SEARCH_DEPTH = 4
# Keys that a report does not list among the settings that differ.
HIDDEN_KEYS = (
    *("output_dir", "cache_dir", "data.mix"),
    *("rl_method.lr_adapter", "rl_method.lr_full"),  # train.lr has the one used
    *("train.pause_at", "train.shrink_packs", "train.held_tokens"),  # a race and `resolve` set these
)
TUNED_NAME = re.compile(r"instruct|chat|[-_](it|sft|dpo)\b|^final$", re.IGNORECASE)


@dataclass
class Entry:
    """One model in a comparison: a run, one of its checkpoints, or an external model, whose `run` is None."""

    name: str
    folder: RunFolder
    run: ResolvedRun | None = None
    result: dict[str, Any] = field(default_factory=dict)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    status: str = "unreadable"  # that of its result.json, or else: unfinished, stopped, checkpoint or model
    problem: str | None = None  # why it has no scores
    scores: RunScores | None = None
    step: int | None = None  # of a checkpoint
    sources: str | None = None  # a digest of the data that it trained on
    data_notes: list[str] | None = None  # on what was read, dropped and cut; None: unknown

    @property
    def path(self) -> Path:
        """Return the checkpoint's folder if the entry is a checkpoint, and otherwise the run's or model's folder."""
        if self.step is None:
            return self.folder.path
        return self.folder.checkpoint(self.step)

    @property
    def steps(self) -> int | None:
        """Return the number of steps that the model was trained for, or None if that is unknown."""
        return self.step or self.result.get("steps")

    @property
    def method(self) -> str | None:
        """Return the name of the training method, or None if the entry is not a run."""
        if self.run is None:
            return None
        return self.run.method.name

    @cached_property
    def values(self) -> dict[str, Any]:
        """Return the run's keys with their values as cells of a table, without credentials."""
        if self.run is None:
            return {}
        cells = {}
        for key, _, value in walk(config_from_run(self.run)):
            if key not in HIDDEN_KEYS and not dataclasses.is_dataclass(value):
                cells[key] = setting_cell(key, with_input_labels(value))
        return cells

    @cached_property
    def settings(self) -> dict[str, str]:
        """Return the run's keys with their values as the text that a report shows."""
        return {key: _format_value(value) for key, value in self.values.items()}

    @cached_property
    def training_keys(self) -> dict[str, Any]:
        """Return the config keys that affect training, with their values. An external model has none."""
        if self.run is None:
            return {}
        return training_keys(config_from_run(self.run), name_inputs=with_input_labels)


def find_entries(folders: Sequence[Path]) -> list[Entry]:
    """Return an entry for each run, checkpoint or model in these folders, named by its relative path.

    Refuse if a folder does not exist, or if none of the folders holds anything to compare.
    """
    paths: list[Path] = []
    for given in folders:
        folder = given.expanduser().resolve()
        if folder.name == "final" and _is_run(folder.parent):
            folder = folder.parent

        if _checkpoint_step(folder) or _is_model(folder):
            paths.append(folder)
        elif runs := find_runs(folder):
            paths += runs
        elif len(folders) == 1:
            raise Refusal(f"{folder} holds no run. Name a run's output_dir, or the folder of a sweep.")
        elif not folder.is_dir():
            raise Refusal(f"There is no folder {folder}. Name a run's output_dir, or the folder of a sweep.")
        else:
            paths.append(folder)  # a sweep's job that was refused before it wrote anything

    paths = list(dict.fromkeys(paths))
    if not any(_is_run(path) or _checkpoint_step(path) or _is_model(path) for path in paths):
        raise Refusal("None of these folders holds a run. Name a run's output_dir, or the folder of a sweep.")
    root = Path(os.path.commonpath([_enclosing_folder(path) for path in paths]))
    return [_read_entry(str(path.relative_to(root)), path) for path in paths]


def find_runs(folder: Path, depth: int = SEARCH_DEPTH) -> list[Path]:
    """Return the run folders at or below `folder`, at most `depth` levels down."""
    if _is_run(folder):
        return [folder]
    if not depth or not folder.is_dir() or not os.access(folder, os.R_OK | os.X_OK):
        return []

    runs = []
    for child in sorted(folder.iterdir()):
        if child.name.startswith("."):
            continue
        # A link to a neighbour, such as a race's `best`, is no further run.
        if child.is_symlink() and child.resolve().is_relative_to(folder):
            continue
        runs += find_runs(child, depth - 1)
    return runs


def find_race(entries: Sequence[Entry]) -> RaceRecord | None:
    """Return the record of the race that these entries belong to, or None.

    It is also None if one of the race's runs is missing from `entries`, or a sweep has since finished the jobs that the
    race stopped.
    """
    race_folder = entries[0].folder.path.parent
    race = read_race(race_folder)
    if race is None:
        return None

    statuses = {entry.folder.path: entry.status for entry in entries}
    all_finished = set(statuses.values()) == {"finished"}
    for lane in race.lanes:
        for name in lane.jobs:
            job = race_folder / name
            if not _is_run(job):
                continue
            if job not in statuses or (lane.stopped and all_finished):
                return None
    return race


def differing_settings(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """Return each key that is not the same for all the runs, with every entry's value, in the order of the config."""
    sections: list[str] = []
    keys: list[str] = []
    for entry in entries:
        if entry.run:
            sections += entry.run.settings
            keys += entry.settings

    differing = {}
    for key in sorted(dict.fromkeys(keys), key=lambda key: sections.index(key.partition(".")[0])):
        values = {entry.settings.get(key) for entry in entries if entry.settings}
        if len(values) > 1:
            differing[key] = [entry.settings.get(key, "") for entry in entries]
    return differing


def setting_cell(key: str, value: Any) -> Any:
    """Return a key's value without credentials: a number, a boolean or None as it is, and anything else as text."""
    value = without_secrets(value, key)
    if value is None or isinstance(value, int | float):
        return value
    return _format_value(value)


def has_tuned_start(entry: Entry, start_name: str) -> bool:
    """True if the run started from another run, or from a model whose name says that it is tuned."""
    if entry.run and entry.run.policy.source.init_from:
        return True
    return bool(TUNED_NAME.search(Path(start_name).name))


def start_label(is_tuned: bool) -> str:
    """Return what the tables call a model that runs started from."""
    return "start" if is_tuned else "untrained"


def _is_run(path: Path) -> bool:
    """True if `path` is a run folder."""
    return RunFolder(path).config_file.is_file()


def _is_model(path: Path) -> bool:
    """True if `path` holds a saved model or adapter, and is not a run folder."""
    return not _is_run(path) and any((path / name).is_file() for name in ("config.json", ADAPTER_FILE))


def _checkpoint_step(path: Path) -> int | None:
    """Return the step of the checkpoint at `path`, or None if it is not a checkpoint of a run."""
    run = RunFolder(path.parent.parent)
    if not _is_run(run.path):
        return None
    for step in run.checkpoint_steps():
        if run.checkpoint(step) == path:
            return step
    return None


def _enclosing_folder(path: Path) -> Path:
    """Return the folder that holds a run or model. For a checkpoint, that is the one that holds its run."""
    if _checkpoint_step(path):
        return path.parents[2]
    return path.parents[0]


def _read_entry(name: str, path: Path) -> Entry:
    """Build the entry for the run, checkpoint or model at `path`. A read error is stored as its `problem`."""
    step = _checkpoint_step(path)
    if step:
        folder = RunFolder(path.parent.parent)
    elif _is_model(path):
        return Entry(name, RunFolder(path), status="model")
    else:
        folder = RunFolder(path)

    entry = Entry(name, folder, step=step)
    try:
        entry.run = folder.read_run()
        if step:
            entry.metrics = [line for line in folder.read_metrics() if line["step"] <= step]
        else:
            entry.result = folder.read_result() or {}
            entry.metrics = list(folder.read_metrics())
        entry.sources = read_identifying_inputs(folder).get("sources")
        entry.data_notes = stored_data_notes(folder)
    except Refusal as error:
        entry.problem = str(error)
    except (OSError, ValueError, AttributeError, KeyError) as error:
        entry.problem = f"Its metrics.jsonl or result.json is damaged: {error}"
    else:
        entry.status, entry.problem = _status_and_problem(entry)
    return entry


def _status_and_problem(entry: Entry) -> tuple[str, str | None]:
    """Return a readable run's status, and the reason why it cannot be scored, or None if it can."""
    if entry.step:
        return "checkpoint", None
    status = str(entry.result.get("status", "unfinished"))
    if status == "finished":
        return status, None
    if status == "interrupted":
        race = read_race(entry.path.parent)
        if race and (reason := race.why_stopped(entry.path.name)):
            return "stopped", f"The race stopped it ({reason})."
    return status, str(entry.result.get("error") or "It is still running, or it was stopped.")


def _format_value(value: object) -> str:
    """Return a setting's value as text: a string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
