"""What a race spends in tokens, beside what its full grid would take to train."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from runner.evaluation.answers.scores import RunScores, scoring_tokens
from runner.evaluation.report.tables import duration
from runner.launch.claim import is_finished
from runner.runs.race_record import RaceRecord
from runner.sweep.launcher import SweepJob

# Whatever a race may leave out, it takes on only while its cost stays below this share of the grid.
GRID_SHARE = 0.48


def _tokens_by_step(job: SweepJob) -> list[int]:
    return [line["tokens"] for line in job.folder.read_metrics() if "loss" in line]


class Ledger:
    """Counts the rounds that have been scored and nothing later, so that a repeated race decides as before."""

    def __init__(self) -> None:
        self._trained: dict[Path, list[int]] = {}
        self._scoring: dict[object, int] = {}
        self._promised = 0.0
        self._last_scoring = 0  # a finished job's is about that of the start

    def add_round(self, job: SweepJob, scores: RunScores) -> None:
        """Count a job up to its `train.pause_at`."""
        path, pause = job.folder.path, job.config.train.pause_at
        self._trained[path] = _tokens_by_step(job)[:pause]
        for name, tokens in scores.tokens.items():
            self._scoring[(path, pause) if name == "trained" else name] = tokens
            self._last_scoring = max(self._last_scoring, tokens)

    def _whole(self, job: SweepJob) -> float:
        return fmean(self._trained.get(job.folder.path) or [0]) * (job.steps or 0)

    def _to_finish(self, jobs: Sequence[SweepJob]) -> float:
        return sum(self._whole(job) - sum(self._trained.get(job.folder.path, ())) + self._last_scoring for job in jobs)

    def promise(self, jobs: Sequence[SweepJob]) -> None:
        """Count what these jobs will take to their end."""
        self._promised += self._to_finish(jobs)

    def has_room_for(self, jobs: Sequence[SweepJob], grid: Sequence[SweepJob]) -> bool:
        spent = sum(map(sum, self._trained.values())) + sum(self._scoring.values()) + self._promised
        return spent + self._to_finish(jobs) <= GRID_SHARE * sum(map(self._whole, grid))


def count_tokens(jobs: Sequence[SweepJob]) -> tuple[int, int]:
    """Those trained on, and those of all the jobs at their full length, judging by the steps that they took."""
    steps = [_tokens_by_step(job) for job in jobs]
    per_step = fmean([tokens for own in steps for tokens in own] or [0])
    whole = (
        sum(own) if is_finished(job.folder) else (fmean(own) if own else per_step) * (job.steps or 0)
        for job, own in zip(jobs, steps, strict=True)
    )
    return round(sum(map(sum, steps))), round(sum(whole))


def report_cost(
    record: RaceRecord, grid: Sequence[SweepJob], retries: Sequence[SweepJob], repeats: Sequence[SweepJob]
) -> list[str]:
    """Put what the race has spent into its record, and return that as sentences."""

    def scoring(jobs: Sequence[SweepJob]) -> dict[str, int]:
        return {name: tokens for job in jobs for name, tokens in scoring_tokens(job.folder).items()}

    choosing = [*grid, *retries]
    record.tokens, record.grid_tokens = count_tokens(choosing)[0], count_tokens(grid)[1]
    record.scoring_tokens = sum(scoring(choosing).values())
    record.repeat_tokens = count_tokens(repeats)[0] + sum(scoring([*choosing, *repeats]).values())
    record.repeat_tokens -= record.scoring_tokens
    whole = max(record.grid_tokens, 1)
    sentences = [
        f"The race trained on {record.tokens:,} tokens, and its answers and scores took {record.scoring_tokens:,}. "
        f"That is {(record.tokens + record.scoring_tokens) / whole:.0%} of the {record.grid_tokens:,} that the full "
        f"grid of {len(grid)} jobs would take to train. With loading, it took {duration(record.seconds)}."
    ]
    if repeats:
        sentences.append(
            f"On top of those tokens, {len(repeats)} repeats with other seeds took {record.repeat_tokens:,}, or "
            f"{record.repeat_tokens / whole:.0%} of the grid."
        )
    return sentences
