"""Where each job of a race pauses, so that all have seen the same amount of the source data, and what it is asked."""

from collections.abc import Sequence
from dataclasses import replace

from runner.evaluation.measures.estimates import OF_LOG_PROBS
from runner.sweep.bracket import SHARES
from runner.sweep.launcher import SweepJob

# A round asks one held-out prompt for this many rows trained so far, so that answering costs less than training.
ROWS_PER_PROMPT = 5
FEWEST_PROMPTS = 12


class Rounds:
    """Shares are of the job that reads most. One that reads less ends in an earlier round, and waits there."""

    def __init__(self, jobs: Sequence[SweepJob], by: str | None) -> None:
        self._needs_log_probs = by in OF_LOG_PROBS
        self._has_epochs = all(job.epoch_steps for job in jobs)
        self._has_pairs = any(job.config.rl_method.row_kind == "pairs" for job in jobs)
        self._longest = max((job.steps or 0) / self._steps_per_unit(job) for job in jobs)
        self._rows = max((job.steps or 0) * self._source_rows_per_step(job) for job in jobs)

    def _source_rows_per_step(self, job: SweepJob) -> float:
        method = job.config.rl_method
        rows = 2 if method.row_kind == "labels" and self._has_pairs else 1
        return job.config.train.batch_size / (method.updates_per_batch * rows)

    def _steps_per_unit(self, job: SweepJob) -> float:
        """The unit is an epoch, or of a stream one of its rows."""
        return (job.epoch_steps or 1) if self._has_epochs else 1 / self._source_rows_per_step(job)

    def pause(self, job: SweepJob, number: int) -> int:
        """The step that ends a round, counted from 1."""
        step = round(SHARES[number - 1] * self._longest * self._steps_per_unit(job))
        return min(max(step, 1), job.steps or 1)

    def until(self, job: SweepJob, cut: int) -> SweepJob:
        """Return the job as it runs up to a cut, and is scored there."""
        assert job.terms.scoring is not None
        prompts = max(round(SHARES[cut - 1] * self._rows / ROWS_PER_PROMPT), FEWEST_PROMPTS)
        if job.config.rl_method.scalar_head:  # a forward pass is cheap beside an answer
            prompts = job.terms.scoring.rows
        scoring = replace(job.terms.scoring, round_prompts=prompts, log_probs=self._needs_log_probs)
        config = replace(job.config, train=replace(job.config.train, pause_at=self.pause(job, cut)))
        return replace(job, config=config, terms=replace(job.terms, scoring=scoring))
