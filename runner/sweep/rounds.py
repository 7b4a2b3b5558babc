"""Where each job of a race pauses, so that all have seen the same amount of the source data."""

from collections.abc import Sequence
from dataclasses import replace

from runner.sweep.bracket import CUTS, SHARES
from runner.sweep.launcher import SweepJob


class Rounds:
    """Shares are of the job that reads most. One that reads less ends in an earlier round, and waits there."""

    def __init__(self, jobs: Sequence[SweepJob]) -> None:
        self._has_epochs = all(job.epoch_steps for job in jobs)
        self._has_pairs = any(job.config.rl_method.row_kind == "pairs" for job in jobs)
        self._longest = max((job.steps or 0) / self._steps_per_unit(job) for job in jobs)

    def _steps_per_unit(self, job: SweepJob) -> float:
        """The unit is an epoch, or of a stream one of its rows."""
        if self._has_epochs:
            return job.epoch_steps or 1
        method = job.config.rl_method
        rows = 2 if method.row_kind == "labels" and self._has_pairs else 1
        return method.updates_per_batch * rows / job.config.train.batch_size

    def pause(self, job: SweepJob, number: int) -> int:
        """The step that ends a round, counted from 1."""
        step = round(SHARES[number - 1] * self._longest * self._steps_per_unit(job))
        return min(max(step, 1), job.steps or 1)

    def until(self, job: SweepJob, cut: int) -> SweepJob:
        """Answers are slow to generate, so only the last cut looks at them for signs of damage."""
        assert job.terms.scoring is not None
        scoring = job.terms.scoring if cut == CUTS else replace(job.terms.scoring, answers=0)
        config = replace(job.config, train=replace(job.config.train, pause_at=self.pause(job, cut)))
        return replace(job, config=config, terms=replace(job.terms, scoring=scoring))
