"""Submits a sweep's jobs to SLURM, and follows them through requeues to their end."""

import copy
import dataclasses
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import submitit

from runner.config.credentials import redacted
from runner.config.migrations import keep_former_values
from runner.config.schema import RunConfig
from runner.config.storage import load_config
from runner.core.environment import temporary_environment
from runner.core.errors import Refusal, RunInterrupted
from runner.core.files import atomic_write, read_json
from runner.core.input_labels import with_input_labels
from runner.launch.claim import unwritable_refusal
from runner.launch.job import job_credentials, write_lasting_request
from runner.launch.slurm_request import SlurmRequest
from runner.launch.slurm_task import SlurmTask
from runner.sweep.executor import Executor, SweepJob

log = logging.getLogger(__name__)

POLL_SECONDS = (1.0, 30.0)  # at first, and once nothing has changed for a while
QUEUED = "in the queue"
ORDINARY_WAITS = ("None", "Priority", "Resources", "BeginTime", "JobArrayTaskLimit")
# If the sweep itself runs in an allocation, variables with these prefixes would leak into its jobs.
ALLOCATION_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
# These say how to reach the cluster, and so are kept.
CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def require_slurm() -> None:
    """Refuse if this machine lacks one of the SLURM commands that a sweep calls."""
    if missing := [name for name in ("sbatch", "srun", "squeue") if shutil.which(name) is None]:
        raise Refusal(
            f"This machine has no {missing[0]}. Submit from a cluster's login node, or leave out "
            "hydra/launcher=submitit_slurm to run the sweep here."
        )


class ClusterExecutor(Executor):
    """Runs a sweep's jobs on a SLURM cluster, as one job array for each distinct request."""

    runs_here = False

    def __init__(self) -> None:
        super().__init__()
        self._submissions: dict[Path, dict[str, Any]] = {}  # each unfinished job's id and log folder

    def start(self, jobs: Sequence[SweepJob]) -> None:
        """Submit the jobs that are neither done nor already queued. If SLURM rejects an array, cancel the others."""
        self.show_data_notes(jobs)
        arrays = self._group_into_arrays(jobs, _read_queue())
        submitted: list[str] = []
        try:
            for array in arrays:
                submitted += self._submit_array(array)
        except Refusal:
            if submitted:  # all of a sweep or none of it, as when a job is invalid
                subprocess.run(["scancel", *submitted], check=False)
            raise

    def planned_arrays(self, jobs: Sequence[SweepJob]) -> list[list[SweepJob]]:
        """Return the jobs of each submission that `start` would make. This needs no SLURM, and submits nothing."""
        queue = {}
        was_submitted = any((_submission_folder(job) / "job.json").exists() for job in jobs)
        if was_submitted and shutil.which("squeue"):
            queue = _read_queue()
        return self._group_into_arrays(jobs, queue)

    def wait(self, jobs: Sequence[SweepJob], should_continue: Callable[[], bool] = lambda: True) -> None:
        """Poll SLURM until these jobs have left the queue, logging changes of state and recording failures.

        Once `should_continue` is false, cancel all the submitted jobs, which save before they exit.
        """
        shortest_pause, longest_pause = POLL_SECONDS
        pause = shortest_pause
        is_stopping = False
        shown_states: dict[Path, str] = {}
        while waiting := [job for job in jobs if job.folder.path in self._submissions]:
            with self._leave_jobs_running_on_interrupt():
                for _ in range(round(pause)):
                    if not is_stopping and not should_continue():
                        is_stopping = True
                        pause = shortest_pause
                        subprocess.run(["scancel", *self._job_ids()], check=False)  # a cancelled job saves first
                    time.sleep(1)
                pause = min(pause * 1.1, longest_pause)
                try:
                    queue = _read_queue()
                except Refusal as error:  # a controller that restarts has not lost its jobs
                    log.warning("%s Trying again.", error)
                    pause = longest_pause
                    continue

            for job in waiting:
                path = job.folder.path
                state = queue.get(self._submissions[path]["id"])
                if state is None:
                    self._handle_exit(job, self._submissions.pop(path), was_stopped=is_stopping)
                elif state not in (shown_states.get(path, QUEUED), "completing"):
                    shown_states[path] = state
                    pause = shortest_pause
                    log.info("%s: %s", job.label, state)
        self.show_stream_notes(jobs)

    def _group_into_arrays(self, jobs: Sequence[SweepJob], queue: dict[str, str]) -> list[list[SweepJob]]:
        """Return the jobs that are neither done nor in the queue, grouped by what they ask for."""
        arrays: dict[str, list[SweepJob]] = {}
        for job in self.skip_done(jobs):
            if not self._adopt_earlier_submission(job, queue):
                # An array has one environment, and that carries the credentials.
                key = repr([job.request, job_credentials(job.config, job.spec)])
                arrays.setdefault(key, []).append(job)
        return list(arrays.values())

    def _job_ids(self) -> list[str]:
        """Return SLURM's ids of the jobs that have not ended."""
        return [submission["id"] for submission in self._submissions.values()]

    @contextmanager
    def _leave_jobs_running_on_interrupt(self) -> Iterator[None]:
        """Turn Ctrl-C into a message that says how to cancel the jobs, which go on."""
        try:
            yield
        except KeyboardInterrupt as error:
            ids = " ".join(self._job_ids())
            raise RunInterrupted(f"Stopped waiting. The jobs go on; `scancel {ids}` ends them.") from error

    def _adopt_earlier_submission(self, job: SweepJob, queue: dict[str, str]) -> bool:
        """Track the job's earlier submission if that is still in the queue, and return whether it is.

        Refuse if that submission has other settings.
        """
        folder = _submission_folder(job)
        if not (folder / "job.json").exists():
            return False
        submission = read_json(folder / "job.json")
        if submission.get("id") not in queue:
            return False
        if _has_other_settings(load_config(folder / "config.yaml"), job.config):
            raise Refusal(
                f"SLURM job {submission['id']} is using {job.folder.path}, with other settings. "
                f"Wait for it, or end it with `scancel {submission['id']}`."
            )
        self._submissions[job.folder.path] = submission
        log.info("%s: already submitted, as job %s", job.label, submission["id"])
        return True

    def _submit_array(self, jobs: list[SweepJob]) -> list[str]:
        """Submit jobs that have the same request as one array, and return their ids."""
        for job in jobs:
            folder = _submission_folder(job)
            try:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                write_lasting_request(folder, job.config, job.spec)
            except OSError as error:
                raise unwritable_refusal(job.folder, error) from error

        request = jobs[0].request
        assert isinstance(request, SlurmRequest)
        unset = [name for name in os.environ if name.startswith(ALLOCATION_PREFIXES) and name not in CLUSTER_VARIABLES]
        try:
            with temporary_environment(dict.fromkeys(unset)):
                handles = _submit(request, jobs)
        except (submitit.core.utils.FailedJobError, OSError) as error:
            raise Refusal(
                f"SLURM did not accept {jobs[0].label}: {str(error).strip()}\nCheck hydra.launcher.partition, .account "
                "and .timeout_min, and that its nodes have what hardware.processes, .cpus and .host_memory_gib ask for."
            ) from error

        for job, handle in zip(jobs, handles, strict=True):
            submission = {"id": handle.job_id, "logs": str(handle.paths.folder)}
            self._submissions[job.folder.path] = submission
            atomic_write(_submission_folder(job) / "job.json", json.dumps(submission))
            log.info("%s: submitted as job %s", job.label, handle.job_id)
        return [handle.job_id for handle in handles]

    def _handle_exit(self, job: SweepJob, submission: dict[str, Any], *, was_stopped: bool) -> None:
        """Report how a job that has left the queue ended. Ending early is no failure if the sweep cancelled it."""
        is_done = job.is_done
        if is_done and not job.config.train.pause_at:
            log.info("%s: finished", job.label)
        elif is_done or was_stopped:
            log.info("%s: paused", job.label)
        else:
            cause = "It ended without a result: it was cancelled, killed, or never started."
            if error_files := sorted(_submission_folder(job).glob("error-*.txt")):
                cause = error_files[0].read_text(encoding="utf-8")
            self.fail(job, f"{cause}\nThe output of SLURM job {submission['id']} is in {submission['logs']}")


def _submit(request: SlurmRequest, jobs: Sequence[SweepJob]) -> list[submitit.Job[None]]:
    """Have submitit write the batch script of these jobs and call sbatch, and return its handle on each job."""
    submitter = submitit.SlurmExecutor(request.log_folder, max_num_timeout=request.max_timeouts)
    submitter.update_parameters(**request.parameters)
    return submitter.map_array(SlurmTask(), [str(_submission_folder(job)) for job in jobs])


def batch_script(jobs: Sequence[SweepJob]) -> str:
    """Return the batch script that would submit these jobs, which have the same request. Nothing is submitted.

    submitit has no public way to ask for a script. So it makes a real submission below a temporary root, with a PATH
    that has no sbatch, and stops with the script written. Only that root is then taken out of the script's paths.
    """
    request = jobs[0].request
    assert isinstance(request, SlurmRequest)
    with tempfile.TemporaryDirectory(prefix="espalier-plan-") as name:
        root = Path(name).resolve()
        (root / "srun").symlink_to(sys.executable)  # submitit looks for srun, and does not call it
        with temporary_environment({"PATH": str(root)}), suppress(FileNotFoundError):
            _submit(dataclasses.replace(request, log_folder=f"{root}{request.log_folder}"), jobs)
        (script,) = (file for file in root.rglob("*.sh") if file.is_file())
        return script.read_text().replace(str(root), "")


def _submission_folder(job: SweepJob) -> Path:
    """Return the folder through which a job is handed to its SLURM task."""
    return job.folder.path / ".slurm"


def _has_other_settings(submitted: RunConfig, config: RunConfig) -> bool:
    """True if `submitted` differs from `config`, ignoring credentials and defaults that changed between releases."""
    config = copy.deepcopy(config)
    keep_former_values(config, submitted)
    now, before = (with_input_labels(redacted(dataclasses.asdict(each))) for each in (config, submitted))
    return bool(now != before)


def _read_queue() -> dict[str, str]:
    """Return the state of each of this user's queued or running jobs by id. Refuse if `squeue` fails."""
    # Not sacct, which needs an accounting database.
    command = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", "--format=%i %T %r"]
    # SQUEUE_PARTITION and the like would hide jobs.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    result = subprocess.run(command, capture_output=True, text=True, env=variables, check=False)
    if result.returncode:
        raise Refusal(f"SLURM does not answer: {result.stderr.strip()}.")

    states = {}
    for line in result.stdout.splitlines():
        fields = line.split(maxsplit=2)
        if len(fields) == 3:
            job_id, state, reason = fields
            states[job_id] = _describe_state(state, reason)
    return states


def _describe_state(state: str, reason: str) -> str:
    """Return a SLURM state in words, with the reason if it is an unusual one, as such a job may never start."""
    if state != "PENDING":
        return state.lower()
    if reason in ORDINARY_WAITS:
        return QUEUED
    return f"{QUEUED}, because of {reason}"
