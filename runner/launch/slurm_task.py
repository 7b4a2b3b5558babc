"""Runs a job on one node of a SLURM allocation, and requeues it when its time is up."""

import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import submitit

from runner.core.console import sanitize_for_display
from runner.core.errors import Refusal, RunFailed, RunInterrupted
from runner.core.files import atomic_write
from runner.core.signals import stop
from runner.launch.job import read_request, train_and_score
from runner.launch.nodes import scontrol
from runner.launch.supervise import GRACE_SECONDS

WARNING = signal.SIGUSR2  # what submitit has SLURM send before the time limit


class SlurmTask(submitit.helpers.Checkpointable):
    """The callable that submitit pickles, and runs on each node of a SLURM job.

    It holds no state: a requeued job is the same call again, and finds its checkpoint in the run folder.
    """

    def __call__(self, job_folder: str) -> None:
        """Run the job whose request is in `job_folder`. On failure, write the error there, and requeue or exit."""
        node = submitit.JobEnvironment().node
        error_file = Path(job_folder) / f"error-{node}.txt"
        error_file.unlink(missing_ok=True)
        with stop.listening():
            try:
                train_and_score(*read_request(Path(job_folder)), isolated=True)
                return
            except (Refusal, RunFailed) as raised:
                stop.deferred = True
                error = raised
                was_warned = WARNING in stop.received
                print(sanitize_for_display(f"Error: {error}"), file=sys.stderr, flush=True)
                with suppress(OSError):
                    atomic_write(error_file, sanitize_for_display(str(error)))

        if node > 0:
            # The first bad exit kills every node, and the first node has yet to write the result or to requeue.
            if isinstance(error, RunInterrupted):
                return
            time.sleep(2 * GRACE_SECONDS)
        elif isinstance(error, RunInterrupted):
            _requeue(error_file, was_warned)
        sys.exit(2 if isinstance(error, Refusal) else 1)


def _requeue(error_file: Path, was_warned: bool) -> None:
    """Requeue a job that was preempted, or that `was_warned` of its time limit.

    A job that was cancelled stays cancelled, and one that SLURM has already requeued needs nothing.
    """
    job_id = os.environ["SLURM_JOB_ID"]
    with suppress(Refusal):
        state = scontrol("show", "job", job_id)
        if "JobState=RUNNING" not in state:
            return
        if re.search(r"\bPreemptTime=\d", state):  # leaving within the grace time would count as an ordinary end
            scontrol("requeue", job_id)
            return
    if was_warned:
        try:
            signal.raise_signal(WARNING)  # submitit's handler is back in place: it counts time limits, and requeues
        except submitit.core.utils.UncompletedJobError as error:
            advice = f"\n{error} Raise hydra.launcher.timeout_min or hydra.launcher.max_num_timeout."
            atomic_write(error_file, error_file.read_text(encoding="utf-8") + advice)
