"""What a race says after each round and at its end: the standings, the comparison, the cost and the winner."""

import logging
from collections.abc import Sequence
from statistics import fmean

from runner.config.race import RaceConfig
from runner.core.errors import RunFailed
from runner.launch.claim import is_finished
from runner.runs.race_record import Lane, RaceRecord
from runner.sweep.launcher import SweepJob
from runner.sweep.setup import Sweep
from runner.use.compare import compare
from runner.use.compare.best import link_choice
from runner.use.compare.measures import MEASURES
from runner.use.compare.scores import scoring_tokens
from runner.use.compare.tables import duration, forgetting_text, print_table

log = logging.getLogger(__name__)


def show_round(record: RaceRecord, lanes: Sequence[Lane]) -> None:
    measure = MEASURES[str(record.by)]
    table = [["method", "setting", measure.title, "gain", "forgetting", ""]]
    for lane in lanes:
        gain = "" if lane.gain is None else measure.show(lane.gain, "+")
        outcome = f"stops: {lane.stopped}" if lane.stopped else "goes on"
        value = measure.show(lane.values[-1] or 0)
        table.append([lane.method, lane.label, value, gain, forgetting_text(lane.forgetting), outcome])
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


def _count_cost(record: RaceRecord, jobs: Sequence[SweepJob], repeats: Sequence[SweepJob]) -> list[str]:
    """Put what the race has spent into its record, and return that as sentences."""
    choosing = [job for job in jobs if job not in repeats]
    record.tokens, record.grid_tokens = count_tokens(choosing)
    scoring = {name: tokens for job in choosing for name, tokens in scoring_tokens(job.folder).items()}
    record.scoring_tokens = sum(scoring.values())
    of_repeats = [
        tokens for job in repeats for name, tokens in scoring_tokens(job.folder).items() if name not in scoring
    ]
    record.repeat_tokens = count_tokens(repeats)[0] + sum(of_repeats)
    grid = max(record.grid_tokens, 1)
    sentences = [
        f"The race trained on {record.tokens:,} tokens, and its answers and scores took {record.scoring_tokens:,}. "
        f"That is {(record.tokens + record.scoring_tokens) / grid:.0%} of the {record.grid_tokens:,} that the full "
        f"grid of {len(choosing)} jobs would take to train. With loading, it took {duration(record.seconds)}."
    ]
    if repeats:
        sentences.append(
            f"On top of those tokens, {len(repeats)} repeats with other seeds took {record.repeat_tokens:,}, or "
            f"{record.repeat_tokens / grid:.0%} of the grid."
        )
    return sentences


def conclude(
    sweep: Sweep,
    config: RaceConfig,
    record: RaceRecord,
    jobs: Sequence[SweepJob],
    repeats: Sequence[SweepJob],
    leader: Sequence[SweepJob],
) -> None:
    """`jobs` include the `repeats`. If the budget has let no job finish, the `leader` stands at its last checkpoint."""
    folder = sweep.folder
    record.summary = _count_cost(record, jobs, repeats)
    paths = {job.folder.path: job.folder.path for job in jobs if job.folder.config_file.exists()}
    for job in leader:
        if job not in repeats and not is_finished(job.folder) and (steps := job.folder.checkpoint_steps()):
            paths[job.folder.path] = job.folder.checkpoint(steps[-1])
            record.summary.append(f"{job.label} is unfinished, at step {steps[-1]} of {job.steps}.")
    if idle := [lane.name for lane in record.lanes if not any((folder / name).exists() for name in lane.jobs)]:
        record.summary.append(f"Never started, and so not part of the verdict: {', '.join(idle)}.")
    if record.ran_out:
        record.summary.append(f"race.budget={config.budget} cut it short. Repeat it with a larger one to go on.")
    record.write(folder)  # the report reads it
    settings = {key: getattr(config, key) for key in ("by", "rows", "rewards", "allow_flagged")}
    settings |= {"retain": sweep.scoring.retain, "retain_limit": sweep.retain_limit}
    rankings = compare(list(paths.values()), folder, trust_code=True, **settings)
    if not rankings or rankings[0].by is None:
        raise RunFailed("No job of the race could be scored, so there is no winner.")
    log.info("\n%s", "\n".join(record.summary))
    log.info("%s", link_choice(folder, rankings[0].choice))
