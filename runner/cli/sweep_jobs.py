"""Turns each combination of a sweep into a validated job, with its folder and its SLURM request."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from runner.cli.compose import compose, with_open_mappings
from runner.cli.grid import Grid
from runner.config.rules.base import Facts
from runner.config.schema import RunConfig
from runner.config.validate import problems, validate
from runner.errors import Refusal
from runner.launch.claim import check_folder
from runner.launch.jobs import SweepJob
from runner.launch.nodes import MULTI_NODE_ADVICE
from runner.launch.preflight import preflight
from runner.launch.run import unused_name
from runner.launch.slurm_request import make_request
from runner.runs.paths import resolve_paths

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")

AUTO = "auto"  # conf/config.yaml's value for hydra.sweep.dir and .subdir
SLURM = "submitit_slurm"
# The launcher's own default of 0 would end a job at its first time limit.
MAX_TIMEOUTS = 20


def for_hydra(overrides: Sequence[str]) -> list[str]:
    return [re.sub(r"^\+(?=experiment=)", "", text) for text in with_open_mappings(overrides)]


def literal(text: str) -> str:
    """`text` as a value that OmegaConf does not interpolate."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        key = f"{error.full_key}: " if getattr(error, "full_key", None) else ""  # type: ignore[union-attr]
        raise Refusal(key + str(error).splitlines()[0]) from error


def valid_config(overrides: Sequence[str]) -> RunConfig:
    """Checks what needs neither the data nor the model."""
    config = compose(overrides)
    validate(replace(config, sweep_metric=None))
    return config


def without_other_jobs_keys(grid: Grid, combinations: list[list[str]]) -> list[list[str]]:
    """A key that some jobs read is left out of the others, as adapter.r is for the first of adapter=none,lora."""
    ignored = [_ignored_keys(overrides) for overrides in combinations]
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

    def make(self, overrides: Sequence[str], config: RunConfig, number: int) -> SweepJob:
        name, request = self.grid.folder_name(overrides), None
        if uses_slurm(self.settings) or self._has_own_subdir:
            settings = hydra_settings(overrides)  # its values may refer to the job's
            with _refusing(), flag_override(settings, "struct", False):
                settings.job.num, settings.job.id, settings.sweep.dir = number, number, literal(str(self.folder))
                name = str(settings.sweep.subdir) if self._has_own_subdir else name
                launcher: Any = OmegaConf.to_container(settings.launcher, resolve=True, throw_on_missing=True)
            if uses_slurm(settings):
                if not launcher["max_num_timeout"] and "hydra.launcher.max_num_timeout" not in self.grid.axes:
                    launcher["max_num_timeout"] = MAX_TIMEOUTS
                request = make_request(config.hardware, launcher, self.folder)
        if request is None and config.hardware.nodes > 1:
            raise Refusal(f"A sweep on this machine cannot span {config.hardware.nodes} nodes. {MULTI_NODE_ADVICE}")
        config = resolve_paths(replace(config, output_dir=str(self.folder / name), sweep_metric=None))
        return SweepJob(self.grid.label(overrides), config, request)

    @property
    def _has_own_subdir(self) -> bool:
        return OmegaConf.is_interpolation(self.settings.sweep, "subdir") or self.settings.sweep.subdir != AUTO


def check_deeply(job: SweepJob, *, needs_evaluation: bool) -> list[str]:
    """Against the model, the data and the job's folder. It fills the data cache too. Returns warnings."""
    checked = preflight(job.config, launching=job.request is None)
    if needs_evaluation and checked.data is not None and not len(checked.data.eval):
        raise Refusal("sweep_metric needs held-out rows. Set data.eval_fraction above 0, or data.eval_path.")
    return checked.warnings + check_folder(job.folder, checked)
