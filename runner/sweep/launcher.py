"""A sweep's job, and what this machine and SLURM have in common as places to run it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runner.config.schema import RunConfig
from runner.evaluation.answers.scores import RunScores, read_scores
from runner.evaluation.report.data_notes import merge_data_notes, stored_data_notes
from runner.launch.claim import is_finished
from runner.launch.job import JobSpec
from runner.launch.slurm_request import Request
from runner.runs.folder import RunFolder
from runner.sweep.slots import Needs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepJob:
    label: str  # the overrides that set it apart
    config: RunConfig
    request: Request | None = None
    overrides: Sequence[str] = ()
    # Checking it gives the rest.
    terms: JobSpec = field(default_factory=JobSpec)
    needs: Needs = field(default_factory=Needs)
    steps: int | None = None
    epoch_steps: int | None = None  # None on a stream
    data_notes: Sequence[str] = ()

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(str(self.config.output_dir)))

    @property
    def stored_scores(self) -> RunScores | None:
        """Return its scores at `train.pause_at`, or without that at its end."""
        scoring = self.terms.scoring
        return read_scores(self.folder, scoring, self.config.train.pause_at) if scoring else None

    @property
    def is_past_pause(self) -> bool:
        """It trained on without a score there, as in a plain sweep, and no longer has those weights."""
        pause, saved = self.config.train.pause_at, self.folder.checkpoint_steps()
        if pause is None or pause in saved or self.stored_scores is not None:
            return False
        ended = [(self.folder.read_result() or {})["steps"]] if is_finished(self.folder) else []
        return max([0, *saved, *ended]) > pause

    @property
    def is_done(self) -> bool:
        return is_finished(self.folder) if self.config.train.pause_at is None else self.stored_scores is not None


class Launcher(ABC):
    runs_here = True

    def __init__(self) -> None:
        self.failed: dict[Path, str] = {}  # each failed job's label
        self.warned: set[str] = set()
        self._shown_notes: set[str] = set()

    @abstractmethod
    def start(self, jobs: Sequence[SweepJob]) -> None:
        """Queues those that are not done."""

    @abstractmethod
    def wait(self, jobs: Sequence[SweepJob], go_on: Callable[[], bool] = lambda: True) -> None:
        """Until each of these is done or has failed. Once `go_on` is false, all jobs save and stop."""

    def at_a_time(self, jobs: Sequence[SweepJob]) -> int:
        return max(len(jobs), 1)

    def unfinished(self, jobs: Sequence[SweepJob]) -> list[SweepJob]:
        left = []
        for job in jobs:
            if job.is_done:
                log.info("%s: already finished", job.label)
            else:
                left.append(job)
        return left

    def fail(self, job: SweepJob, cause: str) -> None:
        self.failed[job.folder.path] = job.label
        log.warning("%s failed. %s", job.label, cause)

    def show_data_notes(self, jobs: Sequence[SweepJob]) -> None:
        """Show what the jobs' own output would say of their data, for jobs whose output is hidden."""
        self._show_once({job.label: job.data_notes for job in jobs})

    def show_stream_notes(self, jobs: Sequence[SweepJob]) -> None:
        """Show what the finished jobs dropped from a stream, which nobody knew when they were checked."""
        streamed = [job for job in jobs if job.config.data.streaming and is_finished(job.folder)]
        self._show_once({job.label: stored_data_notes(job.folder) for job in streamed})

    def _show_once(self, notes_by_job: Mapping[str, Sequence[str]]) -> None:
        for note, line in merge_data_notes(notes_by_job).items():
            if note not in self._shown_notes:
                self._shown_notes.add(note)
                log.info("%s", line)

    def warn_once(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning not in self.warned:
                self.warned.add(warning)
                log.warning("%s", warning)
