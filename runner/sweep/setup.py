"""From a command's overrides to checked jobs and their launcher, for a sweep and for a race."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import hydra
from omegaconf import OmegaConf

from runner.config.composition.compose import CONF, compose, parse, register_schemas
from runner.config.schema import RunConfig
from runner.core.environment import environment
from runner.core.errors import Refusal, RunInterrupted
from runner.core.machine import detect_machine
from runner.core.overrides import override as as_override
from runner.evaluation.collect import choose_task
from runner.evaluation.options import Options, Task
from runner.launch.claim import is_finished, unwritable
from runner.launch.forkserver import start_server
from runner.launch.job import JobSpec, job_credentials
from runner.runs.folder import RunFolder
from runner.sweep.checking import Checker
from runner.sweep.folder import check_sweep_folder
from runner.sweep.grid import MAX_JOBS, Grid, check_job_count, expand, full_size
from runner.sweep.identity import Folders
from runner.sweep.jobs import (
    OF_THE_RUN,
    Composer,
    JobMaker,
    for_all,
    hydra_settings,
    sweep_folder,
    uses_slurm,
    valid_config,
    without_other_jobs_keys,
)
from runner.sweep.launcher import Launcher, SweepJob
from runner.sweep.local import Local
from runner.sweep.slots import Slots

log = logging.getLogger(__name__)

Composed = tuple[list[str], RunConfig]  # a job's overrides, and what they give


@dataclass
class Sweep:
    maker: JobMaker
    checker: Checker
    launcher: Launcher
    jobs: list[SweepJob]
    metric: str | None
    scoring: Options
    retain_limit: float | None

    @property
    def task(self) -> Task | None:
        return self.scoring.task

    @property
    def folder(self) -> Path:
        return self.maker.folder

    def list_failures(self) -> None:
        if failed := self.launcher.failed:
            log.warning(
                "These jobs failed:\n  %s\nTo try them again, %s", "\n  ".join(failed.values()), _again(self.folder)
            )


def _again(folder: Path) -> str:
    return f"repeat the command with {as_override('hydra.sweep.dir', folder)}"


@contextmanager
def resumable(what: str, folder: Path | None = None) -> Iterator[None]:
    """Turns a signal into a message that says how to go on. With `folder`, jobs see it in their environment."""
    try:
        with environment({"ESPALIER_SWEEP": str(folder)} if folder else {}):
            yield
    except (RunInterrupted, KeyboardInterrupt) as error:
        if folder is None:
            raise RunInterrupted(f"The {what} was stopped before its first job.") from error
        raise RunInterrupted(f"{str(error) or f'The {what} was stopped.'} To continue, {_again(folder)}") from error


@contextmanager
def composing() -> Iterator[None]:
    register_schemas()
    with hydra.initialize_config_dir(str(CONF), version_base="1.3", job_name="espalier"):
        yield


def read_grid(overrides: Sequence[str]) -> tuple[Grid, bool]:
    """With whether a sweeper plugin will search it. An experiment file can hold axes, in hydra.sweeper.params."""
    of_hydra = [
        text
        for text, override in zip(overrides, parse(overrides), strict=True)
        if override.key_or_group.startswith(("hydra.", "hydra/", "experiment", "plugins"))
        and not override.is_sweep_override()
    ]
    if "hydra/sweeper=optuna" in of_hydra and find_spec("hydra_plugins.hydra_optuna_sweeper") is None:
        raise Refusal("hydra/sweeper=optuna needs an extra: in the checkout, run pip install '.[optuna]'")
    compose(of_hydra)
    sweeper = hydra_settings(of_hydra).sweeper
    searching = not sweeper["_target_"].endswith(".BasicSweeper")
    if OmegaConf.is_list(sweeper.get("direction")):
        raise Refusal("A sweep optimises one sweep_metric. Set hydra.sweeper.direction to minimize or maximize.")
    from_file = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    if (trials := sweeper.get("n_trials") or 0) > MAX_JOBS:
        raise Refusal(f"hydra.sweeper.n_trials is {trials:,}, and the limit is {MAX_JOBS:,}. Lower it.")
    if str(OmegaConf.select(sweeper, "sampler._target_")).endswith("GridSampler"):  # it lists every combination
        check_job_count(full_size([*from_file, *overrides]), "The grid")
    return expand([*from_file, *overrides], searching=searching), searching


def combinations(grid: Grid, searching: bool) -> list[list[str]]:
    return grid.corners() if searching else without_other_jobs_keys(grid, grid.combinations())


def valid_configs(grid: Grid, searching: bool) -> list[Composed]:
    every = combinations(grid, searching)
    labelled, composer = ((grid.label(each), each) for each in every), Composer(every)
    return for_all(len(every), labelled, lambda each: (each, valid_config(composer(each))))


def set_up(grid: Grid, composed: Sequence[Composed], *, searching: bool = False, racing: bool = False) -> Sweep:
    """Refuses with every job that cannot run. Otherwise the sweep's folder exists afterwards."""
    first, configs = composed[0][1], [config for _, config in composed]
    if len({config.sweep_metric for config in configs}) > 1 or (searching and not first.sweep_metric):
        raise Refusal(
            "The sweeper needs one number to optimise. Set sweep_metric, such as sweep_metric=score for the "
            "quality of the answers, or sweep_metric=eval/loss."
        )
    settings = hydra_settings(composed[0][0])
    maker = JobMaker(grid, sweep_folder(settings, first.output_dir), settings)
    check_sweep_folder(maker.folder, searching=searching, racing=racing)
    jobs = _make_jobs(maker, composed)
    if uses_slurm(settings):
        if first.sweep_parallel != "auto":
            raise Refusal("sweep_parallel is for this machine. On SLURM, set hydra.launcher.array_parallelism.")
        from runner.sweep.slurm import Slurm

        launcher: Launcher = Slurm()
    else:
        if not all(is_finished(job.folder) for job in jobs):
            start_server()
        slots = Slots(detect_machine(), first.sweep_parallel)
        together = settings.sweeper.get("n_jobs", 1) if searching else len(jobs)
        maker = replace(maker, fit=lambda config: slots.with_its_gpus(config, together))
        jobs = [replace(job, config=maker.fit(job.config)) for job in jobs]
        launcher = Local(slots, always_table=racing)

    task, _ = choose_task([job.config.rl_method for job in jobs], first.race.rewards, trust_code=True)
    # A finished job's config keeps the values that it was trained with, so those that only measure are passed apart.
    retained = {job.config.retain.path for job in jobs}
    retain = retained.pop() if len(retained) == 1 else None
    scoring = Options(rows=first.race.rows, task=task, trust_code=True, retain=retain)
    needs_evaluation = "A race" if racing else "sweep_metric" if first.sweep_metric not in (None, *OF_THE_RUN) else None
    terms = JobSpec(scoring=scoring, shared=str(maker.folder / ".starts"))
    checker = Checker(Folders(maker.folder, grid.swept), terms, needs_evaluation)
    log.info("Checking %s against the model and the data.", f"{len(jobs)} jobs" if len(jobs) > 1 else "the job")
    jobs = checker.check(jobs)
    if first.race.rewards and jobs[0].steps is not None:  # without steps, its data is out of reach here
        from runner.check.online import check_race_rewards  # imports torch

        check_race_rewards(replace(jobs[0].config, race=first.race))
    for job in jobs:  # the closing comparison reads their configs, which hold no credentials
        os.environ.update(job_credentials(job.config, terms))
    if racing or not launcher.runs_here or launcher.at_a_time(jobs) > 1:  # a job that runs alone shows its own
        launcher.warn_once(checker.warnings)
    try:
        maker.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(RunFolder(maker.folder), error) from error
    together = launcher.at_a_time(jobs)
    log.info(
        "Sweep folder: %s%s",
        maker.folder,
        f" ({together} jobs at a time)" * (launcher.runs_here and together > 1),
    )
    return Sweep(maker, checker, launcher, jobs, first.sweep_metric, scoring, first.retain.limit)


def _make_jobs(maker: JobMaker, composed: Sequence[Composed]) -> list[SweepJob]:
    numbered = ((maker.grid.label(overrides), number) for number, (overrides, _) in enumerate(composed))
    by_folder: dict[Path, SweepJob] = {}
    for job in for_all(len(composed), numbered, lambda number: maker.make(*composed[number], number)):
        if (other := by_folder.setdefault(job.folder.path, job)).config != job.config:
            raise Refusal(f"{other.label} and {job.label} would share {job.folder.path}. Remove hydra.sweep.subdir.")
    return list(by_folder.values())
