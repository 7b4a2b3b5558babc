"""Tells when a run's steps are too small to keep its GPUs busy, and finds the overrides with which they would be."""

import copy
import math
from dataclasses import replace
from pathlib import Path

from runner.check.model_files import ModelFiles
from runner.check.resolution import Resolution
from runner.check.resolve import resolve
from runner.check.step_time import StepTime, step_time
from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.overrides import override
from runner.runs.folder import RunFolder

MAX_TRIALS = 8
MAX_BATCH_SIZE = 8192  # a trial reads a whole batch, and nobody would train with larger ones

Changes = dict[str, int | None]  # values by key


def small_step_notice(given: RunConfig, resolution: Resolution, files: ModelFiles) -> str | None:
    """Return a notice if the GPUs will wait for the host or some will have no rows, and otherwise None.

    `given` is the config that `resolution` was resolved from.
    """
    step = _step_time(resolution)
    if step is None or not (step.is_host_bound or step.idle_processes):
        return None

    sentences = ["A step is too small to keep the GPUs busy."]
    if step.idle_processes:
        processes = resolution.config.hardware.data_parallel_size
        sentences.append(f"It leaves {step.idle_processes} of the {processes} processes without rows.")
    if step.is_host_bound:
        subject = "A GPU"
        if resolution.data is None:
            subject = "Even if rows are as long as data.max_length, a GPU"
        sentences.append(
            f"{subject} needs about {_milliseconds(step.device_seconds)} for its {step.tokens:,.0f} tokens, "
            f"and the host {_milliseconds(step.host_seconds)} to launch their {round(step.launches, -2):,.0f} kernels."
        )
    sentences.append(_advice(given, resolution, step, files))
    return " ".join(sentences)


def _milliseconds(seconds: float) -> str:
    """Format a duration in whole milliseconds, rounded up."""
    return f"{math.ceil(1000 * seconds):,} ms"


def _step_time(resolution: Resolution) -> StepTime | None:
    """Return the time of a step on GPUs, or None on a CPU and where the model's sizes or the GPU are not known."""
    if resolution.memory is None or resolution.config.hardware.device != "cuda":
        return None
    return step_time(resolution.config, resolution.memory.shape, resolution.data)


def _advice(given: RunConfig, resolution: Resolution, step: StepTime, files: ModelFiles) -> str:
    """Return a sentence with overrides that end the notice, or with the reason why there are none.

    Each trial is resolved in full, since a larger step changes the `auto` sizes and may not fit.
    """
    changes: Changes = {}
    trial = resolution
    seconds_per_token = step.seconds / step.tokens
    for _ in range(MAX_TRIALS):
        larger = _larger_step(trial, step)
        if not larger and trial.config.train.batch_size >= MAX_BATCH_SIZE:
            return f"No batch of up to {MAX_BATCH_SIZE:,} rows would keep them busy."
        if not larger:
            return "No batch size would help, because the data has too few rows."
        changes |= larger
        try:
            trial = resolve(_with_changes(given, changes), launching=False, files=files)
        except Refusal:
            break
        found = _step_time(trial)
        if found is None or (trial.memory and 0 < trial.memory.available < trial.memory.estimate.total):
            break
        step = found
        if step.is_host_bound or step.idle_processes:
            continue
        if step.seconds / step.tokens > seconds_per_token:  # it fits only by recomputing more than it gains
            break
        return _recommendation(given, changes)
    return "A step that would keep them busy does not fit this hardware."


def _larger_step(resolution: Resolution, step: StepTime) -> Changes:
    """Return changes that give each pass more tokens. They are empty if one pass has all the rows that it can."""
    config = resolution.config
    shortfall = step.host_seconds / step.device_seconds
    factor = 2 ** max(math.ceil(math.log2(shortfall)), 1)
    if step.passes > 1 and step.is_host_bound:
        if config.engine.micro_batch:
            return {"engine.micro_batch": config.engine.micro_batch * factor}
        if isinstance(config.train.pack_tokens, int):
            wanted = max(step.tokens / step.passes * shortfall, config.train.pack_tokens + 1)
            return {"train.pack_tokens": 2 ** math.ceil(math.log2(wanted))}

    most_rows = MAX_BATCH_SIZE
    if resolution.data and resolution.data.train_rows:
        most_rows = min(most_rows, resolution.data.train_rows)
    if config.train.batch_size >= most_rows:
        return {}
    processes = config.hardware.data_parallel_size  # TRL's batches have to divide among them
    batch_size = min(config.train.batch_size * factor, math.ceil(most_rows / processes) * processes)
    if config.train.batch_tokens:  # which would replace the batch size
        return {"train.batch_size": batch_size, "train.batch_tokens": None}
    return {"train.batch_size": batch_size}


def _with_changes(config: RunConfig, changes: Changes) -> RunConfig:
    """Return a copy of the config with these values in its keys."""
    config = copy.copy(config)
    for key, value in changes.items():
        section, name = key.split(".")
        setattr(config, section, replace(getattr(config, section), **{name: value}))
    return config


def _recommendation(given: RunConfig, changes: Changes) -> str:
    """Return the sentences that recommend these changes, which end with the overrides."""
    overrides = " ".join(override(key, value) for key, value in changes.items())
    if "train.batch_size" not in changes:
        return f"This would keep them busy: {overrides}"
    where = ""
    if given.output_dir and RunFolder(Path(given.output_dir)).has_trained:
        where = " in a new output_dir"
    return f"This would keep them busy{where}, with fewer updates in an epoch: {overrides}"
