"""Gets from a command's overrides to checked jobs and their executor, for a sweep and for a race."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from omegaconf import OmegaConf

from runner.config.composition.compose import parse
from runner.config.composition.session import sources_of
from runner.config.composition.sources import VARS
from runner.config.composition.values import is_selection
from runner.config.sections.train import RaceConfig
from runner.core.console import IN_NOTEBOOK
from runner.core.environment import temporary_environment
from runner.core.errors import Refusal, RunInterrupted
from runner.core.installation import extra_command
from runner.core.machine import detect_machine
from runner.core.overrides import override as as_override
from runner.evaluation.answers.collect import choose_task
from runner.evaluation.options import ScoringOptions, Task, shared_threshold
from runner.launch.claim import unwritable_refusal
from runner.launch.forkserver import start_server
from runner.launch.job import JobSpec, job_credentials
from runner.runs.folder import RunFolder, is_finished
from runner.specs.from_config import data_spec
from runner.sweep.checking import JobChecker
from runner.sweep.executor import Executor, SweepJob
from runner.sweep.folders import JobFolders, check_sweep_folder
from runner.sweep.grid import MAX_JOBS, Grid, check_job_count, count_combinations, expand
from runner.sweep.jobs import (
    ComposedJob,
    JobFactory,
    check_all,
    hydra_settings,
    named_sweep_folder,
    sweep_folder,
    uses_slurm,
)
from runner.sweep.local import LocalExecutor
from runner.sweep.slots import SlotPool
from runner.sweep.stored_reading import stored_reading_overrides

log = logging.getLogger(__name__)

COST_METRICS = ("train_seconds", "peak_memory_mib")  # the values of sweep_metric that need no held-out rows


@dataclass
class Sweep:
    """A sweep that is ready to run: its checked jobs, with the factory, checker and executor for further ones."""

    factory: JobFactory
    checker: JobChecker
    executor: Executor
    jobs: list[SweepJob]
    metric: str | None  # sweep_metric
    scoring: ScoringOptions  # how each job scores its model when it has trained
    retain_limit: float | None

    @property
    def task(self) -> Task | None:
        """Return the rewards that the jobs' answers are scored by, if there are any."""
        return self.scoring.task

    @property
    def folder(self) -> Path:
        """Return the folder that holds the jobs' folders."""
        return self.factory.folder

    def log_failures(self) -> None:
        """Log the jobs that failed, and how to try them again."""
        if self.executor.failed:
            labels = "\n  ".join(self.executor.failed.values())
            log.warning("These jobs failed:\n  %s\nTo try them again, %s", labels, _resume_advice(self.folder))


@contextmanager
def resumable(activity: str, folder: Path | None = None) -> Iterator[None]:
    """Re-raise an interrupt as `RunInterrupted`, with a message that says how to resume the sweep in `folder`.

    If `folder` is given, also set ESPALIER_SWEEP to it inside the block.
    """
    variables = {}
    if folder:
        variables["ESPALIER_SWEEP"] = str(folder)
    try:
        with temporary_environment(variables):
            yield
    except (RunInterrupted, KeyboardInterrupt) as error:
        if folder is None:
            raise RunInterrupted(f"The {activity} was stopped before its first job.") from error
        message = str(error) or f"The {activity} was stopped."
        raise RunInterrupted(f"{message} To continue, {_resume_advice(folder)}") from error


def read_grid(overrides: Sequence[str]) -> tuple[Grid, bool]:
    """Parse the overrides into a grid, and return it and whether a sweeper plugin will search it."""
    hydra_overrides = _overrides_that_affect_hydra(overrides)
    if "hydra/sweeper=optuna" in hydra_overrides and find_spec("hydra_plugins.hydra_optuna_sweeper") is None:
        raise Refusal(f"hydra/sweeper=optuna needs Optuna, which is not installed. Run: {extra_command('optuna')}")

    sweeper = hydra_settings(hydra_overrides).sweeper
    searching = not sweeper["_target_"].endswith(".BasicSweeper")
    if OmegaConf.is_list(sweeper.get("direction")):
        raise Refusal("A sweep optimises one sweep_metric. Set hydra.sweeper.direction to minimize or maximize.")
    # An experiment file can hold axes too.
    from_file = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    trials = sweeper.get("n_trials") or 0
    if trials > MAX_JOBS:
        raise Refusal(f"hydra.sweeper.n_trials is {trials:,}, and the limit is {MAX_JOBS:,}. Lower it.")
    if str(OmegaConf.select(sweeper, "sampler._target_")).endswith("GridSampler"):  # it lists every combination
        check_job_count(count_combinations([*from_file, *overrides]), "The grid")
    grid = expand([*from_file, *overrides], searching=searching)
    if stored_reading := stored_reading_overrides(grid):
        grid = expand([*from_file, *overrides, *stored_reading], searching=searching)
    return grid, searching


def _overrides_that_affect_hydra(overrides: Sequence[str]) -> list[str]:
    """Return the overrides on which the `hydra` section may depend, other than the sweep's axes."""
    sources = sources_of(overrides)
    kept = []
    for text, override in zip(overrides, parse(overrides), strict=True):
        key = override.key_or_group
        if override.is_sweep_override():
            continue
        if key.partition(".")[0] == VARS:
            if not override.is_delete():
                kept.append(f"++{text.lstrip('+')}")  # a swept experiment may be what defines it
        elif is_selection(override, sources) or key.startswith(("hydra.", "plugins")):
            kept.append(text)
    return kept


def prepare_sweep(
    grid: Grid,
    composed: Sequence[ComposedJob],
    *,
    searching: bool = False,
    racing: bool = False,
    planning: bool = False,
) -> Sweep:
    """Build and check the jobs, choose their executor, create the sweep's folder, and return the `Sweep`.

    Refuse with a list of all the invalid jobs. The jobs' credentials are added to `os.environ`.

    With `planning`, the jobs are only checked: nothing is created or started, and this machine need not be able to run
    or submit them.
    """
    first = composed[0].config
    if len({job.config.sweep_metric for job in composed}) > 1 or (searching and not first.sweep_metric):
        raise Refusal(
            "The sweeper needs one number to optimise. Set sweep_metric, such as sweep_metric=score for the "
            "quality of the answers, or sweep_metric=eval/loss."
        )
    settings = hydra_settings(composed[0].overrides)
    folder = sweep_folder(settings, first.output_dir)
    if named_sweep_folder(settings, None) is None and len({job.config.output_dir for job in composed}) > 1:
        log.warning(
            "The jobs differ in output_dir, but a sweep has one folder, and takes the first job's: %s. "
            "To choose another, set hydra.sweep.dir.",
            folder,
        )
    check_sweep_folder(folder, searching=searching, racing=racing)
    factory = JobFactory(grid, folder, settings, may_span_nodes=planning and not racing)
    jobs = _make_jobs(factory, composed)

    if uses_slurm(settings):
        executor = _cluster_executor(first.sweep_parallel, planning=planning)
    else:
        if not planning and not all(is_finished(job.folder) for job in jobs):
            start_server()
        slots = SlotPool(detect_machine(), first.sweep_parallel)
        job_count = len(jobs)
        if searching:
            job_count = settings.sweeper.get("n_jobs", 1)
        factory = replace(factory, share_machine=lambda config: slots.with_gpu_share(config, job_count))
        jobs = [replace(job, config=factory.share_machine(job.config)) for job in jobs]
        # Not every notebook shows what another process prints.
        executor = LocalExecutor(slots, always_table=racing or IN_NOTEBOOK)

    scoring = _scoring_options(jobs, first.race)
    spec = JobSpec(scoring=scoring, shared=str(folder / ".starts"))
    held_out_rows_needed_by = _what_needs_held_out_rows(first.sweep_metric, racing)
    checker = JobChecker(JobFolders(folder, grid.swept), spec, held_out_rows_needed_by, planning=planning)
    jobs = _check_jobs(checker, jobs, first.race)
    sweep = Sweep(factory, checker, executor, jobs, first.sweep_metric, scoring, first.retain.limit)
    _report_length_changes(jobs, racing)
    if planning:
        return sweep
    for job in jobs:  # the closing comparison reads their configs, which hold no credentials
        os.environ.update(job_credentials(job.config, spec))

    at_a_time = executor.concurrent_job_count(jobs)
    if racing or not executor.runs_here or at_a_time > 1:  # a job that runs alone shows its own
        executor.warn_once(checker.warnings)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable_refusal(RunFolder(folder), error) from error
    if executor.runs_here and at_a_time > 1:
        log.info("Sweep folder: %s (%d jobs at a time)", folder, at_a_time)
    else:
        log.info("Sweep folder: %s", folder)
    return sweep


def _make_jobs(factory: JobFactory, composed: Sequence[ComposedJob]) -> list[SweepJob]:
    """Return the distinct jobs. Refuse two that differ and would share a folder."""

    def make(number: int) -> SweepJob:
        """Make the job with this number."""
        overrides, config = composed[number]
        return factory.make(overrides, config, number)

    labelled = [(factory.grid.label(job.overrides), number) for number, job in enumerate(composed)]
    by_folder: dict[Path, SweepJob] = {}
    for job in check_all(labelled, make):
        other = by_folder.setdefault(job.folder.path, job)
        if other.config != job.config:
            raise Refusal(f"{other.label} and {job.label} would share {job.folder.path}. Remove hydra.sweep.subdir.")
    return list(by_folder.values())


def _cluster_executor(sweep_parallel: int | str, *, planning: bool) -> Executor:
    """Import submitit and return the SLURM executor. Refuse if `sweep_parallel` is set."""
    if sweep_parallel != "auto":
        raise Refusal("sweep_parallel is for this machine. On SLURM, set hydra.launcher.array_parallelism.")
    from runner.sweep.slurm import ClusterExecutor, require_slurm

    if not planning:
        require_slurm()
    return ClusterExecutor()


def _scoring_options(jobs: Sequence[SweepJob], race: RaceConfig) -> ScoringOptions:
    """Return how all the jobs are scored, so that their scores can be compared."""
    task, _ = choose_task([job.config.rl_method for job in jobs], race.rewards, trust_code=True)
    # A finished job's config keeps the values that it was trained with, so those that only measure are passed apart.
    retain_paths = {job.config.retain.path for job in jobs}
    retain = None
    if len(retain_paths) == 1:
        retain = retain_paths.pop()
    threshold = shared_threshold([data_spec(job.config) for job in jobs])
    return ScoringOptions(rows=race.rows, task=task, trust_code=True, retain=retain, threshold=threshold)


def _what_needs_held_out_rows(metric: str | None, racing: bool) -> str | None:
    """Return "A race" or "sweep_metric" if that needs held-out rows, for use in a refusal, and otherwise None."""
    if racing:
        return "A race"
    if metric not in (None, *COST_METRICS):
        return "sweep_metric"
    return None


def _check_jobs(checker: JobChecker, jobs: Sequence[SweepJob], race: RaceConfig) -> list[SweepJob]:
    """Check the jobs and a race's rewards against the model and the data, and return the completed jobs."""
    subject = "the job"
    if len(jobs) > 1:
        subject = f"{len(jobs)} jobs"
    log.info("Checking %s against the model and the data.", subject)
    checked = checker.check(jobs)
    if race.rewards and checked[0].steps is not None:  # without steps, its data is out of reach here
        from runner.check.online import check_race_rewards  # imports torch

        check_race_rewards(replace(checked[0].config, race=race))
    return checked


def _report_length_changes(jobs: Sequence[SweepJob], racing: bool) -> None:
    """Say how each stored job takes on its new length. Refuse that in a race, whose rounds are shares of the length."""
    for job in jobs:
        if job.length_change is None:
            continue
        if racing:
            raise Refusal(
                f"{job.folder.path} holds a run of {job.length_change.old_total} steps, and a race cannot change "
                "its length, because its rounds would have ended at other steps. Set another hydra.sweep.dir, or "
                "train one of its runs further by itself, with that run's folder as output_dir."
            )
        log.info("%s: %s", job.label, job.length_change.describe(job.folder))


def _resume_advice(folder: Path) -> str:
    """Return the phrase that tells the user how to resume the sweep in this folder."""
    return f"repeat the command with {as_override('hydra.sweep.dir', folder)}"
