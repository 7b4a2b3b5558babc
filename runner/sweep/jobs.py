"""Turns each combination of a sweep into a validated job, with its folder and its SLURM request."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from runner.check.paths import resolve_paths
from runner.check.validate import findings, problems, validate
from runner.config.composition.compose import AUTO, compose, compose_unresolved, parse
from runner.config.composition.values import unread_hydra_keys
from runner.config.rule import Facts
from runner.config.schema import RunConfig
from runner.config.sections.train import RaceConfig
from runner.core.errors import Refusal
from runner.core.overrides import escape_interpolation
from runner.launch.nodes import MULTI_NODE_ADVICE
from runner.launch.slurm_request import make_request
from runner.runs.folder import unused_name
from runner.sweep.executor import SweepJob
from runner.sweep.grid import Grid

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

SLURM = "submitit_slurm"
# The launcher's own default of 0 would end a job at its first time limit.
MAX_TIMEOUTS = 20
RATE_AND_SEED_TYPES = {"train.lr": float, "train.seed": int}
SINGLE_RUN_RULES = ("sweep-metric-without-sweep", "sweep-key-without-sweep")  # which do not hold in a sweep
# These keys choose among a prompt's answers for some methods only. Each override restores one's default.
SELECTION_RESETS = {"data.threshold": "data.threshold=null", "data.pairs": "data.pairs=all"}


class ComposedJob(NamedTuple):
    """A job's overrides, and the config that they give."""

    overrides: list[str]
    config: RunConfig


class JobsRefused(Refusal):
    """Says that some of a sweep's jobs cannot run. `causes` holds the reason for each, by its label."""

    def __init__(self, message: str, causes: dict[str, str]) -> None:
        super().__init__(message)
        self.causes = causes


def compose_jobs(grid: Grid, searching: bool) -> list[ComposedJob]:
    """Compose and validate every job of a grid. If any are invalid, raise one refusal that lists them all.

    A search's trials are not known yet, so with `searching` the jobs are combinations that cover each swept value.
    """
    combinations = job_overrides(grid, searching)
    composer = CachingComposer(combinations)
    labelled = [(grid.label(overrides), overrides) for overrides in combinations]
    return check_all(labelled, lambda overrides: ComposedJob(overrides, validate_job(composer.compose(overrides))))


def check_no_race_keys(composed: Sequence[ComposedJob]) -> None:
    """Refuse the keys of a race in a plain sweep."""
    if any(job.config.race != RaceConfig() for job in composed):
        raise Refusal("The race.* keys are read by races only. Write `race` in place of -m, or remove them.")


def job_overrides(grid: Grid, searching: bool) -> list[list[str]]:
    """Return the overrides of every job of a grid, or with `searching` of the combinations to check beforehand."""
    if searching:
        return grid.corners()
    return _drop_keys_of_other_jobs(grid, grid.combinations())


def validate_job(config: RunConfig) -> RunConfig:
    """Return the config, or refuse if it breaks a rule that needs neither the data nor the model."""
    errors = [text for rule, text in findings(config, Facts()) if not rule.warns and rule.name not in SINGLE_RUN_RULES]
    if errors:
        validate(as_single_run(config))  # which words the refusal, unless the fault is in the sweep's own keys
        raise Refusal("\n".join(errors))
    return config


def as_single_run(config: RunConfig) -> RunConfig:
    """Return a copy of the config with `sweep_metric`, `sweep_parallel` and `race` reset to their defaults."""
    return replace(config, sweep_metric=None, sweep_parallel="auto", race=RaceConfig())


def check_all(jobs: Sequence[tuple[str, Item]], check: Callable[[Item], Result]) -> list[Result]:
    """Call `check` on each (label, job) pair's job, and return the results.

    If any call refuses, raise one refusal that lists the refused jobs, grouped by cause.
    """
    results = []
    labels_by_cause: dict[str, list[str]] = {}
    for label, job in jobs:
        try:
            results.append(check(job))
        except Refusal as error:
            labels_by_cause.setdefault(str(error), []).append(label)
    if not labels_by_cause:
        return results

    paragraphs = [f"{len(jobs) - len(results)} of {len(jobs)} jobs cannot run, so none was started."]
    for cause, labels in labels_by_cause.items():
        bullets = [f"* {label}" for label in labels]
        paragraphs.append("\n".join([*bullets, cause]))
    causes = {label: cause for cause, labels in labels_by_cause.items() for label in labels}
    raise JobsRefused("\n\n".join(paragraphs), causes)


class CachingComposer:
    """Composes job configs, reusing one for jobs that differ only in learning rate or seed, as Hydra is slow."""

    def __init__(self, combinations: Sequence[Sequence[str]]) -> None:
        groups: dict[tuple[str, ...], list[Sequence[str]]] = {}
        for overrides in combinations:
            key, _ = _split_rate_and_seed(overrides)
            groups.setdefault(key, []).append(overrides)

        self._shared: dict[tuple[str, ...], RunConfig] = {}
        for key, group in groups.items():
            if len(group) <= 2:
                continue
            with suppress(Refusal):  # each job then says so itself
                # The first and the last differ in both, which shows whether another value refers to either.
                first = compose(group[0])
                _, last_values = _split_rate_and_seed(group[-1])
                if first.with_train(**last_values) == compose(group[-1]):
                    self._shared[key] = first

    def compose(self, overrides: Sequence[str]) -> RunConfig:
        """Return the config that these overrides give."""
        key, values = _split_rate_and_seed(overrides)
        if key in self._shared:
            return self._shared[key].with_train(**values)
        return compose(overrides)


def _split_rate_and_seed(overrides: Sequence[str]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return a grouping key that ignores literal values of `train.lr` and `train.seed`, and those values by field."""
    others = []
    values: dict[str, Any] = {}
    for text, override in zip(overrides, parse(overrides), strict=True):
        key = override.key_or_group
        if text.startswith(("train.lr=", "train.seed=")) and type(override.value()) is RATE_AND_SEED_TYPES[key]:
            values[key.removeprefix("train.")] = override.value()
        else:
            others.append(text)
    return (*others, *values), values


def _drop_keys_of_other_jobs(grid: Grid, combinations: list[list[str]]) -> list[list[str]]:
    """Return each job's overrides without the keys that affect only other jobs, and log what was dropped.

    For example, `adapter.r` is dropped from the first job of `adapter=none,lora`.
    """
    # Neither the rate nor the seed makes a key ignored, so one job stands for those that differ in them alone.
    groups = [_split_rate_and_seed(overrides)[0] for overrides in combinations]
    representatives = dict(zip(groups, combinations, strict=True))
    ignored = {group: ignored_keys(overrides) for group, overrides in representatives.items()}
    ignored_by_some = set.union(*ignored.values()) - set.intersection(*ignored.values()) - grid.swept

    kept = []
    for overrides, group in zip(combinations, groups, strict=True):
        prefixes: tuple[str, ...] = ()
        for key in ignored[group] & ignored_by_some:
            prefixes += (f"{key}=", f"{key}.")
        left_out = [text for text in overrides if text.lstrip("+").startswith(prefixes)]
        if left_out:
            log.info("%s: left out %s, which applies to other jobs only.", grid.label(overrides), " ".join(left_out))
        remaining = [text for text in overrides if text not in left_out]
        kept.append(remaining + selection_resets(ignored[group] & ignored_by_some))
    return kept


def selection_resets(keys: Collection[str]) -> list[str]:
    """Return the overrides that reset those of `keys` that choose among answers, also if an experiment set them."""
    return [reset for key, reset in SELECTION_RESETS.items() if key in keys]


def ignored_keys(overrides: Sequence[str]) -> set[str]:
    """Return the keys that a job would be refused for, because they have no effect on it."""
    try:
        found = problems(compose(overrides), Facts())
    except Refusal:  # reported with the other jobs' faults
        return set()
    return {problem.ignored_key for rule, problem in found if problem.ignored_key and not rule.warns}


@dataclass(frozen=True)
class JobFactory:
    """Makes a sweep's jobs from their configs, each with its label, its folder and on a cluster its request."""

    grid: Grid
    folder: Path
    settings: DictConfig  # the `hydra` section
    share_machine: Callable[[RunConfig], RunConfig] = lambda config: config  # gives a job its share of the GPUs
    may_span_nodes: bool = False  # without SLURM, as in a plan that only compares hardware

    def make(self, overrides: Sequence[str], config: RunConfig, number: int) -> SweepJob:
        """Build a `SweepJob`, not yet checked against the model and the data. `number` is its `hydra.job.num`."""
        name = self.grid.folder_name(overrides)
        request = None
        if uses_slurm(self.settings) or self._has_custom_subdir:
            settings = self.settings
            if self._settings_depend_on_job:
                settings = hydra_settings(overrides)
            with _hydra_errors_as_refusals(), flag_override(settings, "struct", False):
                settings.job.num = number
                settings.job.id = number
                settings.sweep.dir = escape_interpolation(str(self.folder))
                if self._has_custom_subdir:
                    name = str(settings.sweep.subdir)
                launcher: Any = OmegaConf.to_container(settings.launcher, resolve=True, throw_on_missing=True)
            if uses_slurm(settings):
                if not launcher["max_num_timeout"] and "hydra.launcher.max_num_timeout" not in self.grid.axes:
                    launcher["max_num_timeout"] = MAX_TIMEOUTS
                request = make_request(config.hardware, launcher, self.folder, config.rollout.gpus)

        if request is None and config.hardware.nodes > 1 and not self.may_span_nodes:
            raise Refusal(f"A sweep on this machine cannot span {config.hardware.nodes} nodes. {MULTI_NODE_ADVICE}")
        config = as_single_run(self.share_machine(config))
        config = resolve_paths(replace(config, output_dir=str(self.folder / name)))
        return SweepJob(self.grid.label(overrides), config, request, list(overrides))

    @property
    def _settings_depend_on_job(self) -> bool:
        """True if the `hydra` section has to be composed again for each job, which takes a third of a second."""
        refers_outside = re.search(r"\$\{(?!hydra\.)", OmegaConf.to_yaml(self.settings.launcher))
        return self._has_custom_subdir or bool(refers_outside) or "experiment" in self.grid.swept

    @property
    def _has_custom_subdir(self) -> bool:
        """True if the user names the jobs' folders, in `hydra.sweep.subdir`."""
        return OmegaConf.is_interpolation(self.settings.sweep, "subdir") or self.settings.sweep.subdir != AUTO


def hydra_settings(overrides: Sequence[str]) -> DictConfig:
    """Compose and return the `hydra` config section. Refuse an unsupported launcher, and keys that have no effect."""
    settings = compose_unresolved(overrides, with_hydra=True).config.hydra
    OmegaConf.set_readonly(settings, False)

    launcher = settings.runtime.choices["hydra/launcher"]
    if not settings.launcher["_target_"].endswith((".BasicLauncher", ".SlurmLauncher")):
        raise Refusal(f"hydra/launcher={launcher} is not supported. Leave it out, or use hydra/launcher={SLURM}.")
    if unread := unread_hydra_keys(settings):
        raise Refusal(f"{unread[0]} has no effect, because jobs train outside Hydra. Remove it.")
    return settings


def uses_slurm(settings: DictConfig) -> bool:
    """True if the `hydra` section chooses the SLURM launcher."""
    return settings.launcher["_target_"].endswith(".SlurmLauncher")


def sweep_folder(settings: DictConfig, output_dir: str | None) -> Path:
    """Return the sweep's folder: `hydra.sweep.dir`, or else `output_dir`, or else a new one under outputs/."""
    folder = named_sweep_folder(settings, output_dir)
    if folder is None:
        return Path(unused_name(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}-sweep")).resolve()
    if output_dir and Path(output_dir).expanduser().resolve() != folder:
        log.warning("%s is a single run's folder. The sweep's jobs go under hydra.sweep.dir.", output_dir)
    return folder


def named_sweep_folder(settings: DictConfig, output_dir: str | None) -> Path | None:
    """Return the folder that the user named for the sweep, as `hydra.sweep.dir` or else `output_dir`, or None."""
    with _hydra_errors_as_refusals():
        folder = settings.sweep.dir
    if not folder or folder == AUTO:
        folder = output_dir
    if not folder:
        return None
    return Path(str(folder)).expanduser().resolve()


@contextmanager
def _hydra_errors_as_refusals() -> Iterator[None]:
    """Turn an error of Hydra or OmegaConf into a refusal with its first line, after its key if it has one."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        message = str(error).splitlines()[0]
        if key := getattr(error, "full_key", None):
            message = f"{key}: {message}"
        raise Refusal(message) from error
