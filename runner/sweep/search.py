"""`sweep_metric`, and the Hydra sweeper plugins such as Optuna that optimise it."""

import logging
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from runner.config.composition.compose import CONF, compose
from runner.core.environment import environment
from runner.core.errors import Refusal, RunInterrupted, did_you_mean
from runner.evaluation.answers.judging import add_verdicts
from runner.evaluation.collect import collect_scores
from runner.evaluation.entries import find_entries
from runner.evaluation.record import line_alone
from runner.launch.claim import is_finished
from runner.sweep.folder import SEARCH_RESULTS, hide_secrets_in_search_results
from runner.sweep.jobs import OF_THE_RUN, for_hydra, valid_config
from runner.sweep.launcher import SweepJob
from runner.sweep.setup import Sweep

log = logging.getLogger(__name__)

OF_THE_ANSWERS = ("score", "forgetting")
BETTER_WHEN_HIGH = re.compile(r"score|(eval/)?(reward|rewards/.+/mean|.*accurac(y|ies)|(rewards/)?margins?)")


def metric_of(job: SweepJob, sweep: Sweep) -> float:
    """NaN for a job that failed."""
    metric = str(sweep.metric)
    if not is_finished(job.folder):
        return math.nan
    if metric in OF_THE_ANSWERS:
        return _metric_of_answers(job, sweep)
    result = job.folder.read_result() or {}
    values = {key: result[key] for key in OF_THE_RUN} | result["eval"]
    for key in (metric, f"eval/{metric}"):
        if key in values:
            return math.nan if values[key] is None else float(values[key])
    values |= dict.fromkeys(OF_THE_ANSWERS)
    raise Refusal(
        f"{job.label} has no sweep_metric={metric}.{did_you_mean(metric, values)} It has {', '.join(values)}."
    )


def _metric_of_answers(job: SweepJob, sweep: Sweep) -> float:
    """Return the job's forgetting, or the score that a comparison ranks it by. A flagged job gains nothing."""
    (entry,) = find_entries([job.folder.path])
    entry.scores = job.stored_scores
    if entry.scores:
        add_verdicts([entry], sweep.task)
    else:  # an earlier sweep trained it
        collect_scores([entry], sweep.scoring, None)
    if entry.scores is None:
        log.warning("%s could not be scored. %s", job.label, entry.problem)
        return math.nan
    line = line_alone(entry, sweep.retain_limit)
    if sweep.metric == "forgetting" and line.forgetting is not None:
        return line.forgetting
    if sweep.metric == "score" and line.start and (name := line.answer_measure):
        value = line.measures[name].value
        return min(value, line.start.measures[name].value) if line.flags else value
    raise Refusal(f"{job.label} has no sweep_metric={sweep.metric}. Use a held-out metric, such as eval/loss.")


@dataclass(frozen=True)
class LazyMetric:
    """A trial's metric, awaited when it is read, so that the trials of one Optuna batch run side by side."""

    value: Callable[[], float]

    def __float__(self) -> float:
        return self.value()


class Search:
    """Hydra's sweeper proposes overrides, and each proposal becomes a job like any of a grid's."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.maker, self.launcher, self.checker = sweep, sweep.maker, sweep.launcher, sweep.checker
        self.checker.folders.taken.clear()  # by the ends of the intervals, which are only checked
        self.jobs: dict[Path, SweepJob] = {}  # under the folder that their overrides name
        self._is_optuna = "optuna" in self.maker.settings.sweeper["_target_"]
        self._fatal: Exception | None = None
        self._fixed: list[str] = []  # Hydra passes its own overrides on to no trial
        self._trials = 0
        self._has_choice = False  # whether any trial has a finite metric

    def run(self, overrides: Sequence[str]) -> None:
        """Hydra must not be initialized."""
        kept = [text for text in for_hydra(overrides) if not _is_ours(text)]
        ours = ["hydra/launcher=basic", "hydra.sweep.dir=${oc.env:ESPALIER_SWEEP}", "hydra.sweep.subdir=."]
        has_direction = any(text.lstrip("+").startswith("hydra.sweeper.direction=") for text in overrides)
        if self._is_optuna and BETTER_WHEN_HIGH.fullmatch(str(self.sweep.metric)) and not has_direction:
            ours.append("hydra.sweeper.direction=maximize")  # Optuna's own default would seek the worst model
        self._fixed = [text for text in overrides if text.lstrip("+~").startswith(("hydra.", "hydra/"))]
        try:
            with _as_command_line(["--multirun", *kept, *ours]), self._quiet():
                hydra.main(str(CONF), "config", version_base="1.3")(self._trial)()
        except Exception as error:
            # With no trial to choose, the sweeper fails too, and the jobs' own errors say more.
            if self._fatal is None and (self._has_choice or not self.launcher.failed):
                raise Refusal(f"The sweeper failed: {type(error).__name__}: {error}") from error
        finally:
            hide_secrets_in_search_results(self.maker.folder)
        if self._fatal is None and not self._has_choice:  # the sweeper has named one of the trials that failed
            (self.maker.folder / SEARCH_RESULTS).unlink(missing_ok=True)
        if self._fatal:
            raise self._fatal

    def _trial(self, _: DictConfig) -> float | LazyMetric:
        job = self._start_trial()
        if not self._is_optuna:
            return self._value(job)
        direction = HydraConfig.get().sweeper.direction  # the plugin's enum, or text from an override
        worst = -math.inf if str(direction).endswith("maximize") else math.inf
        return LazyMetric(lambda: self._value_for_optuna(job, worst))

    def _value_for_optuna(self, job: SweepJob | None, worst: float) -> float:
        """A NaN ends Optuna's sweeper. A trial without a metric gets the worst value, which its sampler then avoids."""
        value = self._value(job)
        if self._fatal:
            return math.nan
        return value if math.isfinite(value) else worst

    def _start_trial(self) -> SweepJob | None:
        """Queue the job that the sweeper proposes. Return None if it is refused, or the search is ending."""
        if self._fatal:
            return None
        self._trials += 1
        overrides = [*self._fixed, *HydraConfig.get().overrides.task]
        try:
            job = self.maker.make(overrides, valid_config(compose(overrides)), self._trials - 1)
            named = job.folder.path
            job = self.jobs.get(named) or self.checker.check_one(job)
        except Refusal as error:
            label = self.maker.grid.label(overrides)
            self.launcher.failed[self.maker.folder / self.maker.grid.folder_name(overrides)] = label
            log.warning("%s was refused. %s", label, error)
            return None
        if named not in self.jobs:
            self.jobs[named] = job
            with self._keeping_errors():
                self.launcher.start([job])
        return job

    def _value(self, job: SweepJob | None) -> float:
        if job is not None and self._fatal is None:
            with self._keeping_errors():
                self.launcher.wait([job])
                value = metric_of(job, self.sweep)
                if math.isfinite(value):
                    self._has_choice = True
                elif job.folder.path not in self.launcher.failed:
                    self.launcher.fail(job, f"Its {self.sweep.metric} is {value}.")
                return value
        return math.nan

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """Hydra would swallow an error, so the first one is kept, and the trials that are left start no job."""
        try:
            yield
        except (Refusal, RunInterrupted) as error:
            self._fatal = error

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        if self._is_optuna:
            import optuna

            optuna.logging.set_verbosity(optuna.logging.ERROR)
        plugins, silent = logging.getLogger("hydra_plugins"), logging.NullHandler()
        plugins.addHandler(silent)
        try:
            with environment({"HYDRA_FULL_ERROR": "1"}):  # or Hydra prints a traceback and exits
                yield
        finally:
            plugins.removeHandler(silent)


def _is_ours(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra/launcher", "hydra.launcher.", "hydra.sweep."))


@contextmanager
def _as_command_line(arguments: list[str]) -> Iterator[None]:
    """`hydra.main` takes its arguments from nowhere else."""
    before, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        yield
    finally:
        sys.argv = before
