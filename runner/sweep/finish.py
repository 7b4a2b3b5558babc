"""What a race says after each round and at its end: the standings, the comparison and its choice."""

import logging
from collections.abc import Sequence

from runner.config.sections.train import RaceConfig
from runner.core.errors import RunFailed
from runner.evaluation.best import link_choice, remove_link
from runner.evaluation.comparison import compare
from runner.evaluation.measures.estimates import MEASURES
from runner.evaluation.report.tables import forgetting_text, print_table
from runner.launch.claim import is_finished
from runner.runs.race_record import Lane, RaceRecord
from runner.sweep.launcher import SweepJob
from runner.sweep.setup import Sweep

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


def conclude(sweep: Sweep, config: RaceConfig, record: RaceRecord, jobs: Sequence[SweepJob], leader: SweepJob) -> None:
    """Compare the jobs, and link to the choice. An unfinished `leader` takes part with its last checkpoint."""
    folder = sweep.folder
    paths = {job.folder.path: job.folder.path for job in jobs if job.folder.config_file.exists()}
    if not is_finished(leader.folder) and (steps := leader.folder.checkpoint_steps()):
        paths[leader.folder.path] = leader.folder.checkpoint(steps[-1])
        record.summary.append(f"{leader.label} is unfinished, at step {steps[-1]} of {leader.steps}.")
    if idle := [lane.name for lane in record.lanes if not any((folder / name).exists() for name in lane.jobs)]:
        record.summary.append(f"Never started, and so not part of the verdict: {', '.join(idle)}.")
    if record.ran_out:
        record.summary.append(f"race.budget={config.budget} cut it short. Repeat it with a larger one to go on.")
    remove_link(folder)
    record.write(folder)  # the report reads it
    settings = {key: getattr(config, key) for key in ("by", "rows", "rewards", "allow_flagged")}
    settings |= {"retain": sweep.scoring.retain, "retain_limit": sweep.retain_limit}
    rankings = compare(list(paths.values()), folder, trust_code=True, **settings)
    if not rankings or rankings[0].by is None:
        raise RunFailed("No job of the race could be scored, so there is no winner.")
    log.info("\n%s", "\n".join(record.summary))
    log.info("%s", link_choice(folder, rankings[0].choice))
