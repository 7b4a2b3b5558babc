"""A sweep's job, and the base class of what runs such jobs, on this machine or on SLURM."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runner.config.schema import RunConfig
from runner.evaluation.measures.scores import RunScores, read_scores
from runner.evaluation.provenance import merge_data_notes, read_inputs, stored_data_notes
from runner.launch.job import JobSpec
from runner.launch.length_change import LengthChange
from runner.launch.slurm_request import SlurmRequest
from runner.runs.folder import RunFolder, is_finished
from runner.sweep.slots import Resources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepJob:
    """One run of a sweep, with what is needed to schedule it."""

    label: str  # the overrides that set it apart
    config: RunConfig
    request: SlurmRequest | None = None  # what it asks of SLURM; None on this machine
    overrides: Sequence[str] = ()
    # `JobChecker` fills in the rest.
    spec: JobSpec = field(default_factory=JobSpec)
    resources: Resources = field(default_factory=Resources)
    steps: int | None = None  # None if its model or data is out of reach here
    length_change: LengthChange | None = None  # if its folder held a run of another length when it was checked
    epoch_steps: int | None = None  # None on a stream
    # How many of its method's rows a prompt gives on average, where the data has lists of answers and a race needs it.
    rows_per_prompt: float | None = None
    data_notes: Sequence[str] | None = None  # None if its data is out of reach here

    @property
    def folder(self) -> RunFolder:
        """Return the job's run folder, which need not exist yet."""
        return RunFolder(Path(str(self.config.output_dir)))

    @property
    def stored_scores(self) -> RunScores | None:
        """Return the job's stored scores at `train.pause_at`, or at its end if that is unset, or None."""
        if not self.spec.scoring:
            return None
        return read_scores(self.folder, self.spec.scoring, self.config.train.pause_at)

    @property
    def is_past_pause(self) -> bool:
        """True if the job has trained beyond `train.pause_at`, and has neither scores nor a checkpoint there."""
        pause = self.config.train.pause_at
        saved_steps = self.folder.checkpoint_steps()
        if pause is None or pause in saved_steps or self.stored_scores is not None:
            return False
        reached = max(saved_steps, default=0)
        if is_finished(self.folder):
            result = self.folder.read_result() or {}
            reached = max(reached, result["steps"])
        return reached > pause

    @property
    def has_old_length(self) -> bool:
        """True if the job is to change its length, and its folder still holds the run as it was before."""
        return self.length_change is not None and read_inputs(self.folder).get("steps") != self.steps

    @property
    def is_finished(self) -> bool:
        """True if the job has finished training, at the length that this sweep asks for."""
        return is_finished(self.folder) and not self.has_old_length

    @property
    def is_done(self) -> bool:
        """True if the job has been scored at `train.pause_at`, or has finished training if that is unset."""
        if self.config.train.pause_at is None:
            return self.is_finished
        return self.stored_scores is not None and not self.has_old_length


class Executor(ABC):
    """Runs a sweep's jobs, keeps a list of those that fail, and shows each of their notes and warnings once."""

    runs_here = True  # whether the jobs train on this machine

    def __init__(self) -> None:
        self.failed: dict[Path, str] = {}  # each failed job's label, by its folder
        self.causes: dict[Path, str] = {}  # why each of them failed
        self._shown_warnings: set[str] = set()
        self._shown_notes: set[str] = set()

    @abstractmethod
    def start(self, jobs: Sequence[SweepJob]) -> None:
        """Queue the jobs that are not done."""

    @abstractmethod
    def wait(self, jobs: Sequence[SweepJob], should_continue: Callable[[], bool] = lambda: True) -> None:
        """Block until each job is done or has failed. Once `should_continue` is false, all jobs save and stop."""

    def concurrent_job_count(self, jobs: Sequence[SweepJob]) -> int:
        """Return how many of these jobs would run side by side."""
        return max(len(jobs), 1)

    def skip_done(self, jobs: Sequence[SweepJob]) -> list[SweepJob]:
        """Return the jobs that have work left, and log the others."""
        pending = []
        for job in jobs:
            if job.is_done:
                log.info("%s: already finished", job.label)
            else:
                pending.append(job)
        return pending

    def fail(self, job: SweepJob, cause: str) -> None:
        """Record and log that a job has failed."""
        self.failed[job.folder.path] = job.label
        self.causes[job.folder.path] = cause
        log.warning("%s failed. %s", job.label, cause)

    def warn_once(self, warnings: Sequence[str]) -> None:
        """Log the warnings that have not been logged yet."""
        for warning in warnings:
            if warning not in self._shown_warnings:
                self._shown_warnings.add(warning)
                log.warning("%s", warning)

    def show_data_notes(self, jobs: Sequence[SweepJob]) -> None:
        """Log each new note on the jobs' data. Use it for jobs whose own output is hidden."""
        self._show_new_notes({job.label: job.data_notes for job in jobs})

    def show_stream_notes(self, jobs: Sequence[SweepJob]) -> None:
        """Log the new data notes of finished streaming jobs, whose dropped rows are counted only during training."""
        streamed = [job for job in jobs if job.config.data.streaming and job.is_finished]
        self._show_new_notes({job.label: stored_data_notes(job.folder) for job in streamed})

    def _show_new_notes(self, notes_by_job: Mapping[str, Sequence[str] | None]) -> None:
        """Log the notes that have not been logged yet, each once for all the jobs that have it."""
        for note, line in merge_data_notes(notes_by_job).items():
            if note not in self._shown_notes:
                self._shown_notes.add(note)
                log.info("%s", line)
