"""Turns each combination of a sweep into a validated job, with its folder and its SLURM request."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from runner.check.paths import resolve_paths
from runner.check.validate import findings, problems, validate
from runner.config.composition.compose import compose, parse, with_open_mappings
from runner.config.rule import Facts
from runner.config.schema import RunConfig
from runner.config.sections.train import RaceConfig
from runner.core.errors import Refusal
from runner.core.overrides import uninterpolated
from runner.launch.nodes import MULTI_NODE_ADVICE
from runner.launch.slurm_request import make_request
from runner.runs.folder import unused_name
from runner.sweep.grid import Grid
from runner.sweep.launcher import SweepJob

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")

AUTO = "auto"  # conf/config.yaml's value for hydra.sweep.dir and .subdir
SLURM = "submitit_slurm"
# The launcher's own default of 0 would end a job at its first time limit.
MAX_TIMEOUTS = 20
NUMBERS = {"train.lr": float, "train.seed": int}
OF_SINGLE_RUNS = ("sweep-metric-without-sweep", "sweep-key-without-sweep")  # rules
OF_THE_RUN = ("train_seconds", "peak_memory_mib")  # as a sweep_metric; the rest are held-out metrics


def for_hydra(overrides: Sequence[str]) -> list[str]:
    return [re.sub(r"^\+(?=experiment=)", "", text) for text in with_open_mappings(overrides)]


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        key = f"{error.full_key}: " if getattr(error, "full_key", None) else ""  # type: ignore[union-attr]
        raise Refusal(key + str(error).splitlines()[0]) from error


def as_single_run(config: RunConfig) -> RunConfig:
    """Without the keys that the sweep itself reads."""
    return replace(config, sweep_metric=None, sweep_parallel="auto", race=RaceConfig())


def _apart(overrides: Sequence[str]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """What jobs have in common that differ only in a plain rate or seed, and those two as fields of `train`."""
    rest, numbers = [], dict[str, Any]()
    for text, override in zip(overrides, parse(overrides), strict=True):
        if text.startswith(("train.lr=", "train.seed=")) and type(override.value()) is NUMBERS[override.key_or_group]:
            numbers[override.key_or_group.removeprefix("train.")] = override.value()
        else:
            rest.append(text)
    return (*rest, *numbers), numbers


class Composer:
    """Composing takes most of the time of a large sweep's check, so jobs that differ in rate or seed share it."""

    def __init__(self, combinations: Sequence[Sequence[str]]) -> None:
        groups: dict[tuple[str, ...], list[Sequence[str]]] = {}
        for overrides in combinations:
            groups.setdefault(_apart(overrides)[0], []).append(overrides)
        self._shared: dict[tuple[str, ...], RunConfig] = {}
        for rest, group in groups.items():
            with suppress(Refusal):  # each job then says so itself
                # The first and the last differ in both, which shows whether another value refers to either.
                if len(group) > 2 and self._varied(first := compose(group[0]), group[-1]) == compose(group[-1]):
                    self._shared[rest] = first

    def __call__(self, overrides: Sequence[str]) -> RunConfig:
        shared = self._shared.get(_apart(overrides)[0])
        return self._varied(shared, overrides) if shared else compose(overrides)

    @staticmethod
    def _varied(config: RunConfig, overrides: Sequence[str]) -> RunConfig:
        return replace(config, train=replace(config.train, **_apart(overrides)[1]))


def valid_config(config: RunConfig) -> RunConfig:
    """Checks what needs neither the data nor the model."""
    if found := [
        text for rule, text in findings(config, Facts()) if not rule.warns and rule.name not in OF_SINGLE_RUNS
    ]:
        validate(as_single_run(config))  # which words the refusal, unless the fault is in the sweep's own keys
        raise Refusal("\n".join(found))
    return config


def without_other_jobs_keys(grid: Grid, combinations: list[list[str]]) -> list[list[str]]:
    """A key that some jobs read is left out of the others, as adapter.r is for the first of adapter=none,lora."""
    alike = [_apart(each)[0] for each in combinations]  # neither the rate nor the seed makes a key ignored
    found = {key: _ignored_keys(overrides) for key, overrides in dict(zip(alike, combinations, strict=True)).items()}
    ignored = [found[key] for key in alike]
    foreign = set.union(*ignored) - set.intersection(*ignored) - grid.swept
    kept = []
    for overrides, keys in zip(combinations, ignored, strict=True):
        below = tuple(f"{key}{separator}" for key in keys & foreign for separator in "=.")
        if left_out := [text for text in overrides if text.lstrip("+").startswith(below)]:
            log.info("%s: left out %s, which applies to other jobs only.", grid.label(overrides), " ".join(left_out))
        kept.append([text for text in overrides if text not in left_out])
    return kept


def _ignored_keys(overrides: Sequence[str]) -> set[str]:
    try:
        found = problems(compose(overrides), Facts())
    except Refusal:  # reported with the other jobs' faults
        return set()
    return {problem.ignored_key for rule, problem in found if problem.ignored_key and not rule.warns}


def hydra_settings(overrides: Sequence[str]) -> DictConfig:
    """The `hydra` section, for overrides that `compose` has accepted."""
    with _refusing():
        settings = hydra.compose("config", for_hydra(overrides), return_hydra_config=True).hydra
    OmegaConf.set_readonly(settings, False)
    launcher = settings.runtime.choices["hydra/launcher"]
    if not settings.launcher["_target_"].endswith((".BasicLauncher", ".SlurmLauncher")):
        raise Refusal(f"hydra/launcher={launcher} is not supported. Leave it out, or use hydra/launcher={SLURM}.")
    unread = {"callbacks": settings.callbacks, "job.env_set": settings.job.env_set, "job.chdir": settings.job.chdir}
    for key in (key for key, value in unread.items() if value):
        raise Refusal(f"hydra.{key} has no effect, because jobs train outside Hydra. Remove it.")
    return settings


def uses_slurm(settings: DictConfig) -> bool:
    return settings.launcher["_target_"].endswith(".SlurmLauncher")


def sweep_folder(settings: DictConfig, output_dir: str | None) -> Path:
    """`hydra.sweep.dir`, or else `output_dir`."""
    with _refusing():
        folder = None if settings.sweep.dir == AUTO else settings.sweep.dir
    if folder is not None and output_dir not in (None, folder):
        log.warning("%s is a single run's folder. The sweep's jobs go under hydra.sweep.dir.", output_dir)
    folder = folder or output_dir or unused_name(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}-sweep")
    return Path(str(folder)).expanduser().resolve()


def for_all(grid_size: int, items: Iterable[tuple[str, T]], check: Callable[[T], U]) -> list[U]:
    """Checks every labelled item, and refuses with all the bad ones, each cause once."""
    results, causes = [], dict[str, list[str]]()
    for label, item in items:
        try:
            results.append(check(item))
        except Refusal as error:
            causes.setdefault(str(error), []).append(label)
    if causes:
        count = sum(map(len, causes.values()))
        parts = ["\n".join([*(f"* {label}" for label in labels), cause]) for cause, labels in causes.items()]
        raise Refusal("\n\n".join([f"{count} of {grid_size} jobs cannot run, so none was started.", *parts]))
    return results


@dataclass(frozen=True)
class JobMaker:
    grid: Grid
    folder: Path
    settings: DictConfig
    fit: Callable[[RunConfig], RunConfig] = lambda config: config  # gives a job its share of this machine

    def make(self, overrides: Sequence[str], config: RunConfig, number: int) -> SweepJob:
        name, request = self.grid.folder_name(overrides), None
        if uses_slurm(self.settings) or self._has_own_subdir:
            settings = hydra_settings(overrides) if self._depends_on_the_job else self.settings
            with _refusing(), flag_override(settings, "struct", False):
                settings.job.num, settings.job.id, settings.sweep.dir = number, number, uninterpolated(str(self.folder))
                name = str(settings.sweep.subdir) if self._has_own_subdir else name
                launcher: Any = OmegaConf.to_container(settings.launcher, resolve=True, throw_on_missing=True)
            if uses_slurm(settings):
                if not launcher["max_num_timeout"] and "hydra.launcher.max_num_timeout" not in self.grid.axes:
                    launcher["max_num_timeout"] = MAX_TIMEOUTS
                request = make_request(config.hardware, launcher, self.folder, config.rollout.gpus)
        if request is None and config.hardware.nodes > 1:
            raise Refusal(f"A sweep on this machine cannot span {config.hardware.nodes} nodes. {MULTI_NODE_ADVICE}")
        config = resolve_paths(replace(as_single_run(self.fit(config)), output_dir=str(self.folder / name)))
        return SweepJob(self.grid.label(overrides), config, request, list(overrides))

    @property
    def _depends_on_the_job(self) -> bool:
        """Whether hydra's own settings do. Composing them again takes a third of a second."""
        refers_outside = re.search(r"\$\{(?!hydra\.)", OmegaConf.to_yaml(self.settings.launcher))
        return self._has_own_subdir or bool(refers_outside) or "experiment" in self.grid.swept

    @property
    def _has_own_subdir(self) -> bool:
        return OmegaConf.is_interpolation(self.settings.sweep, "subdir") or self.settings.sweep.subdir != AUTO
