"""What a race says after each round and at its end: the standings, the comparison, the cost and the winner."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from runner.config.race import RaceConfig
from runner.core.errors import RunFailed
from runner.launch.claim import is_finished
from runner.runs.race_record import Lane, RaceRecord
from runner.sweep.launcher import SweepJob
from runner.use.compare import compare
from runner.use.compare.measures import MEASURES
from runner.use.compare.tables import duration, print_table

log = logging.getLogger(__name__)

BEST = "best"


def show_round(record: RaceRecord, lanes: Sequence[Lane]) -> None:
    measure = MEASURES[str(record.by)]
    table = [["method", "setting", measure.title, "gain", "drift", ""]]
    for lane in lanes:
        gain = "" if lane.gain is None else measure.show(lane.gain, "+")
        drift = "" if lane.drift is None else f"{lane.drift:.3f}"
        table.append(
            [
                lane.method,
                lane.label,
                measure.show(lane.values[-1] or 0),
                gain,
                drift,
                f"stops: {lane.stopped}" if lane.stopped else "goes on",
            ]
        )
    print_table(f"After round {record.round}, on the choosing prompts", table, left=(0, 1, 5))


def count_tokens(jobs: Sequence[SweepJob]) -> tuple[int, int]:
    """Those trained on, and those of all the jobs at their full length, judging by the steps that they took."""
    steps = [[line["tokens"] for line in job.folder.read_metrics() if "loss" in line] for job in jobs]
    per_step = fmean([tokens for own in steps for tokens in own] or [0])
    whole = (
        sum(own) if is_finished(job.folder) else (fmean(own) if own else per_step) * (job.steps or 0)
        for job, own in zip(jobs, steps, strict=True)
    )
    return round(sum(map(sum, steps))), round(sum(whole))


def conclude(
    folder: Path, config: RaceConfig, record: RaceRecord, jobs: Sequence[SweepJob], leader: Sequence[SweepJob]
) -> None:
    """If the budget has let no job finish, the answer is the last checkpoint of the `leader`."""
    record.tokens, record.grid_tokens = count_tokens(jobs)
    record.summary = [
        f"The race trained on {record.tokens:,} tokens, {record.tokens / max(record.grid_tokens, 1):.0%} of the "
        f"{record.grid_tokens:,} that the full grid of {len(jobs)} jobs would take. With loading and scoring, it took "
        f"{duration(record.seconds)}."
    ]
    paths = {job.folder.path: job.folder.path for job in jobs if job.folder.config_file.exists()}
    for job in leader:
        if not is_finished(job.folder) and (steps := job.folder.checkpoint_steps()):
            paths[job.folder.path] = job.folder.checkpoint(steps[-1])
            record.summary.append(f"{job.label} is unfinished, at step {steps[-1]} of {job.steps}.")
    if idle := [lane.name for lane in record.lanes if not any((folder / name).exists() for name in lane.jobs)]:
        record.summary.append(f"Never started, and so not part of the verdict: {', '.join(idle)}.")
    if record.ran_out:
        record.summary.append(f"race.budget={config.budget} cut it short. Repeat it with a larger one to go on.")
    record.write(folder)  # the report reads it
    settings = {key: getattr(config, key) for key in ("by", "rows", "rewards", "allow_flagged")}
    rankings = compare(list(paths.values()), folder, trust_code=True, **settings)
    if not rankings or (by := rankings[0].by) is None:
        raise RunFailed("No job of the race could be scored, so there is no winner.")
    winner = max(rankings[0].contestants[0].lines, key=lambda line: line.choosing[by].value)
    assert winner.entry is not None
    log.info("\n%s", "\n".join(record.summary))
    log.info("%s", _link(folder / BEST, winner.entry.path))


def _link(link: Path, target: Path) -> str:
    name = os.path.relpath(target, link.parent)
    try:
        if link.is_symlink():
            link.unlink()
        link.symlink_to(name, target_is_directory=True)
    except OSError as error:
        return f"The race's choice is {target}. {link} cannot link to it: {error.strerror}."
    return f"The race's choice: {link} -> {name}"
