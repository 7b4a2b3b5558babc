"""A race's time: how much it has spent over all its attempts, and whether there is room for more."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.runs.race_record import RaceRecord, read_race
from runner.sweep.launcher import SweepJob
from runner.sweep.progress import read_progress, seconds_left

SAVE_SECONDS = 5  # a kill loses at most this much of the count
ESTIMATE_SECONDS = 1
LOADING_ALLOWANCE = 1.2  # over the time of the steps, for loading, evaluating and saving
# A race goes over its budget by this share, or these seconds, if that finishes its leader.
GRACE_SHARE, GRACE_SECONDS = 0.1, 30


def seconds_to_finish(jobs: Sequence[SweepJob], every: Sequence[SweepJob], at_a_time: int) -> float | None:
    """Where these have taken no step yet, the rest of `every` give the speed."""
    own = [read_progress(job.folder, job.label, job.steps, "waiting") for job in jobs]
    others = [] if any(job.step for job in own) else [read_progress(job.folder, "", None, "done") for job in every]
    seconds = seconds_left([*own, *others], at_a_time)
    return seconds and seconds * LOADING_ALLOWANCE


class Budget:
    """Its clock runs from when it is made."""

    def __init__(self) -> None:
        self._started = self._saved_at = time.monotonic()
        self._reserve, self._estimated_at = 0.0, -math.inf

    def begin(self, folder: Path, record: RaceRecord) -> None:
        self.folder, self.record, self.seconds = folder, record, record.budget_seconds or math.inf
        self._started -= earlier.seconds if (earlier := read_race(folder)) else 0
        self.save()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        self.record.seconds = round(self._saved_at - self._started, 1)
        self.record.write(self.folder)

    def leaves(self, needed: Callable[[], float | None] | None = None) -> bool:
        """Whether time is left, beyond what is `needed` to finish the leader. That gets half the budget at most."""
        now = time.monotonic()
        if now - self._saved_at > SAVE_SECONDS:
            self.save()
        if needed and self.seconds < math.inf and now - self._estimated_at > ESTIMATE_SECONDS:
            self._reserve, self._estimated_at = min(needed() or 0, self.seconds / 2), now
        return now - self._started + (self._reserve if needed else 0) < self.seconds

    def forgives(self, needed: float) -> bool:
        return self.leaves() or needed <= max(GRACE_SHARE * self.seconds, GRACE_SECONDS)
