"""Checks a sweep's jobs against the model, the data and their folders, and settles what each needs."""

import copy
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.check.model_files import ModelFiles
from runner.check.resolution import Resolution
from runner.check.validate import validate
from runner.config.migrations import keep_former_values
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.machine import GIB
from runner.engines.steps import count_steps
from runner.evaluation.provenance import sources_digest
from runner.launch.claim import check_folder, inputs_of
from runner.launch.conversion import check_and_convert
from runner.launch.job import JobSpec
from runner.specs.from_config import resolved_run
from runner.sweep.identity import Folders
from runner.sweep.jobs import for_all
from runner.sweep.launcher import SweepJob
from runner.sweep.slots import Needs

log = logging.getLogger(__name__)

# Neither the rows nor the memory depend on these, so jobs that differ in them alone are resolved once.
LIGHT_KEYS = {
    "train": ("lr", "seed", "schedule", "warmup", "weight_decay", "max_grad_norm"),
    "rl_method": ("beta", "gamma", "label_smoothing", "lr_adapter", "lr_full"),
}
PROGRESS_SECONDS = 5


def _with_light_keys(config: RunConfig, source: RunConfig | None) -> RunConfig:
    """A copy that has those of `source`, or none."""
    sections = {}
    for section, names in LIGHT_KEYS.items():
        own = getattr(config, section)
        values = {name: source and getattr(getattr(source, section), name) for name in names if hasattr(own, name)}
        sections[section] = replace(own, **values)
    return replace(config, **sections, output_dir=source.output_dir if source else None)


class Checker:
    def __init__(self, folders: Folders, terms: JobSpec, needs_evaluation: str | None) -> None:
        """`needs_evaluation` names what cannot do without held-out rows."""
        self.folders, self.terms, self.needs_evaluation = folders, terms, needs_evaluation
        self.warnings: list[str] = []
        self._checked: dict[str, tuple[Resolution, dict[str, str]]] = {}
        self._sources: dict[str, str] = {}
        self._files = ModelFiles()

    def check(self, jobs: Sequence[SweepJob]) -> list[SweepJob]:
        """The jobs, each in the folder that holds its run if one does. It fills the data cache too."""
        shown_at, count = time.monotonic(), 0

        def examine(job: SweepJob) -> RunConfig:
            nonlocal shown_at, count
            if (count := count + 1) > 1 and time.monotonic() - shown_at > PROGRESS_SECONDS:
                log.info("Checked %d of %d.", count - 1, len(jobs))
                shown_at = time.monotonic()
            return self._resolve(job, job.config)[0].config

        configs = for_all(len(jobs), ((job.label, job) for job in jobs), examine)
        places = self.folders.assign({job.folder.path: config for job, config in zip(jobs, configs, strict=True)})
        return for_all(len(jobs), ((job.label, job) for job in jobs), lambda job: self._settle(job, places))

    def check_one(self, job: SweepJob) -> SweepJob:
        """For a job that joins later."""
        return self._settle(job, self.folders.assign({job.folder.path: self._resolve(job, job.config)[0].config}))

    def _resolve(self, job: SweepJob, config: RunConfig) -> tuple[Resolution, dict[str, str]]:
        key = repr([_with_light_keys(config, None), config.rl_method.uses_reference])
        if key not in self._checked:
            resolution = check_and_convert(
                replace(config, output_dir=None), launching=job.request is None, files=self._files
            )
            self._check_data(resolution)
            self._checked[key] = resolution, inputs_of(resolution)
        resolution, inputs = self._checked[key]
        resolved = _with_light_keys(resolution.config, config)
        resolved.train.lr = resolved.learning_rate
        return replace(resolution, run=resolved_run(resolved)), inputs

    def _check_data(self, resolution: Resolution) -> None:
        if resolution.data is None:
            return
        if self.needs_evaluation and not len(resolution.data.eval):
            raise Refusal(
                f"{self.needs_evaluation} needs held-out rows. Set data.eval_fraction above 0, or data.eval_path."
            )
        data = resolution.config.data
        found = sources_digest(resolution.run.data.all_sources)
        if self._sources.setdefault(repr([data.sources, data.eval_source, data.streaming]), found) != found:
            raise Refusal("The data has changed since the sweep's other jobs were checked. Repeat the command.")

    def _settle(self, job: SweepJob, places: dict[Path, Path]) -> SweepJob:
        job = replace(job, config=replace(job.config, output_dir=str(places[job.folder.path])))
        config = job.config
        if earlier := self.folders.earlier.get(job.folder.path):
            keep_former_values(config := copy.deepcopy(config), earlier)
        resolution, inputs = self._resolve(job, config)
        self.warnings += (
            validate(resolution.config, resolution.facts) + resolution.warnings + check_folder(job.folder, resolution)
        )
        job = replace(job, terms=replace(self.terms, inputs=inputs), needs=_needs(resolution))
        if (data := resolution.data) is None:
            return job
        epoch_steps = data.steps_per_epoch and data.steps_per_epoch * config.rl_method.updates_per_batch
        return replace(
            job, steps=count_steps(resolution.run.steps, data), epoch_steps=epoch_steps, data_notes=data.notes
        )


def _needs(resolution: Resolution) -> Needs:
    hardware = resolution.config.hardware
    processes = hardware.processes or 1
    if hardware.device == "cuda":
        return Needs(processes + resolution.config.rollout.gpus, processes)
    memory_gib = resolution.memory.estimate.total * processes / GIB if resolution.memory else float("inf")
    return Needs(0, processes, hardware.cpus or processes, memory_gib)
