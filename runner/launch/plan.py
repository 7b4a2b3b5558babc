"""`plan`: validates a run without training, and prints whether it fits and how long it will take."""

import logging
import math
from dataclasses import replace

from runner.check.model_files import ModelFiles
from runner.check.resolution import RefusedAfterEstimate, Resolution
from runner.check.resolve import resolve
from runner.config.schema import RunConfig
from runner.config.sections.hardware import HardwareConfig
from runner.core.console import logging_to
from runner.core.machine import GIB
from runner.engines.steps import count_steps
from runner.launch.claim import describe_folder
from runner.launch.memory_limits import describe_limits, has_limits_for, limits_in_force, within_limits
from runner.launch.plan_details import show_config, show_details, show_launch
from runner.methods.online import OnlineMethod
from runner.runs.folder import RunFolder

log = logging.getLogger(__name__)


def plan(config: RunConfig, *, brief: bool = False, every_key: bool = False) -> Resolution:
    """Resolve a run, print its plan, and return the `Resolution`. The options are those of `show_plan`."""
    files = ModelFiles()
    with logging_to():
        try:
            resolution = _within_learned_limits(resolve(config, launching=False, files=files), files)
        except RefusedAfterEstimate as refusal:  # a refusal for lack of memory is easier to act on beside the estimate
            _show_findings(refusal.resolution, brief)
            raise
        for note in describe_folder(RunFolder(resolution.run.output_dir), resolution):
            log.info("%s", note)
        show_plan(config, resolution, files, brief=brief, every_key=every_key)
    return resolution


def _within_learned_limits(resolution: Resolution, files: ModelFiles) -> Resolution:
    """Return the resolution with the smaller sizes that the run is held to, if it has run out of memory before."""
    config = resolution.config
    folder = RunFolder(resolution.run.output_dir)
    if not has_limits_for(folder, config) or not (limits := limits_in_force(config, folder)):
        return resolution
    limited = resolve(within_limits(config, limits), launching=False, files=files)
    return replace(limited, warnings=[*limited.warnings, describe_limits(limits, folder)])


def show_plan(config: RunConfig, resolution: Resolution, files: ModelFiles, *, brief: bool, every_key: bool) -> None:
    """Print the plan of the valid run that `config` has resolved to.

    With `brief`, print only the memory, steps, time and warnings. With `every_key`, print the whole config too.
    """
    if resolution.data:
        log.info("The run is valid.")
    else:
        log.info("The run is valid, as far as it could be checked here.")
    _show_findings(resolution, brief, _small_step_notice(config, resolution, files))
    if not brief:
        show_launch(resolution.run)
        show_config(config, resolution.config, every_key=every_key)


def training_seconds(resolution: Resolution) -> float | None:
    """Estimate the time of all of a run's steps, without loading, evaluation and sampling.

    Return None if the amount of data, the model's sizes or the GPU's speed is not known.
    """
    from runner.check.step_time import step_time

    method = resolution.config.rl_method
    data = resolution.data
    if resolution.memory is None or data is None or not (data.train_tokens and data.steps_per_epoch):
        return None
    steps = count_steps(resolution.run.steps, data)
    epochs = steps / method.updates_per_batch / data.steps_per_epoch
    cached = 1 - 1 / max(epochs, 1)  # the reference's log-probs are computed once for each row, or for each rollout
    if isinstance(method, OnlineMethod):
        cached = 1 - 1 / method.updates_per_batch
    step = step_time(resolution.config, resolution.memory.shape, data, cached, resolution.memory.images)
    if step is None:
        return None
    # The device's time follows the tokens, of which the first steps may have more or fewer than the others.
    device_seconds = step.device_seconds * steps * data.train_tokens / data.steps_per_epoch / step.data_tokens
    return device_seconds + steps * (step.seconds - step.device_seconds)


def rough_duration(seconds: float) -> str:
    """Format an estimated duration in whole seconds, whole minutes or hours, depending on its length."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _small_step_notice(config: RunConfig, resolution: Resolution, files: ModelFiles) -> str | None:
    """Return the notice that a step is too small for the GPUs, or None. Its module imports torch, so not at the top."""
    from runner.check.busy_gpus import small_step_notice

    return small_step_notice(config, resolution, files)


def _show_findings(resolution: Resolution, brief: bool, notice: str | None = None) -> None:
    """Show the peak memory, the amount of work with its `notice`, the warnings, and unless `brief` the details."""
    _show_peak_memory(resolution)
    _show_host_memory(resolution)
    _show_steps_and_time(resolution)
    _show_images(resolution)
    if notice:
        log.info("%s", notice)
    for warning in resolution.warnings:
        log.warning("%s", warning)
    if not brief:
        show_details(resolution)


def _hardware_name(hardware: HardwareConfig) -> str:
    """Return how the plan refers to the run's hardware."""
    if hardware.name == "auto" and hardware.memory_gib is None and hardware.host_memory_gib is None:
        return "this machine"
    return f"hardware={hardware.name}"


def _show_peak_memory(resolution: Resolution) -> None:
    """Show the estimated peak memory, and whether it fits."""
    hardware = resolution.config.hardware
    memory = resolution.memory
    if memory is None:
        log.info("Memory: not estimated, because the model's sizes are not known here.")
        return

    total = memory.estimate.total
    room = f"the {memory.available / GIB:.1f} GiB of {_hardware_name(hardware)}"
    if not memory.available:
        verdict = "The memory of this hardware is not known; set hardware.memory_gib"
    elif total <= memory.available:
        verdict = f"It fits in {room}"
    elif memory.estimate.least <= memory.available:
        verdict = f"It may not fit in {room}"
    else:
        verdict = f"It does not fit in {room}"
    unit = ""
    if hardware.device == "cuda":
        unit = " on each GPU"
    elif hardware.world_size > 1:
        unit = " in each process"
    log.info("Peak memory: %.2f GiB (%.0f MiB)%s. %s.", total / GIB, total / 2**20, unit, verdict)
    if hardware.device == "cuda":
        log.info("The figures for GPUs are unmeasured: these estimates have never been compared with a GPU.")
    if memory.estimate.assumption:
        log.info("%s", memory.estimate.assumption)


def _show_host_memory(resolution: Resolution) -> None:
    """Show the estimated host memory of a GPU run's node, and whether it fits."""
    memory = resolution.memory
    if memory is None or memory.host is None:
        return
    limit = memory.host_limit
    owner = _hardware_name(resolution.config.hardware)
    if limit.present < limit.requested:
        owner = "this machine"
    if math.isinf(limit.available):
        verdict = "The RAM of a node is not known; set hardware.host_memory_gib"
    elif memory.host.total <= limit.available:
        verdict = f"That is within the {limit.available / GIB:.0f} GiB of {owner}"
    else:
        verdict = f"That is more than the {limit.available / GIB:.0f} GiB of {owner}"
    log.info(
        "Host memory: %.1f GiB of RAM on each node, without memory-mapped files. %s.", memory.host.total / GIB, verdict
    )


def _show_steps_and_time(resolution: Resolution) -> None:
    """Show the run's steps, epochs and tokens, and an estimate of its time."""
    config = resolution.config
    data = resolution.data
    method = config.rl_method
    if data is None:
        log.info("Steps and time: not estimated, because the data was not read.")
        return
    steps = count_steps(resolution.run.steps, data)
    if not (data.train_tokens and data.train_rows and data.steps_per_epoch):
        log.info(
            "Steps: %s, of %d rows each. The tokens and the time are not known, because the data is streamed.",
            f"{steps:,}",
            config.train.batch_size,
        )
        return

    epochs = steps / method.updates_per_batch / data.steps_per_epoch
    tokens = f"about {epochs * data.train_tokens:,.0f}"
    time_caveat = ""
    if isinstance(method, OnlineMethod):
        tokens += ", plus the sampled completions"
        time_caveat = ", with completions at full length and without the time to sample them"
    rows = min(config.train.batch_size, data.train_rows)  # a step does not reach into the next epoch
    log.info("Steps: %s, of %d rows each. Epochs: %.3g. Tokens: %s.", f"{steps:,}", rows, epochs, tokens)
    if resolution.memory is None:
        return

    seconds = training_seconds(resolution)
    if seconds is None:
        log.info("Time: not estimated, because this GPU's speed is not known. Name one in hardware.gpu.")
        return
    log.info("Time: roughly %s of training%s. This is an estimate.", rough_duration(seconds), time_caveat)


def _show_images(resolution: Resolution) -> None:
    """Show the run's images and their tokens, what the tower costs for each, and how often it runs."""
    if resolution.memory is None or resolution.memory.images is None:
        return
    config = resolution.config
    images = resolution.memory.images
    summary = images.summary
    log.info(
        "Images: %s%s, of %.0f tokens on average and %d at most. The vision tower takes %s GFLOP for one.",
        f"{summary.distinct:,}",
        " in the stream's first rows" if images.is_stream else "",
        images.mean.tokens,
        images.largest.tokens,
        f"{images.tower.forward_flops(images.mean) / 1e9:,.1f}",
    )
    if images.repeats_for_each_answer(config):
        log.info("The tower runs again for each answer, in the policy and in any reference, in every epoch.")
    elif config.adapter.vision:
        log.info("The tower is trained, so it runs for each prompt in every epoch.")
    else:
        log.info("The tower is frozen, so it runs once for each image that the cache does not have.")
    if features := images.feature_bytes(config):
        from runner.models.vision.cache import DISK_BYTES

        limit = ""
        if features > DISK_BYTES:
            limit = f" It holds {DISK_BYTES / GIB:.0f} GiB at most, and the others are computed in every epoch."
        log.info("The features of these images take %s MiB in the cache on disk.%s", f"{features / 2**20:,.1f}", limit)
