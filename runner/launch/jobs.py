"""A sweep's jobs, and running them one after another on this machine."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from runner.config.schema import RunConfig
from runner.errors import Refusal, RunFailed, RunInterrupted
from runner.launch.claim import is_finished
from runner.launch.run import run
from runner.launch.slurm_request import Request
from runner.runs.folder import RunFolder
from runner.runs.stopping import stop

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepJob:
    label: str  # the overrides that set it apart
    config: RunConfig
    request: Request | None = None

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(str(self.config.output_dir)))


@contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """None removes a variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


class Launcher:
    """Each job trains in a process of its own, so that one that crashes takes nothing else with it."""

    runs_here = True

    def __init__(self) -> None:
        self.failed: dict[Path, str] = {}  # each failed job's label

    def start(self, jobs: Sequence[SweepJob]) -> None:
        unfinished = self.unfinished(jobs)
        for number, job in enumerate(unfinished, 1):
            log.info("\n%s%s", f"Job {number} of {len(unfinished)}: " if len(unfinished) > 1 else "", job.label)
            try:
                run(job.config, isolated=True)
            except (Refusal, RunFailed) as error:
                if not stop.received:
                    self.fail(job, str(error))
            if stop.received:
                raise RunInterrupted(f"The sweep was stopped at {job.label}.")

    def wait(self, jobs: Sequence[SweepJob]) -> None:
        """Until each of these has finished or failed."""

    def unfinished(self, jobs: Sequence[SweepJob]) -> list[SweepJob]:
        done = [job for job in jobs if is_finished(job.folder)]
        for job in done:
            log.info("%s: already finished", job.label)
        return [job for job in jobs if job not in done]

    def fail(self, job: SweepJob, cause: str) -> None:
        self.failed[job.folder.path] = job.label
        log.warning("%s failed. %s", job.label, cause)
