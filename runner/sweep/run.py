"""`-m`: validates every job of a sweep, runs them here or on SLURM, and compares them."""

import logging
from collections.abc import Sequence

from runner.core.console import logging_to
from runner.core.errors import Refusal
from runner.core.signals import stop
from runner.sweep.folders import SEARCH_RESULTS
from runner.sweep.jobs import check_no_race_keys, compose_jobs
from runner.sweep.outcome import SweepOutcome
from runner.sweep.search import Search, read_metric
from runner.sweep.setup import prepare_sweep, read_grid, resumable
from runner.sweep.status import record_jobs

log = logging.getLogger(__name__)


def sweep(overrides: Sequence[str]) -> int:
    """Run the grid or the search that these overrides describe, and return the exit status."""
    return 1 if run_sweep(overrides).sweep.executor.failed else 0


def run_sweep(overrides: Sequence[str]) -> SweepOutcome:
    """Run the grid or the search that these overrides describe, compare its jobs, and return how they ended."""
    with logging_to(), stop.listening():
        with resumable("sweep"):
            grid, searching = read_grid(overrides)
            composed = compose_jobs(grid, searching)
            check_no_race_keys(composed)
            prepared = prepare_sweep(grid, composed, searching=searching)

        executor = prepared.executor
        with resumable("sweep", prepared.folder):
            if searching:
                search = Search(prepared, overrides)
                search.run()
                outcome = SweepOutcome(prepared, list(search.jobs.values()), refused=search.refused)
            else:
                jobs = prepared.jobs
                record_jobs(prepared.folder, jobs, executor.concurrent_job_count(jobs))
                executor.start(jobs)
                executor.wait(jobs)
                outcome = SweepOutcome(prepared, jobs)

        with resumable("comparison of the sweep's jobs", prepared.folder):
            _compare_jobs(outcome)
        prepared.log_failures()
    return outcome


def _compare_jobs(outcome: SweepOutcome) -> None:
    """Print each finished job's `sweep_metric` and a sweeper's choice, write the report, and add both to `outcome`."""
    prepared = outcome.sweep
    jobs = outcome.jobs
    finished = [job for job in jobs if job.is_finished]
    if not finished:
        outcome.notes.append("No job finished.")
        return
    log.info("")
    if prepared.metric:
        for job in finished:
            try:
                value = outcome.metrics[job.folder.path] = read_metric(job, prepared)
                log.info("%s: %s %.6g", job.label, prepared.metric, value)
            except Refusal as error:
                log.warning("%s", error)
    results = prepared.folder / SEARCH_RESULTS
    if results.exists():
        log.info("The sweeper's choice, from %s:\n%s", results, results.read_text(encoding="utf-8"))

    from runner.evaluation.comparison import compare

    # A job that failed before it took on a new length still holds a finished run, which is shorter than the others.
    folders = [job.folder.path for job in jobs if job.folder.config_file.exists() and not job.has_old_length]
    retain = prepared.scoring.retain
    try:
        outcome.comparison = compare(
            folders, prepared.folder, trust_code=True, retain=retain, retain_limit=prepared.retain_limit
        )
    except Refusal as error:
        outcome.notes.append(f"The runs were not compared. {error}")
        log.warning("%s", outcome.notes[-1])
