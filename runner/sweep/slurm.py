"""Submits a sweep's jobs to SLURM, and follows them through requeues to their end."""

import copy
import dataclasses
import json
import logging
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import submitit

from runner.config.credentials import redacted
from runner.config.migrations import keep_former_values
from runner.config.schema import RunConfig
from runner.config.storage import load_config
from runner.core.environment import environment
from runner.core.errors import Refusal, RunInterrupted
from runner.core.files import atomic_write, read_json
from runner.launch.claim import unwritable
from runner.launch.job import job_credentials, write_request
from runner.launch.slurm_request import Request
from runner.launch.slurm_task import Task
from runner.sweep.launcher import Launcher, SweepJob

log = logging.getLogger(__name__)

POLL_SECONDS = (1.0, 30.0)  # at first, and once nothing has changed for a while
QUEUED = "in the queue"
ORDINARY_WAITS = ("None", "Priority", "Resources", "BeginTime", "JobArrayTaskLimit")
# Of an allocation that the sweep itself runs in, these would leak into its jobs.
INHERITED = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def _submission_folder(job: SweepJob) -> Path:
    return job.folder.path / ".slurm"


class Slurm(Launcher):
    """Runs a sweep's jobs on a cluster, as one job array for each distinct request."""

    runs_here = False

    def __init__(self) -> None:
        super().__init__()
        if missing := [name for name in ("sbatch", "srun", "squeue") if shutil.which(name) is None]:
            raise Refusal(
                f"This machine has no {missing[0]}. Submit from a cluster's login node, or leave out "
                "hydra/launcher=submitit_slurm to run the sweep here."
            )
        self._live: dict[Path, dict[str, Any]] = {}  # each unfinished job's id and log folder

    def start(self, jobs: Sequence[SweepJob]) -> None:
        self.show_data_notes(jobs)
        queue, arrays = _queue(), dict[str, list[SweepJob]]()
        for job in self.unfinished(jobs):
            if not self._follows_earlier(job, queue):
                # An array has one environment, and that carries the credentials.
                arrays.setdefault(repr([job.request, job_credentials(job.config, job.terms)]), []).append(job)
        submitted: list[str] = []
        try:
            for array in arrays.values():
                submitted += self._submit(array)
        except Refusal:
            if submitted:  # all of a sweep or none of it, as when a job is invalid
                subprocess.run(["scancel", *submitted], check=False)
            raise

    def wait(self, jobs: Sequence[SweepJob], go_on: Callable[[], bool] = lambda: True) -> None:
        is_stopping = False
        states: dict[Path, str] = {}
        pause = POLL_SECONDS[0]
        while waiting := [job for job in jobs if job.folder.path in self._live]:
            with self._leaving_jobs_running():
                for _ in range(round(pause)):
                    if not is_stopping and not go_on():  # a job that is cancelled saves first
                        is_stopping, pause = True, POLL_SECONDS[0]
                        subprocess.run(["scancel", *(record["id"] for record in self._live.values())], check=False)
                    time.sleep(1)
                pause = min(pause * 1.1, POLL_SECONDS[1])
                try:
                    queue = _queue()
                except Refusal as error:  # a controller that restarts has not lost its jobs
                    log.warning("%s Trying again.", error)
                    pause = POLL_SECONDS[1]
                    continue
            for job in waiting:
                state = queue.get(self._live[job.folder.path]["id"])
                if state is None:
                    self._ended(job, self._live.pop(job.folder.path), was_told=is_stopping)
                elif state != states.get(job.folder.path, QUEUED) and state != "completing":
                    states[job.folder.path], pause = state, POLL_SECONDS[0]
                    log.info("%s: %s", job.label, state)
        self.show_stream_notes(jobs)

    @contextmanager
    def _leaving_jobs_running(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt as error:
            ids = " ".join(record["id"] for record in self._live.values())
            raise RunInterrupted(f"Stopped waiting. The jobs go on; `scancel {ids}` ends them.") from error

    def _follows_earlier(self, job: SweepJob, queue: dict[str, str]) -> bool:
        record_file = _submission_folder(job) / "job.json"
        record = read_json(record_file) if record_file.exists() else {}
        if record.get("id") not in queue:
            return False
        if _is_other_run(load_config(_submission_folder(job) / "config.yaml"), job.config):
            raise Refusal(
                f"SLURM job {record['id']} is using {job.folder.path}, with other settings. "
                f"Wait for it, or end it with `scancel {record['id']}`."
            )
        self._live[job.folder.path] = record
        log.info("%s: already submitted, as job %s", job.label, record["id"])
        return True

    def _submit(self, jobs: list[SweepJob]) -> list[str]:
        for job in jobs:
            try:
                shutil.rmtree(_submission_folder(job), ignore_errors=True)
                _submission_folder(job).mkdir(parents=True)
                write_request(_submission_folder(job), job.config, job.terms)
            except OSError as error:
                raise unwritable(job.folder, error) from error
        request = jobs[0].request
        assert isinstance(request, Request)
        executor = submitit.SlurmExecutor(request.log_folder, max_num_timeout=request.max_timeouts)
        executor.update_parameters(**request.parameters)
        inherited = [name for name in os.environ if name.startswith(INHERITED) and name not in SETTINGS]
        try:
            with environment(dict.fromkeys(inherited)):
                handles = executor.map_array(Task(), [str(_submission_folder(job)) for job in jobs])
        except (submitit.core.utils.FailedJobError, OSError) as error:
            raise Refusal(
                f"SLURM did not accept {jobs[0].label}: {str(error).strip()}\nCheck hydra.launcher.partition, .account "
                "and .timeout_min, and that its nodes have what hardware.processes, .cpus and .host_memory_gib ask for."
            ) from error
        for job, handle in zip(jobs, handles, strict=True):
            self._live[job.folder.path] = record = {"id": handle.job_id, "logs": str(handle.paths.folder)}
            atomic_write(_submission_folder(job) / "job.json", json.dumps(record))
            log.info("%s: submitted as job %s", job.label, handle.job_id)
        return [handle.job_id for handle in handles]

    def _ended(self, job: SweepJob, record: dict[str, Any], *, was_told: bool) -> None:
        if job.is_done or was_told:
            log.info("%s: %s", job.label, "paused" if job.config.train.pause_at or not job.is_done else "finished")
            return
        errors = [path.read_text(encoding="utf-8") for path in sorted(_submission_folder(job).glob("error-*.txt"))]
        cause = next(iter(errors), "It ended without a result: it was cancelled, killed, or never started.")
        self.fail(job, f"{cause}\nThe output of SLURM job {record['id']} is in {record['logs']}")


def _is_other_run(submitted: RunConfig, config: RunConfig) -> bool:
    """An earlier release may have submitted it."""
    keep_former_values(config := copy.deepcopy(config), submitted)
    return redacted(dataclasses.asdict(config)) != redacted(dataclasses.asdict(submitted))


def _queue() -> dict[str, str]:
    """The state of each of this user's jobs that has not ended."""
    # Not sacct, which needs an accounting database.
    command = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}", "--format=%i %T %r"]
    # SQUEUE_PARTITION and the like would hide jobs.
    plain = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    done = subprocess.run(command, capture_output=True, text=True, env=plain, check=False)
    if done.returncode:
        raise Refusal(f"SLURM does not answer: {done.stderr.strip()}.")
    rows = (line.split(maxsplit=2) for line in done.stdout.splitlines())
    return {row[0]: _in_words(row[1], row[2]) for row in rows if len(row) == 3}


def _in_words(state: str, reason: str) -> str:
    """SLURM accepts some jobs that can never start, and says so only in the reason."""
    if state != "PENDING":
        return state.lower()
    return QUEUED if reason in ORDINARY_WAITS else f"{QUEUED}, because of {reason}"
