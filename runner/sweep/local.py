"""Runs a sweep's jobs on this machine, side by side where it has room."""

import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.core.errors import RunInterrupted
from runner.core.files import read_json
from runner.core.signals import stop
from runner.launch.forkserver import Forked
from runner.launch.job import OUTCOME, write_request
from runner.launch.run import record_death
from runner.sweep.launcher import Launcher, SweepJob
from runner.sweep.progress import LiveTable, Progress, read_progress
from runner.sweep.slots import Slot, Slots

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05


@dataclass
class Running:
    job: SweepJob
    slot: Slot
    request: tempfile.TemporaryDirectory[str]
    process: Forked
    is_shown: bool  # whether it writes to the terminal


class Local(Launcher):
    """Each job has a process of its own, so that one that crashes takes nothing else with it."""

    def __init__(self, slots: Slots, *, always_table: bool = False) -> None:
        super().__init__()
        self.slots, self.always_table = slots, always_table
        self._waiting: list[SweepJob] = []
        self._running: list[Running] = []

    def at_a_time(self, jobs: Sequence[SweepJob]) -> int:
        return self.slots.at_a_time([job.needs for job in jobs])

    def start(self, jobs: Sequence[SweepJob]) -> None:
        self._waiting += self.unfinished(jobs)

    def wait(self, jobs: Sequence[SweepJob], go_on: Callable[[], bool] = lambda: True) -> None:
        """For all that are queued, as nothing runs between two calls."""
        if not (queued := list(self._waiting)):
            return
        is_alone = not self.always_table and self.at_a_time(queued) == 1
        table, is_stopping = LiveTable(lambda: self._progress(queued), self.at_a_time(queued), hidden=is_alone), False
        if not is_alone:
            self.show_data_notes(queued)
        try:
            with stop.later(), table:
                while self._waiting or self._running:
                    if not is_stopping and (stop.received or not go_on()):
                        is_stopping = True
                        self._waiting.clear()
                        for running in self._running:
                            running.process.terminate()
                    while self._waiting and (slot := self.slots.take([job.needs for job in self._waiting])):
                        self._launch(self._waiting.pop(0), slot, len(queued), is_alone)
                    time.sleep(POLL_SECONDS)
                    for running in [each for each in self._running if each.process.poll() is not None]:
                        self._ended(running, was_told=is_stopping or bool(stop.received))
                    table.refresh()
        finally:
            self._waiting.clear()
            for running in list(self._running):
                self._release(running)
        if stop.received:
            raise RunInterrupted("The sweep was stopped.")
        if not is_alone:
            self.show_stream_notes(queued)

    def _launch(self, job: SweepJob, slot: Slot, count: int, is_alone: bool) -> None:
        if is_alone:
            log.info("\n%s%s", f"Job {count - len(self._waiting)} of {count}: " if count > 1 else "", job.label)
        request = tempfile.TemporaryDirectory(prefix="espalier-job-")
        write_request(Path(request.name), job.config, job.terms)
        with Path(os.devnull).open("wb") as nowhere:  # train.log has all that it says
            output = 1 if is_alone else nowhere.fileno()
            process = Forked(Path(request.name), os.environ | slot.environment, slot.cores, output)
        self._running.append(Running(job, slot, request, process, is_alone))

    def _ended(self, running: Running, *, was_told: bool) -> None:
        job, status, file = running.job, running.process.status or 0, Path(running.request.name) / OUTCOME
        outcome = read_json(file) if file.exists() else {}
        self._release(running)
        if not running.is_shown:
            self.warn_once(outcome.get("warnings", []))
        if job.is_done:
            if not running.is_shown and job.config.train.pause_at is None:
                log.info("%s: finished", job.label)
        elif outcome and not (was_told and outcome["stopped"]):
            self.fail(job, outcome["error"] or f"It left no result. See {job.folder.log_file}")
        elif not outcome and not (was_told and status == -signal.SIGTERM):
            self.fail(job, str(record_death(job.config, status)))

    def _release(self, running: Running) -> None:
        running.process.close()
        running.request.cleanup()
        self.slots.give_back(running.slot)
        self._running.remove(running)

    def _progress(self, jobs: Sequence[SweepJob]) -> list[Progress]:
        states = {job.folder.path: "waiting" for job in self._waiting} | dict.fromkeys(self.failed, "failed")
        states |= {each.job.folder.path: f"on {each.slot}" for each in self._running}
        return [
            read_progress(
                job.folder, job.label, job.config.train.pause_at or job.steps, states.get(job.folder.path, "done")
            )
            for job in jobs
        ]
