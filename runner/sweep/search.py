"""`sweep_metric`, and the Hydra sweeper plugins such as Optuna that optimise it."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins as HydraPlugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, open_dict

from runner.config.composition.compose import as_hydra_overrides, compose
from runner.config.composition.session import hydra_session, sources_of
from runner.core.errors import Refusal, RunInterrupted, did_you_mean
from runner.core.overrides import escape_interpolation
from runner.evaluation.answers.collect import collect_scores
from runner.evaluation.answers.judging import add_judge_rewards
from runner.evaluation.entries import find_entries
from runner.evaluation.record import rank_against_start
from runner.sweep.executor import SweepJob
from runner.sweep.folders import SEARCH_RESULTS, hide_secrets_in_search_results
from runner.sweep.jobs import validate_job
from runner.sweep.setup import COST_METRICS, Sweep
from runner.sweep.stored_reading import READING_KEYS

log = logging.getLogger(__name__)

BATCH_LAUNCHER = "hydra_plugins.espalier_launcher.BatchLauncher"
ANSWER_METRICS = ("score", "forgetting")  # the metrics that come from what the model writes
BETTER_WHEN_HIGH = re.compile(r"score|(eval/)?(reward|rewards/.+/mean|.*accurac(y|ies)|(rewards/)?margins?)")


def read_metric(job: SweepJob, sweep: Sweep) -> float:
    """Return a job's value of `sweep_metric`, or NaN if the job failed. Refuse a metric that the job lacks."""
    metric = str(sweep.metric)
    if not job.is_finished:
        return math.nan
    if metric in ANSWER_METRICS:
        return _read_answer_metric(job, sweep)
    result = job.folder.read_result() or {}
    values = {key: result[key] for key in COST_METRICS} | result["eval"]
    for key in (metric, f"eval/{metric}"):
        if key not in values:
            continue
        if values[key] is None:
            return math.nan
        return float(values[key])
    values |= dict.fromkeys(ANSWER_METRICS)
    raise Refusal(
        f"{job.label} has no sweep_metric={metric}.{did_you_mean(metric, values)} It has {', '.join(values)}."
    )


def _read_answer_metric(job: SweepJob, sweep: Sweep) -> float:
    """Return the job's forgetting or answer score, or NaN if it cannot be scored.

    A flagged job's score is capped at that of its start.
    """
    (entry,) = find_entries([job.folder.path])
    entry.scores = job.stored_scores
    if entry.scores:
        add_judge_rewards([entry], sweep.task)
    else:  # an earlier sweep trained it
        collect_scores([entry], sweep.scoring, None)
    if entry.scores is None:
        log.warning("%s could not be scored. %s", job.label, entry.problem)
        return math.nan
    line = rank_against_start(entry, sweep.retain_limit)
    if sweep.metric == "forgetting" and line.forgetting is not None:
        return line.forgetting
    if sweep.metric == "score" and line.start and line.answer_measure:
        value = line.measures[line.answer_measure].value
        if line.flags:
            return min(value, line.start.measures[line.answer_measure].value)
        return value
    raise Refusal(f"{job.label} has no sweep_metric={sweep.metric}. Use a held-out metric, such as eval/loss.")


class Search:
    """Lets a Hydra sweeper propose trials, and runs each as a job like any of a grid's."""

    def __init__(self, sweep: Sweep, overrides: Sequence[str]) -> None:
        self.sweep = sweep
        self.jobs: dict[Path, SweepJob] = {}  # under the folder that their overrides name
        self.refused: dict[Path, Sequence[str]] = {}  # the overrides of the trials that never became jobs, likewise
        self._overrides = overrides
        self._sources = sources_of(overrides)
        self._is_optuna = "optuna" in sweep.factory.settings.sweeper["_target_"]
        self._maximizes = False
        self._trial_count = 0
        self._has_finite_metric = False
        # So far only the ends of the intervals were checked, and those need not become trials.
        sweep.checker.folders.taken.clear()

    def run(self) -> None:
        """Run the sweeper to its end. It writes its choice into the sweep's folder."""
        try:
            with hydra_session(self._sources), self._silenced_sweeper():
                self._run_sweeper()
        except (Refusal, RunInterrupted):
            raise
        except Exception as error:
            # With no trial to choose, the sweeper fails too, and the jobs' own errors say more.
            if self._has_finite_metric or not self.sweep.executor.failed:
                raise Refusal(f"The sweeper failed: {type(error).__name__}: {error}") from error
        finally:
            hide_secrets_in_search_results(self.sweep.folder)
        if not self._has_finite_metric:  # the sweeper has named one of the trials that failed
            (self.sweep.folder / SEARCH_RESULTS).unlink(missing_ok=True)

    def _run_sweeper(self) -> None:
        """Set up the configured sweeper with the launcher that calls `_run_batch`, and start it."""
        loader = GlobalHydra.instance().config_loader()
        primary = self._sources.primary_name
        config = loader.load_configuration(primary, as_hydra_overrides(self._overrides), RunMode.MULTIRUN)
        with open_dict(config):
            # The user's own launcher settings are in the jobs already, as their SLURM requests.
            config.hydra.launcher = None  # or its schema would go on applying
            config.hydra.launcher = {"_target_": BATCH_LAUNCHER}
            config.hydra.sweep.dir = escape_interpolation(str(self.sweep.folder))
        if self._is_optuna:
            self._choose_direction(config.hydra.sweeper)
        # Only Hydra's own launchers call callbacks, and a sweep that configures any is refused.
        context = HydraContext(config_loader=loader, callbacks=None)  # type: ignore[arg-type]
        sweeper = HydraPlugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=self._run_batch, config=config
        )
        sweeper.sweep(list(config.hydra.overrides.task))

    def _choose_direction(self, sweeper: DictConfig) -> None:
        """Set Optuna to maximize a metric for which higher is better, unless the user has given a direction."""
        is_given = any(text.lstrip("+").startswith("hydra.sweeper.direction=") for text in self._overrides)
        if not is_given and BETTER_WHEN_HIGH.fullmatch(str(self.sweep.metric)):
            sweeper.direction = "maximize"
        # The value is the plugin's enum, or text from an override.
        self._maximizes = str(sweeper.direction).endswith("maximize")

    def _run_batch(self, batch: Sequence[Sequence[str]]) -> list[float]:
        """Train the trials of a batch side by side, and return the metric of each."""
        trials = [self._start_trial(overrides) for overrides in batch]
        self.sweep.executor.wait([job for job in trials if job is not None])
        return [self._metric_for_sweeper(job) for job in trials]

    def _start_trial(self, proposed: Sequence[str]) -> SweepJob | None:
        """Queue and return the job for these overrides, or return the earlier identical one. None if it is refused."""
        factory = self.sweep.factory
        executor = self.sweep.executor
        # A sweeper leaves Hydra's own overrides out of its trials, and is not given those that remove a key.
        hydra_overrides = [text for text in self._overrides if text.lstrip("+").startswith(("hydra.", "hydra/", "~"))]
        # Nor does it know those that make new trials read the data as an earlier release's did.
        grid = factory.grid
        reading = [grid.axes[key][0] for key in READING_KEYS if key in grid.axes and key not in grid.swept]
        overrides = list(dict.fromkeys([*hydra_overrides, *reading, *proposed]))
        number = self._trial_count
        self._trial_count += 1
        try:
            job = factory.make(overrides, validate_job(compose(overrides)), number)
            named_folder = job.folder.path
            if named_folder in self.jobs:
                return self.jobs[named_folder]
            job = self.sweep.checker.check_one(job)
        except Refusal as error:
            label = factory.grid.label(overrides)
            folder = factory.folder / factory.grid.folder_name(overrides)
            executor.failed[folder] = label
            executor.causes[folder] = str(error)
            self.refused[folder] = overrides
            log.warning("%s was refused. %s", label, error)
            return None
        self.jobs[named_folder] = job
        executor.start([job])
        return job

    def _metric_for_sweeper(self, job: SweepJob | None) -> float:
        """Return an ended trial's metric. For a failed trial, return NaN, or the worst possible value for Optuna."""
        if job is not None:
            value = read_metric(job, self.sweep)
            if math.isfinite(value):
                self._has_finite_metric = True
                return value
            if job.folder.path not in self.sweep.executor.failed:
                self.sweep.executor.fail(job, f"Its {self.sweep.metric} is {value}.")
        if not self._is_optuna:
            return math.nan
        # A NaN would end Optuna's search. Given the worst value, its sampler avoids such trials instead.
        if self._maximizes:
            return -math.inf
        return math.inf

    @contextmanager
    def _silenced_sweeper(self) -> Iterator[None]:
        """Hide the sweeper's own log, which would repeat what the sweep says of each job."""
        if self._is_optuna:
            import optuna

            optuna.logging.set_verbosity(optuna.logging.ERROR)
        logger = logging.getLogger("hydra_plugins")
        handler = logging.NullHandler()
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
