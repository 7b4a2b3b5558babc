"""`status`: the progress of a run, a sweep or a race, from its folder alone."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runner.core.console import console, printable
from runner.core.errors import Refusal
from runner.core.files import atomic_write_if_ours, read_json
from runner.evaluation.entries import runs_below
from runner.evaluation.provenance import stored_inputs
from runner.evaluation.report.tables import duration, print_table
from runner.launch.claim import is_locked
from runner.runs.folder import RunFolder
from runner.runs.race_record import RaceRecord, read_race
from runner.sweep.launcher import SweepJob
from runner.sweep.progress import HEADER, OVER, Progress, read_progress, seconds_left

FORMAT_VERSION = 1
FILE_NAME = "sweep.json"
OPENING = r'\{\s*"format_version": \d+,\s*"jobs"'


def record_jobs(folder: Path, jobs: Sequence[SweepJob], at_a_time: int, later_steps: int = 0) -> None:
    """Jobs that wait have no folder yet. `later_steps` are those that a race expects after this round."""
    listed = {os.path.relpath(job.folder.path, folder): [job.steps, job.config.train.pause_at] for job in jobs}
    record = {"format_version": FORMAT_VERSION, "jobs": listed, "at_a_time": at_a_time, "later_steps": later_steps}
    with suppress(OSError):  # the jobs say what is wrong with the disk
        atomic_write_if_ours(folder / FILE_NAME, json.dumps(record, indent=1), OPENING)


def status(folder: Path, *, as_json: bool = False) -> None:
    folder = folder.expanduser().resolve()
    record, race = read_json(folder / FILE_NAME) if (folder / FILE_NAME).is_file() else {}, read_race(folder)
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise Refusal(f"{folder / FILE_NAME} was written by a later release. Upgrade Espalier to read it.")
    listed = {folder / name: entry for name, entry in record.get("jobs", {}).items()}
    entered = [folder / name for lane in (race.lanes if race else ()) for name in lane.jobs]
    if not (paths := list(dict.fromkeys([*listed, *runs_below(folder), *entered]))):
        raise Refusal(f"{folder} holds no run. Name a run's output_dir, or the folder of a sweep or a race.")
    jobs = [_progress(RunFolder(path), folder, race, *listed.get(path, (None, None))) for path in paths]
    ended = all(job.state in OVER for job in jobs) and (race is None or bool(race.summary))
    left = 0.0 if ended else seconds_left(jobs, record.get("at_a_time", 1), record.get("later_steps", 0))
    if left and race and race.budget_seconds:
        left = min(left, max(race.budget_seconds - race.seconds, 0))
    if as_json:
        about_race: dict[str, Any] = {"race": asdict(race)} if race else {}
        print(json.dumps({"jobs": list(map(asdict, jobs)), "seconds_left": left, **about_race}))
        return
    title = f"Race, in round {race.round} of {len(race.shares)}" if race and not race.summary else str(folder)
    print_table(title, [HEADER, *(job.cells for job in jobs)], left=(0, 1))
    for sentence in [_outlook(jobs, left, ended, is_locked(RunFolder(folder))), *(race.summary if race else ())]:
        console.print(printable(sentence))


def _progress(run: RunFolder, root: Path, race: RaceRecord | None, steps: int | None, pause: int | None) -> Progress:
    name = str(run.path.relative_to(root)) if root in run.path.parents else run.path.name
    try:
        result = run.read_result() or {}
        steps = steps or stored_inputs(run).get("steps")
        if not steps and run.config_file.exists():  # of an earlier release
            steps = result["steps"] if result.get("status") == "finished" else run.read_config().train.max_steps
    except Refusal:
        return read_progress(run, name, steps, "unreadable")
    state = str(result.get("status") or ("killed" if run.config_file.exists() else "waiting"))
    if is_locked(run):
        state = "running"
    elif state in ("interrupted", "waiting") and race:
        is_paused = state == "interrupted" and pause in run.checkpoint_steps()
        state = "stopped" if race.why_stopped(name) else "paused" if is_paused else "waiting"
    return read_progress(run, name, pause if pause and state not in OVER else steps, state)


def _outlook(jobs: Sequence[Progress], left: float | None, ended: bool, is_led: bool) -> str:
    finished = f"{sum(job.state == 'finished' for job in jobs)} of {len(jobs)} finished."
    if ended:
        return finished
    if not all(job.steps for job in jobs if job.state not in OVER):
        left = None
    time = "The time left is not known yet." if left is None else f"About {duration(left)} of training is left."
    if is_led or any(job.state == "running" for job in jobs):
        return f"{finished} {time}"
    return f"{finished} {time} Nothing is training now: unless the jobs wait in a queue, repeat the command to go on."
