"""`plan -m`: checks a sweep as running it would, and prints the plan of each job and what it would send to SLURM."""

import logging
from collections.abc import Mapping, Sequence

from runner.config.composition.compose import compose
from runner.core.console import logging_to
from runner.core.errors import Refusal, counted
from runner.launch.nodes import MULTI_NODE_ADVICE
from runner.launch.plan import plan, show_plan
from runner.sweep.executor import SweepJob
from runner.sweep.grid import Grid
from runner.sweep.jobs import JobsRefused, as_single_run, check_no_race_keys, compose_jobs, job_overrides
from runner.sweep.setup import Sweep, prepare_sweep, read_grid

log = logging.getLogger(__name__)


def plan_sweep(overrides: Sequence[str], *, every_key: bool = False) -> None:
    """Print the plan of the sweep that these overrides describe. With `every_key`, print each job's whole plan.

    The jobs of a search are not known yet, so the ends of its ranges stand for them.
    """
    with logging_to():
        grid, searching = read_grid(overrides)
        try:
            composed = compose_jobs(grid, searching)
            check_no_race_keys(composed)
            sweep = prepare_sweep(grid, composed, searching=searching, planning=True)
        except JobsRefused as refusal:
            if len(refusal.causes) == grid.size:
                raise
            jobs = job_overrides(grid, searching)
            raise _show_partly_refused(grid, jobs, refusal.causes, every_key=every_key) from None

        shown_warnings = set()
        for job in sweep.jobs:
            log.info("\n%s", job.label)
            resolution = sweep.checker.resolution(job)
            show_plan(job.config, resolution, sweep.checker.files, brief=not every_key, every_key=every_key)
            shown_warnings.update(resolution.warnings)
        sweep.executor.warn_once([warning for warning in sweep.checker.warnings if warning not in shown_warnings])

        log.info("\nSweep folder: %s", sweep.folder)
        if searching:
            _show_search(sweep)
        else:
            show_next_jobs(sweep, sweep.jobs)


def show_next_jobs(sweep: Sweep, jobs: Sequence[SweepJob]) -> None:
    """Show how those of the jobs that are not done would be started: on this machine, or by submissions to SLURM."""
    if not sweep.executor.runs_here:
        from runner.sweep.slurm_plan import show_submissions  # imports submitit

        show_submissions(sweep, jobs)
        return
    pending = sweep.executor.skip_done(jobs)
    if not pending:
        log.info("Nothing is left to train.")
    elif any(job.config.hardware.nodes > 1 for job in pending):
        log.warning("The sweep would be refused, because a sweep on this machine has one node. %s", MULTI_NODE_ADVICE)
    else:
        at_a_time = sweep.executor.concurrent_job_count(pending)
        log.info("This machine would start %s, %d at a time.", counted(len(pending), "job"), at_a_time)


def _show_search(sweep: Sweep) -> None:
    """Say that a sweeper chooses the jobs, and on SLURM show how one of its trials is submitted."""
    log.info("The sweeper chooses its trials as it goes. The jobs above stand for the ends of its ranges.")
    if not sweep.executor.runs_here:
        from runner.sweep.slurm_plan import show_trial_submissions

        show_trial_submissions(sweep)


def _show_partly_refused(
    grid: Grid, combinations: Sequence[list[str]], causes: Mapping[str, str], *, every_key: bool
) -> Refusal:
    """Show why each refused job cannot run and the plan of each other job, and return the refusal to end with.

    `causes` has the jobs that failed the first check that any job failed. Others may yet fail a later one.
    """
    refused = []
    for overrides in combinations:
        label = grid.label(overrides)
        log.info("\n%s", label)
        cause = causes.get(label)
        if cause is None:
            try:
                plan(as_single_run(compose(overrides)), brief=not every_key, every_key=every_key)
                continue
            except Refusal as error:
                cause = str(error)
        log.info("%s", cause)
        refused.append(label)
    log.info("")
    return Refusal(f"{len(refused)} of {len(combinations)} jobs cannot work: {'; '.join(refused)}")
