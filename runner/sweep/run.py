"""`-m`: validates every job of a sweep, runs them here or on SLURM, and compares them."""

import logging
from collections.abc import Sequence

from runner.config.sections.train import RaceConfig
from runner.core.console import logging_to
from runner.core.errors import Refusal
from runner.core.signals import stop
from runner.launch.claim import is_finished
from runner.sweep.folder import SEARCH_RESULTS
from runner.sweep.launcher import SweepJob
from runner.sweep.search import Search, metric_of
from runner.sweep.setup import Sweep, combinations, composing, read_grid, resumable, set_up, valid_configs
from runner.sweep.status import record_jobs

log = logging.getLogger(__name__)


def sweep(overrides: Sequence[str]) -> int:
    """Returns the exit status."""
    with logging_to(), stop.listening():
        with resumable("sweep"), composing():
            grid, searching = read_grid(overrides)
            configs = valid_configs(grid, searching)
            if any(config.race != RaceConfig() for _, config in configs):
                raise Refusal("The race.* keys are read by races only. Write `race` in place of -m, or remove them.")
            ready = set_up(grid, configs, searching=searching)
        jobs, launcher = ready.jobs, ready.launcher
        with resumable("sweep", ready.folder):
            if searching:
                search = Search(ready, overrides)
                search.run()
                jobs = list(search.jobs.values())
            else:
                record_jobs(ready.folder, jobs, launcher.at_a_time(jobs))
                launcher.start(jobs)
                launcher.wait(jobs)
        with resumable("comparison of the sweep's jobs", ready.folder):
            _conclude(ready, jobs)
        ready.list_failures()
    return 1 if launcher.failed else 0


def combinations_of(overrides: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each job's label and overrides. A range that a sweeper would search stands for its two ends."""
    with logging_to(), composing():
        grid, searching = read_grid(overrides)
        return [(grid.label(each), each) for each in combinations(grid, searching)]


def _conclude(ready: Sweep, jobs: Sequence[SweepJob]) -> None:
    finished = [job for job in jobs if is_finished(job.folder)]
    if not finished:
        return
    log.info("")
    for job in finished if ready.metric else ():
        try:
            log.info("%s: %s %.6g", job.label, ready.metric, metric_of(job, ready))
        except Refusal as error:
            log.warning("%s", error)
    if (best := ready.folder / SEARCH_RESULTS).exists():
        log.info("The sweeper's choice, from %s:\n%s", best, best.read_text(encoding="utf-8"))
    from runner.evaluation.comparison import compare

    try:
        folders = [job.folder.path for job in jobs if job.folder.config_file.exists()]
        compare(folders, ready.folder, trust_code=True, retain=ready.scoring.retain, retain_limit=ready.retain_limit)
    except Refusal as error:
        log.warning("The runs were not compared. %s", error)
