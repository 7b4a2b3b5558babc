"""What a race may spend and has spent: time against `race.budget`, and tokens against the cost of its full grid."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from runner.evaluation.measures.scores import RunScores, scoring_tokens
from runner.evaluation.report.tables import format_duration
from runner.runs.folder import is_finished
from runner.runs.race_record import RaceRecord, read_race
from runner.sweep.executor import SweepJob
from runner.sweep.status import read_progress, seconds_left

SAVE_SECONDS = 5  # a kill loses at most this much of the count
ESTIMATE_SECONDS = 1  # between two estimates of the leader's time
LOADING_ALLOWANCE = 1.2  # over the time of the steps, for loading, evaluating and saving
# A race goes over its budget by this share, or these seconds, if that finishes its leader.
GRACE_SHARE = 0.1
GRACE_SECONDS = 30
# Whatever a race may leave out, it takes on only while its cost stays below this share of the grid.
GRID_SHARE = 0.48


class TimeBudget:
    """Counts a race's time over all its attempts. The clock runs from when the object is made."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._saved_at = self._started
        self._reserve = 0.0  # the seconds that are kept for finishing the leader
        self._estimated_at = -math.inf

    def begin(self, folder: Path, record: RaceRecord) -> None:
        """Take the time limit from `record`, add the time of earlier attempts in `folder`, and save the record."""
        self.folder = folder
        self.record = record
        self.seconds = record.budget_seconds or math.inf
        if earlier := read_race(folder):
            self._started -= earlier.seconds
        self.save()

    def save(self) -> None:
        """Write the race's record, with the time spent so far."""
        self._saved_at = time.monotonic()
        self.record.seconds = round(self._saved_at - self._started, 1)
        self.record.write(self.folder)

    def has_time(self, seconds_to_reserve: Callable[[], float | None] | None = None) -> bool:
        """True if the time left exceeds `seconds_to_reserve()`, which is capped at half the budget.

        It also saves the race's record every `SAVE_SECONDS`.
        """
        now = time.monotonic()
        if now - self._saved_at > SAVE_SECONDS:
            self.save()
        spent = now - self._started
        if seconds_to_reserve is None:
            return spent < self.seconds

        if self.seconds < math.inf and now - self._estimated_at > ESTIMATE_SECONDS:
            self._reserve = min(seconds_to_reserve() or 0, self.seconds / 2)
            self._estimated_at = now
        return spent + self._reserve < self.seconds

    def allows_overrun(self, seconds: float) -> bool:
        """True if time is left, or if `seconds` more fit in the grace period that a race may exceed its budget by."""
        return self.has_time() or seconds <= max(GRACE_SHARE * self.seconds, GRACE_SECONDS)


def seconds_to_finish(jobs: Sequence[SweepJob], all_jobs: Sequence[SweepJob], at_a_time: int) -> float | None:
    """Estimate the seconds needed to finish `jobs`, or return None if no job has taken a step.

    If `jobs` have not started, the speed is taken from `all_jobs`.
    """
    progress = [read_progress(job.folder, job.label, job.steps, "waiting") for job in jobs]
    if not any(job.step for job in progress):
        progress += [read_progress(job.folder, "", None, "done") for job in all_jobs]
    seconds = seconds_left(progress, at_a_time)
    if seconds is None:
        return None
    return seconds * LOADING_ALLOWANCE


class TokenBudget:
    """Counts a race's tokens, to decide whether it can afford optional jobs.

    It counts the rounds that have been scored and nothing later, so that a repeated race decides as before.
    """

    def __init__(self) -> None:
        self._trained: dict[Path, list[int]] = {}  # each job's tokens, step by step
        self._scoring: dict[object, int] = {}
        self._reserved = 0.0
        self._final_scoring = 0  # the estimate for a finished job, which is about that of the start

    def add_round(self, job: SweepJob, scores: RunScores) -> None:
        """Record the tokens that a job used to train up to its `train.pause_at` and to be scored there."""
        path = job.folder.path
        pause = job.config.train.pause_at
        self._trained[path] = _tokens_by_step(job)[:pause]
        for name, tokens in scores.tokens.items():
            if name == "trained":
                self._scoring[path, pause] = tokens
            else:  # jobs share it, so it counts once
                self._scoring[name] = tokens
            self._final_scoring = max(self._final_scoring, tokens)

    def reserve(self, jobs: Sequence[SweepJob]) -> None:
        """Count the estimated tokens needed to finish these jobs as already spent."""
        self._reserved += sum(map(self._tokens_to_finish, jobs))

    def has_room_for(self, jobs: Sequence[SweepJob], grid: Sequence[SweepJob]) -> bool:
        """True if finishing `jobs` keeps the race's tokens within `GRID_SHARE` of those of training all of `grid`."""
        spent = sum(map(sum, self._trained.values())) + sum(self._scoring.values()) + self._reserved
        needed = sum(map(self._tokens_to_finish, jobs))
        return spent + needed <= GRID_SHARE * sum(map(self._full_length_tokens, grid))

    def _full_length_tokens(self, job: SweepJob) -> float:
        """Estimate the tokens of all of a job's steps."""
        return fmean(self._trained.get(job.folder.path) or [0]) * (job.steps or 0)

    def _tokens_to_finish(self, job: SweepJob) -> float:
        """Estimate the tokens of a job's remaining steps and of its final scoring."""
        trained = sum(self._trained.get(job.folder.path, ()))
        return self._full_length_tokens(job) - trained + self._final_scoring


def report_cost(
    record: RaceRecord, grid: Sequence[SweepJob], retries: Sequence[SweepJob], repeats: Sequence[SweepJob]
) -> list[str]:
    """Set the token counts in `record`, and return sentences that compare the race's cost with the full grid's."""
    choosing = [*grid, *retries]
    record.tokens = count_trained_tokens(choosing)
    record.grid_tokens = _estimate_grid_tokens(grid)
    record.scoring_tokens = _count_scoring_tokens(choosing)
    repeat_scoring = _count_scoring_tokens([*choosing, *repeats]) - record.scoring_tokens
    record.repeat_tokens = count_trained_tokens(repeats) + repeat_scoring

    grid_tokens = max(record.grid_tokens, 1)
    share = (record.tokens + record.scoring_tokens) / grid_tokens
    sentences = [
        f"The race trained on {record.tokens:,} tokens, and its answers and scores took {record.scoring_tokens:,}. "
        f"That is {share:.0%} of the {record.grid_tokens:,} that the full "
        f"grid of {len(grid)} jobs would take to train. With loading, it took {format_duration(record.seconds)}."
    ]
    if repeats:
        sentences.append(
            f"On top of those tokens, {len(repeats)} repeats with other seeds took {record.repeat_tokens:,}, or "
            f"{record.repeat_tokens / grid_tokens:.0%} of the grid."
        )
    return sentences


def count_trained_tokens(jobs: Sequence[SweepJob]) -> int:
    """Return how many tokens these jobs have trained on."""
    return round(sum(sum(_tokens_by_step(job)) for job in jobs))


def _estimate_grid_tokens(jobs: Sequence[SweepJob]) -> int:
    """Estimate the tokens of these jobs at their full length, judging by the steps that they took."""
    steps_by_job = [_tokens_by_step(job) for job in jobs]
    mean_step = fmean([tokens for steps in steps_by_job for tokens in steps] or [0])
    totals: list[float] = []
    for job, steps in zip(jobs, steps_by_job, strict=True):
        if is_finished(job.folder):
            totals.append(sum(steps))
        else:
            totals.append(fmean(steps or [mean_step]) * (job.steps or 0))
    return round(sum(totals))


def _count_scoring_tokens(jobs: Sequence[SweepJob]) -> int:
    """Return how many tokens scoring these jobs took. What several share is counted once."""
    by_name: dict[str, int] = {}
    for job in jobs:
        by_name.update(scoring_tokens(job.folder))
    return sum(by_name.values())


def _tokens_by_step(job: SweepJob) -> list[int]:
    """Return the tokens of each step that a job has taken."""
    return [line["tokens"] for line in job.folder.read_metrics() if "loss" in line]
