"""Checks a sweep's jobs against the model, the data and their folders, and works out what each needs."""

import copy
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from runner.check.model_files import ModelFiles
from runner.check.resolution import Resolution
from runner.check.resolve import resolve
from runner.check.validate import KeysWithoutEffect, validate
from runner.config.migrations import keep_former_values
from runner.config.schema import RunConfig, with_values
from runner.core.errors import Refusal
from runner.core.group import Group
from runner.core.machine import GIB
from runner.engines.steps import count_steps
from runner.evaluation.provenance import sources_digest
from runner.launch.claim import check_folder, find_length_change, input_hashes
from runner.launch.conversion import check_and_convert
from runner.launch.job import JobSpec
from runner.specs.from_config import resolved_run
from runner.sweep.executor import SweepJob
from runner.sweep.folders import JobFolders
from runner.sweep.jobs import check_all
from runner.sweep.slots import Resources

log = logging.getLogger(__name__)

# Neither the rows nor the memory depend on these, so jobs that differ in them alone are resolved once.
HYPERPARAMETERS = {
    "train": ("lr", "seed", "schedule", "warmup", "decay", "weight_decay", "max_grad_norm"),
    "rl_method": ("beta", "gamma", "label_smoothing", "lr_adapter", "lr_full"),
}
PROGRESS_SECONDS = 5  # between two lines that say how many jobs have been checked


class JobChecker:
    """Resolves jobs as a single run would be resolved, and shares that work among similar jobs."""

    def __init__(
        self, folders: JobFolders, spec: JobSpec, held_out_rows_needed_by: str | None, *, planning: bool = False
    ) -> None:
        """Start with empty caches.

        `held_out_rows_needed_by` names what needs held-out rows, such as "A race", or is None if nothing does.
        With `planning`, jobs are checked for the hardware that they name, and no checkpoint is converted.
        """
        self.folders = folders
        self.spec = spec
        self.held_out_rows_needed_by = held_out_rows_needed_by
        self.planning = planning
        self.files = ModelFiles()
        self.warnings: list[str] = []
        self._resolutions: dict[str, tuple[Resolution, dict[str, str]]] = {}
        self._held_out: dict[int, list[Group]] = {}
        self._source_digests: dict[str, str] = {}

    def check(self, jobs: Sequence[SweepJob]) -> list[SweepJob]:
        """Check every job, and return copies with their folder, inputs, resources and step counts filled in.

        Refuse with a list of all the invalid jobs. Checking also fills the data cache.
        """
        shown_at = time.monotonic()
        checked = 0

        def resolve_with_progress(job: SweepJob) -> set[str]:
            """Resolve a job and return its ignored keys, and now and then log how many have been checked."""
            nonlocal shown_at, checked
            if checked and time.monotonic() - shown_at > PROGRESS_SECONDS:
                log.info("Checked %d of %d.", checked, len(jobs))
                shown_at = time.monotonic()
            checked += 1
            return self._ignored_keys(job)

        ignored = check_all([(job.label, job) for job in jobs], resolve_with_progress)
        ignored_by_all = set.intersection(*ignored)  # these stay, so that the jobs are refused for them
        jobs = [_without_keys(job, keys - ignored_by_all) for job, keys in zip(jobs, ignored, strict=True)]
        labelled = [(job.label, job) for job in jobs]
        configs = check_all(labelled, lambda job: self._resolve(job, job.config)[0].config)
        folders = self.folders.assign({job.folder.path: config for job, config in zip(jobs, configs, strict=True)})
        return check_all(labelled, lambda job: self._check_and_fill_in(job, folders[job.folder.path]))

    def check_one(self, job: SweepJob) -> SweepJob:
        """Check a job that is added after the sweep has started, and return it filled in as `check` would."""
        job = _without_keys(job, self._ignored_keys(job))
        resolution, _ = self._resolve(job, job.config)
        folders = self.folders.assign({job.folder.path: resolution.config})
        return self._check_and_fill_in(job, folders[job.folder.path])

    def resolution(self, job: SweepJob) -> Resolution:
        """Return the resolution of a job that has been checked."""
        return self._resolve(job, self._config_in_folder(job))[0]

    def _config_in_folder(self, job: SweepJob) -> RunConfig:
        """Return the job's config, with the former defaults of the run that its folder holds, if there is one."""
        config = job.config
        if stored := self.folders.stored_configs.get(job.folder.path):
            config = copy.deepcopy(config)
            keep_former_values(config, stored)
        return config

    def _ignored_keys(self, job: SweepJob) -> set[str]:
        """Resolve a job, and return the keys that have no effect with its model or data. Refuse a swept one."""
        try:
            self._resolve(job, job.config)
        except KeysWithoutEffect as refusal:
            if refusal.keys.intersection(self.folders.swept):
                raise
            return refusal.keys
        return set()

    def _resolve(self, job: SweepJob, config: RunConfig) -> tuple[Resolution, dict[str, str]]:
        """Resolve `config`, and return the resolution and the fingerprints of its inputs.

        Jobs that differ only in `HYPERPARAMETERS` share one cached resolution.
        """
        key = repr([_with_hyperparameters(config, None), config.rl_method.uses_reference])
        if key not in self._resolutions:
            unplaced = replace(config, output_dir=None)
            if self.planning:
                resolution = resolve(unplaced, launching=False, files=self.files)
            else:
                resolution = check_and_convert(unplaced, launching=job.request is None, files=self.files)
            self._check_data(resolution)
            self._resolutions[key] = resolution, input_hashes(resolution)

        resolution, inputs = self._resolutions[key]
        resolved = _with_hyperparameters(resolution.config, config)
        resolved.train.lr = resolved.learning_rate
        return replace(resolution, run=resolved_run(resolved)), inputs

    def _check_data(self, resolution: Resolution) -> None:
        """Refuse data that lacks the held-out rows that are needed, or that has changed since it was first read."""
        if resolution.data is None:
            return
        if self.held_out_rows_needed_by and not (len(resolution.data.eval) or self._held_out_rows(resolution)):
            raise Refusal(
                f"{self.held_out_rows_needed_by} needs held-out rows. "
                "Set data.eval_fraction above 0, or data.eval_path."
            )
        data = resolution.config.data
        digest = sources_digest(resolution.run.data.all_sources)
        first_digest = self._source_digests.setdefault(repr([data.sources, data.eval_source, data.streaming]), digest)
        if digest != first_digest:
            raise Refusal("The data has changed since the sweep's other jobs were checked. Repeat the command.")

    def _held_out_rows(self, resolution: Resolution) -> list[Group]:
        """Return the rows that a job is scored on. Its method may have no use for some, such as a lone thumb."""
        assert resolution.data is not None
        from runner.data.prepare import held_out
        from runner.rendering.tokenizer import load_tokenizer

        key = id(resolution.data)  # `_resolutions` keeps it alive
        if key not in self._held_out:
            tokenizer = load_tokenizer(resolution.run.policy.vocabulary.tokenizer)
            self._held_out[key] = held_out(resolution.run.data, tokenizer)
        return self._held_out[key]

    def _rows_per_prompt(self, resolution: Resolution) -> float | None:
        """Estimate how many of the method's rows a prompt gives, or return None if the data has no lists of answers."""
        assert resolution.data is not None
        groups = self._held_out_rows(resolution)
        if not any(group.pairs is not None for group in groups):
            return None
        return max(len(resolution.data.eval), 1) / len(groups)

    def _check_and_fill_in(self, job: SweepJob, folder: Path) -> SweepJob:
        """Check a job against its folder, and return it with that folder, its inputs, resources and length."""
        job = replace(job, config=replace(job.config, output_dir=str(folder)))
        config = self._config_in_folder(job)
        resolution, inputs = self._resolve(job, config)
        self.warnings += (
            validate(resolution.config, resolution.facts) + resolution.warnings + check_folder(job.folder, resolution)
        )

        job = replace(job, spec=replace(self.spec, inputs=inputs), resources=_required_resources(resolution))
        data = resolution.data
        if data is None:
            return job
        epoch_steps = data.steps_per_epoch
        if epoch_steps is not None:
            epoch_steps *= config.rl_method.updates_per_batch
        steps = count_steps(resolution.run.steps, data)
        job = replace(job, length_change=find_length_change(job.folder, resolution))
        if self.held_out_rows_needed_by:
            job = replace(job, rows_per_prompt=self._rows_per_prompt(resolution))
        return replace(job, steps=steps, epoch_steps=epoch_steps, data_notes=data.notes)


def _without_keys(job: SweepJob, keys: set[str]) -> SweepJob:
    """Return the job with these keys at their defaults, and log that they were left out."""
    if not keys:
        return job
    log.info("%s: left out %s, which applies to other jobs only.", job.label, " ".join(sorted(keys)))
    defaults = {}
    for key in keys:
        section, _, name = key.rpartition(".")
        defaults[key] = getattr(type(attrgetter(section)(job.config))(), name)
    return replace(job, config=with_values(job.config, defaults))


def _with_hyperparameters(config: RunConfig, source: RunConfig | None) -> RunConfig:
    """Return a copy of `config` with the `HYPERPARAMETERS` and `output_dir` of `source`, or with those set to None."""
    sections = {}
    for section_name, names in HYPERPARAMETERS.items():
        section = getattr(config, section_name)
        values = dict.fromkeys(name for name in names if hasattr(section, name))
        if source is not None:
            values = {name: getattr(getattr(source, section_name), name) for name in values}
        sections[section_name] = replace(section, **values)
    output_dir = source.output_dir if source else None
    return replace(config, **sections, output_dir=output_dir)


def _required_resources(resolution: Resolution) -> Resources:
    """Return the GPUs, cores and memory that a job needs. A CPU job without a memory estimate needs all memory."""
    hardware = resolution.config.hardware
    processes = hardware.processes or 1
    if hardware.device == "cuda":
        return Resources(gpus=processes + resolution.config.rollout.gpus, processes=processes)
    memory_gib = math.inf
    if resolution.memory:
        memory_gib = resolution.memory.estimate.total * processes / GIB
    return Resources(processes=processes, cores=hardware.cpus or processes, memory_gib=memory_gib)
