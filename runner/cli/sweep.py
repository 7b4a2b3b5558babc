"""`-m`: validates every job of a sweep, runs them here or on SLURM, and compares them."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import hydra
from omegaconf import DictConfig, OmegaConf

from runner.cli.compose import CONF, compose, parse, register_schemas
from runner.cli.grid import Grid, expand
from runner.cli.search import OF_THE_RUN, Search, metric_of
from runner.cli.sweep_jobs import (
    JobMaker,
    check_deeply,
    for_all,
    hydra_settings,
    sweep_folder,
    uses_slurm,
    valid_config,
    without_other_jobs_keys,
)
from runner.errors import Refusal, RunInterrupted
from runner.launch.claim import is_finished, unwritable
from runner.launch.jobs import Launcher, SweepJob, environment
from runner.runs.console import logging_to
from runner.runs.folder import RunFolder
from runner.runs.stopping import stop

log = logging.getLogger(__name__)


def sweep(overrides: Sequence[str]) -> int:
    """Returns the exit status."""
    with logging_to(), stop.listening():
        with _hydra():
            grid, searching = _read_grid(overrides)
            maker, jobs, metric = _make_jobs(grid, searching)
        launcher = _launcher(maker.settings)
        _check_deeply(jobs, metric, show_warnings=not launcher.runs_here)
        try:
            maker.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable(RunFolder(maker.folder), error) from error
        log.info("Sweep folder: %s", maker.folder)
        again = f"repeat the command with {shlex.quote(f'hydra.sweep.dir={maker.folder}')}"
        try:
            with environment({"ESPALIER_SWEEP": str(maker.folder)}):
                if searching:
                    search = Search(maker, launcher, str(metric))
                    search.run(overrides)
                    jobs = list(search.jobs.values())
                else:
                    launcher.start(jobs)
                    launcher.wait(jobs)
        except (RunInterrupted, KeyboardInterrupt) as error:
            raise RunInterrupted(f"{str(error) or 'The sweep was stopped.'} To continue, {again}") from error
        _conclude(jobs, maker.folder, metric)
        if launcher.failed:
            log.warning("These jobs failed:\n  %s\nTo try them again, %s", "\n  ".join(launcher.failed.values()), again)
    return 1 if launcher.failed else 0


def combinations_of(overrides: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each job's label and overrides. A range that a sweeper would search stands for its two ends."""
    with logging_to(), _hydra():
        grid, searching = _read_grid(overrides)
        return [(grid.label(each), each) for each in _combinations(grid, searching)]


def _combinations(grid: Grid, searching: bool) -> list[list[str]]:
    return grid.combinations() if searching else without_other_jobs_keys(grid, grid.combinations())


@contextmanager
def _hydra() -> Iterator[None]:
    register_schemas()
    with hydra.initialize_config_dir(str(CONF), version_base="1.3", job_name="espalier"):
        yield


def _read_grid(overrides: Sequence[str]) -> tuple[Grid, bool]:
    """With whether a sweeper plugin will search it. An experiment file can hold axes, in hydra.sweeper.params."""
    of_hydra = [
        text
        for text, override in zip(overrides, parse(overrides), strict=True)
        if override.key_or_group.startswith(("hydra.", "hydra/", "experiment", "plugins"))
        and not override.is_sweep_override()
    ]
    try:
        compose(of_hydra)
    except Refusal as error:
        if "hydra/sweeper=optuna" in of_hydra and "There is no hydra/sweeper=optuna" in str(error):
            raise Refusal(
                "hydra/sweeper=optuna needs an extra: in the checkout, run pip install '.[optuna]'"
            ) from error
        raise
    sweeper = hydra_settings(of_hydra).sweeper
    searching = not sweeper["_target_"].endswith(".BasicSweeper")
    if OmegaConf.is_list(sweeper.get("direction")):
        raise Refusal("A sweep optimises one sweep_metric. Set hydra.sweeper.direction to minimize or maximize.")
    from_file = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    return expand([*from_file, *overrides], searching=searching), searching


def _make_jobs(grid: Grid, searching: bool) -> tuple[JobMaker, list[SweepJob], str | None]:
    combinations = _combinations(grid, searching)
    labels = [grid.label(each) for each in combinations]
    configs = for_all(len(labels), zip(labels, combinations, strict=True), valid_config)
    metrics = [config.sweep_metric for config in configs]
    if len(set(metrics)) > 1 or (searching and not metrics[0]):
        raise Refusal(
            "The sweeper needs one number to optimise. Set sweep_metric, such as sweep_metric=eval/loss, or "
            "sweep_metric=eval/preference_accuracy with hydra.sweeper.direction=maximize."
        )
    settings = hydra_settings(combinations[0])
    maker = JobMaker(grid, sweep_folder(settings, configs[0].output_dir), settings)
    numbered = ((label, number) for number, label in enumerate(labels))
    jobs = for_all(len(labels), numbered, lambda number: maker.make(combinations[number], configs[number], number))
    by_folder: dict[Path, SweepJob] = {}
    for job in jobs:
        if (other := by_folder.setdefault(job.folder.path, job)).config != job.config:
            raise Refusal(f"{other.label} and {job.label} would share {job.folder.path}. Remove hydra.sweep.subdir.")
    return maker, list(by_folder.values()), metrics[0]


def _launcher(settings: DictConfig) -> Launcher:
    if not uses_slurm(settings):
        return Launcher()
    from runner.launch.slurm import Slurm

    return Slurm()


def _check_deeply(jobs: Sequence[SweepJob], metric: str | None, *, show_warnings: bool) -> None:
    """A job that runs here shows its warnings itself."""
    log.info("Checking %s against the model and the data.", f"{len(jobs)} jobs" if len(jobs) > 1 else "the job")
    needs_evaluation = metric is not None and metric not in OF_THE_RUN
    labelled = ((job.label, job) for job in jobs)
    warnings = for_all(len(jobs), labelled, lambda job: check_deeply(job, needs_evaluation=needs_evaluation))
    for warning in dict.fromkeys(text for texts in warnings for text in texts) if show_warnings else ():
        log.warning("%s", warning)


def _conclude(jobs: Sequence[SweepJob], folder: Path, metric: str | None) -> None:
    finished = [job for job in jobs if is_finished(job.folder)]
    if not finished:
        return
    log.info("")
    for job in finished if metric else ():
        try:
            log.info("%s: %s %.6g", job.label, metric, metric_of(job, str(metric)))
        except Refusal as error:
            log.warning("%s", error)
    if (best := folder / "optimization_results.yaml").exists():
        log.info("The sweeper's choice, from %s:\n%s", best, best.read_text(encoding="utf-8"))
    from runner.runs.compare import compare

    try:
        compare([job.folder.path for job in jobs if job.folder.config_file.exists()], folder, trust_code=True)
    except Refusal as error:
        log.warning("The runs were not compared. %s", error)
