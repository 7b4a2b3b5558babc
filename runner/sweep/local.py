"""Runs a sweep's jobs on this machine, side by side where it has room."""

import logging
import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.check.allocator import allocator_environment
from runner.core.errors import RunInterrupted
from runner.core.files import read_json
from runner.core.signals import stop
from runner.launch.forkserver import ForkedJob
from runner.launch.job import OUTCOME, write_request
from runner.launch.run import record_death
from runner.sweep.executor import Executor, SweepJob
from runner.sweep.slots import Slot, SlotPool
from runner.sweep.status import LiveTable, Progress, read_progress

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05


@dataclass
class RunningJob:
    """A job whose process has started, with what has to be freed when it ends."""

    job: SweepJob
    slot: Slot
    request_folder: tempfile.TemporaryDirectory[str]  # the process reads its job there, and writes its outcome
    process: ForkedJob
    shows_output: bool  # whether it writes to the terminal


class LocalExecutor(Executor):
    """Runs each job in a process of its own, so that one that crashes takes nothing else with it."""

    def __init__(self, slots: SlotPool, *, always_table: bool = False) -> None:
        """Start with no jobs. With `always_table`, even a lone job shows the progress table and not its own output."""
        super().__init__()
        self.slots = slots
        self.always_table = always_table
        self._waiting: list[SweepJob] = []
        self._running: list[RunningJob] = []

    def concurrent_job_count(self, jobs: Sequence[SweepJob]) -> int:
        """Return how many of these jobs, taken in order, fit on this machine together."""
        return self.slots.concurrent_job_count([job.resources for job in jobs])

    def start(self, jobs: Sequence[SweepJob]) -> None:
        """Queue the jobs that are not done. Their processes start only in `wait`."""
        self._waiting += self.skip_done(jobs)

    def wait(self, jobs: Sequence[SweepJob], should_continue: Callable[[], bool] = lambda: True) -> None:
        """Run every queued job until it ends, ignoring `jobs`. Raise `RunInterrupted` after a stop signal.

        Once `should_continue` is false, the running jobs save and stop, and the waiting ones are dropped.
        """
        queued = list(self._waiting)
        if not queued:
            return
        at_a_time = self.concurrent_job_count(queued)
        shows_output = at_a_time == 1 and not self.always_table
        table = LiveTable(lambda: self._read_progress(queued), at_a_time, hidden=shows_output)
        if not shows_output:
            self.show_data_notes(queued)

        is_stopping = False
        try:
            with stop.uninterruptible(), table:
                while self._waiting or self._running:
                    if not is_stopping and (stop.received or not should_continue()):
                        is_stopping = True
                        self._terminate_all()
                    self._launch_waiting(len(queued), shows_output)
                    time.sleep(POLL_SECONDS)
                    ended = [running for running in self._running if running.process.poll() is not None]
                    for running in ended:
                        self._handle_exit(running, was_stopped=is_stopping or bool(stop.received))
                    table.refresh()
        finally:
            self._waiting.clear()
            for running in list(self._running):
                self._release(running)

        if stop.received:
            raise RunInterrupted("The sweep was stopped.")
        if not shows_output:
            self.show_stream_notes(queued)

    def _launch_waiting(self, job_count: int, shows_output: bool) -> None:
        """Start waiting jobs, in order, for as long as there are slots. `job_count` is how many were queued."""
        while self._waiting:
            slot = self.slots.acquire([job.resources for job in self._waiting])
            if slot is None:
                return
            job = self._waiting.pop(0)
            if shows_output and job_count > 1:
                log.info("\nJob %d of %d: %s", job_count - len(self._waiting), job_count, job.label)
            elif shows_output:
                log.info("\n%s", job.label)

            request_folder = tempfile.TemporaryDirectory(prefix="espalier-job-")
            write_request(Path(request_folder.name), job.config, job.spec)
            with Path(os.devnull).open("wb") as devnull:  # train.log has all that it says
                output_descriptor = 1 if shows_output else devnull.fileno()
                # The job starts CUDA before it reads its config, so its allocator's options have to be there already.
                variables = os.environ | slot.environment | allocator_environment(job.config)
                environment = {name: value for name, value in variables.items() if value is not None}
                process = ForkedJob(Path(request_folder.name), environment, slot.cores, output_descriptor)
            self._running.append(RunningJob(job, slot, request_folder, process, shows_output))

    def _terminate_all(self) -> None:
        """Drop the waiting jobs, and ask the running ones to save and stop."""
        self._waiting.clear()
        for running in self._running:
            running.process.terminate()

    def _handle_exit(self, running: RunningJob, *, was_stopped: bool) -> None:
        """Release an exited job's resources, and record a failure unless it is done or the sweep stopped it."""
        job = running.job
        status = running.process.status or 0
        outcome_file = Path(running.request_folder.name) / OUTCOME
        outcome = {}
        if outcome_file.exists():
            outcome = read_json(outcome_file)
        self._release(running)
        if not running.shows_output:
            self.warn_once(outcome.get("warnings", []))

        if job.is_done:
            if not running.shows_output and job.config.train.pause_at is None:
                log.info("%s: finished", job.label)
        elif outcome:
            if not (was_stopped and outcome["stopped"]):
                self.fail(job, outcome["error"] or f"It left no result. See {job.folder.log_file}")
        elif not (was_stopped and status == -signal.SIGTERM):
            self.fail(job, str(record_death(job.config, status)))

    def _release(self, running: RunningJob) -> None:
        """Free a job's process, temporary folder and slot."""
        running.process.close()
        running.request_folder.cleanup()
        self.slots.release(running.slot)
        self._running.remove(running)

    def _read_progress(self, jobs: Sequence[SweepJob]) -> list[Progress]:
        """Return each job's row in the table of progress."""
        states = {job.folder.path: "waiting" for job in self._waiting}
        states |= dict.fromkeys(self.failed, "failed")
        states |= {running.job.folder.path: f"on {running.slot}" for running in self._running}
        rows = []
        for job in jobs:
            steps = job.config.train.pause_at or job.steps
            rows.append(read_progress(job.folder, job.label, steps, states.get(job.folder.path, "done")))
        return rows
