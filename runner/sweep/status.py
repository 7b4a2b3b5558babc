"""Reads from their folders how far jobs have come, for the `status` verb and for a running sweep's live table."""

import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from rich.live import Live
from rich.table import Table
from rich.text import Text

from runner.core.console import console, printable
from runner.core.errors import Refusal
from runner.core.files import atomic_write_if_ours, read_json
from runner.evaluation.entries import find_runs
from runner.evaluation.provenance import read_identifying_inputs
from runner.evaluation.report.tables import format_duration, print_table
from runner.launch.claim import is_locked
from runner.runs.folder import RunFolder
from runner.runs.race_record import RaceRecord, read_race
from runner.sweep.executor import SweepJob

log = logging.getLogger(__name__)

# The file that lists a sweep's jobs, and the pattern by which its start is recognized as ours.
FORMAT_VERSION = 1
FILE_NAME = "sweep.json"
OPENING = r'\{\s*"format_version": \d+,\s*"jobs"'

TAIL_BYTES = 1 << 15  # how much of the end of a job's metrics is read
HEADER = ("job", "state", "step", "loss", "left")
ENDED_STATES = ("done", "finished", "failed", "stopped")
# The time between two updates, on a terminal and in a log.
TERMINAL_REFRESH_SECONDS = 1.0
LOG_REFRESH_SECONDS = 60.0


@dataclass(frozen=True)
class Progress:
    """How far one job has come. `status --json` prints these fields."""

    name: str
    state: str
    step: int
    steps: int | None
    loss: float | None
    step_seconds: float | None  # the mean of the latest steps

    @property
    def has_ended(self) -> bool:
        """True if the job will take no more steps."""
        return self.state in ENDED_STATES

    @property
    def steps_left(self) -> int:
        """Return how many steps the job has yet to take, or 0 if it has ended or its length is unknown."""
        if self.has_ended:
            return 0
        return max((self.steps or 0) - self.step, 0)

    @property
    def cells(self) -> list[str]:
        """Return the job's cells in the progress table, in the order of `HEADER`."""
        loss = ""
        if self.loss is not None:
            loss = f"{self.loss:.4f}"
        left = ""
        if self.steps_left and self.step_seconds:
            left = format_duration(self.steps_left * self.step_seconds)
        return [self.name, self.state, f"{self.step}/{self.steps or '?'}", loss, left]


def read_progress(folder: RunFolder, name: str, steps: int | None, state: str) -> Progress:
    """Return a job's progress, with the step, loss and speed that the end of its metrics shows."""
    lines: list[dict[str, Any]] = []
    with suppress(OSError), folder.metrics_file.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - TAIL_BYTES, 0))
        for text in file:
            with suppress(ValueError, TypeError):  # the first and the last may be cut
                line = json.loads(text)
                if "loss" in line:
                    lines.append(line)
    if not lines:
        return Progress(name, state, 0, steps, None, None)
    return Progress(name, state, lines[-1]["step"], steps, lines[-1]["loss"], fmean(line["seconds"] for line in lines))


def seconds_left(jobs: Sequence[Progress], at_a_time: int, later_steps: int = 0) -> float | None:
    """Estimate the seconds that the jobs' remaining steps and `later_steps` more will take. None before any step.

    A job that has not begun is taken to be as fast as the others.
    """
    known_step_seconds = [job.step_seconds for job in jobs if job.step_seconds]
    if not known_step_seconds:
        return None
    mean_step_seconds = fmean(known_step_seconds)
    seconds_by_job = [job.steps_left * (job.step_seconds or mean_step_seconds) for job in jobs]
    seconds = max(sum(seconds_by_job) / at_a_time, *seconds_by_job)
    return seconds + later_steps * mean_step_seconds / at_a_time


class LiveTable:
    """Shows running jobs: on a terminal as one table that is redrawn, and in a log as a line every minute."""

    def __init__(self, read: Callable[[], list[Progress]], at_a_time: int, *, hidden: bool = False) -> None:
        self.read = read
        self.at_a_time = at_a_time
        self.hidden = hidden
        self._live: Live | None = None
        self._refresh_seconds = LOG_REFRESH_SECONDS
        if console.is_terminal:
            self._live = Live(console=console, auto_refresh=False, transient=True)
            self._refresh_seconds = TERMINAL_REFRESH_SECONDS
        self._shown_at = time.monotonic()

    def __enter__(self) -> Self:
        """Begin to draw on the terminal."""
        if self._live and not self.hidden:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        """Remove the table from the terminal."""
        if self._live:
            self._live.stop()

    def refresh(self) -> None:
        """Read and show the jobs' progress, if an update is due."""
        if self.hidden or time.monotonic() - self._shown_at < self._refresh_seconds:
            return
        jobs = self.read()
        self._shown_at = time.monotonic()

        summary = f"{sum(job.has_ended for job in jobs)} of {len(jobs)} jobs are done"
        if left := seconds_left(jobs, self.at_a_time):
            summary += f", and about {format_duration(left)} of training is left, plus loading and scoring"
        summary += "."
        if self._live is None:
            log.info("%s", summary)
            return

        table = Table(*HEADER, box=None, caption=summary, caption_justify="left")
        # Those that run come first, as the terminal may be too short for all.
        running_first = sorted(jobs, key=lambda job: (job.has_ended, job.state == "waiting"))
        for job in running_first[: console.height - 4]:
            table.add_row(*(Text(printable(cell)) for cell in job.cells))
        self._live.update(table, refresh=True)


def record_jobs(folder: Path, jobs: Sequence[SweepJob], at_a_time: int, later_steps: int = 0) -> None:
    """List the jobs in sweep.json, because those that wait have no folder yet for `status` to find.

    `later_steps` are those that a race expects after this round.
    """
    listed = {os.path.relpath(job.folder.path, folder): [job.steps, job.config.train.pause_at] for job in jobs}
    record = {"format_version": FORMAT_VERSION, "jobs": listed, "at_a_time": at_a_time, "later_steps": later_steps}
    with suppress(OSError):  # the jobs say what is wrong with the disk
        atomic_write_if_ours(folder / FILE_NAME, json.dumps(record, indent=1), OPENING)


def status(folder: Path, *, as_json: bool = False) -> None:
    """Print the progress of the run, sweep or race in a folder."""
    folder = folder.expanduser().resolve()
    record = {}
    if (folder / FILE_NAME).is_file():
        record = read_json(folder / FILE_NAME)
    race = read_race(folder)
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise Refusal(f"{folder / FILE_NAME} was written by a later release. Upgrade Espalier to read it.")
    jobs = _read_jobs(folder, record, race)

    race_is_open = race is not None and not race.summary
    has_ended = all(job.has_ended for job in jobs) and not race_is_open
    left: float | None = 0.0
    if not has_ended:
        left = seconds_left(jobs, record.get("at_a_time", 1), record.get("later_steps", 0))
    if left and race and race.budget_seconds:
        left = min(left, max(race.budget_seconds - race.seconds, 0))

    if as_json:
        output: dict[str, Any] = {"jobs": [asdict(job) for job in jobs], "seconds_left": left}
        if race:
            output["race"] = asdict(race)
        print(json.dumps(output))
        return

    title = str(folder)
    if race and race_is_open:
        title = f"Race, in round {race.round} of {len(race.shares)}"
    print_table(title, [HEADER, *(job.cells for job in jobs)], left=(0, 1))
    sentences = [_summarize(jobs, left, has_ended, is_locked(RunFolder(folder)))]
    if race:
        sentences += race.summary
    for sentence in sentences:
        console.print(printable(sentence))


def _read_jobs(folder: Path, record: dict[str, Any], race: RaceRecord | None) -> list[Progress]:
    """Return the progress of each job in sweep.json, in a subfolder or in the race. Refuse if there is none."""
    listed = {folder / name: entry for name, entry in record.get("jobs", {}).items()}
    paths = [*listed, *find_runs(folder)]
    if race:
        for lane in race.lanes:
            paths += [folder / name for name in lane.jobs]
    if not paths:
        raise Refusal(f"{folder} holds no run. Name a run's output_dir, or the folder of a sweep or a race.")

    jobs = []
    for path in dict.fromkeys(paths):
        steps, pause = listed.get(path, (None, None))
        jobs.append(_read_job(RunFolder(path), folder, race, steps, pause))
    return jobs


def _read_job(run: RunFolder, root: Path, race: RaceRecord | None, steps: int | None, pause: int | None) -> Progress:
    """Return one job's state and progress. `steps` and `pause` are its length and `train.pause_at`, if listed."""
    name = run.path.name
    if root in run.path.parents:
        name = str(run.path.relative_to(root))
    try:
        result = run.read_result() or {}
        stored_steps = read_identifying_inputs(run).get("steps")
        if steps and stored_steps and steps > stored_steps and result.get("status") == "finished":
            result = {"status": "waiting"}  # the sweep has yet to make it longer
        steps = max(steps or 0, stored_steps or 0) or None  # a job may have been made longer by itself
        if not steps and run.config_file.exists():  # an earlier release stored no length
            if result.get("status") == "finished":
                steps = result["steps"]
            else:
                steps = run.read_config().train.max_steps
    except Refusal:
        return read_progress(run, name, steps, "unreadable")

    if is_locked(run):
        state = "running"
    elif result.get("status"):
        state = str(result["status"])
    elif run.config_file.exists():
        state = "killed"
    else:
        state = "waiting"

    if race and state in ("interrupted", "waiting"):
        if race.why_stopped(name):
            state = "stopped"
        elif state == "interrupted" and pause in run.checkpoint_steps():
            state = "paused"
        else:
            state = "waiting"

    if pause and state not in ENDED_STATES:
        steps = pause
    return read_progress(run, name, steps, state)


def _summarize(jobs: Sequence[Progress], left: float | None, has_ended: bool, folder_is_locked: bool) -> str:
    """Return the sentences under the table: how many jobs have finished, and how long the rest will take."""
    summary = f"{sum(job.state == 'finished' for job in jobs)} of {len(jobs)} finished."
    if has_ended:
        return summary

    if left is None or not all(job.steps for job in jobs if not job.has_ended):
        summary += " The time left is not known yet."
    else:
        summary += f" About {format_duration(left)} of training is left, plus loading and scoring."
    if not folder_is_locked and not any(job.state == "running" for job in jobs):
        summary += " Nothing is training now: unless the jobs wait in a queue, repeat the command to go on."
    return summary
