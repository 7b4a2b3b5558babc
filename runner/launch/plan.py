"""`plan`: validates and describes a run without training."""

import logging
import math
import shlex
from dataclasses import is_dataclass

from runner.check.model_files import ModelFiles
from runner.check.resolution import RefusedAfterEstimate, Resolution
from runner.check.resolve import resolve
from runner.config.credentials import without_secrets
from runner.config.schema import RunConfig
from runner.config.storage import to_display_yaml, walk
from runner.core.console import logging_to
from runner.core.json_values import as_list
from runner.core.machine import GIB
from runner.engines.steps import count_steps
from runner.launch.claim import describe_folder
from runner.launch.torchrun import worker_command
from runner.methods.online import OnlineMethod
from runner.runs.folder import RunFolder
from runner.specs.run import ResolvedRun

log = logging.getLogger(__name__)


def plan(config: RunConfig, *, brief: bool = False, every_key: bool = False) -> Resolution:
    """Resolve a run, print its plan, and return the `Resolution`.

    With `brief`, print only the memory, steps, time and warnings. With `every_key`, print the whole config too.
    """
    files = ModelFiles()
    with logging_to():
        try:
            resolution = resolve(config, launching=False, files=files)
        except RefusedAfterEstimate as refusal:  # a refusal for lack of memory is easier to act on beside the estimate
            _show_findings(refusal.resolution, brief)
            raise
        folder_notes = describe_folder(RunFolder(resolution.run.output_dir), resolution)
        if resolution.data:
            log.info("The run is valid.")
        else:
            log.info("The run is valid, as far as it could be checked here.")
        for note in folder_notes:
            log.info("%s", note)
        _show_findings(resolution, brief, _small_step_notice(config, resolution, files))
        if not brief:
            _show_launch(resolution.run)
            _show_config(resolution.config, every_key)
    return resolution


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
        _show_details(resolution)


def _show_peak_memory(resolution: Resolution) -> None:
    """Show the estimated peak memory, and whether it fits."""
    hardware = resolution.config.hardware
    memory = resolution.memory
    if memory is None:
        log.info("Memory: not estimated, because the model's sizes are not known here.")
        return

    total = memory.estimate.total
    if not memory.available:
        verdict = "The memory of this hardware is not known; set hardware.memory_gib"
    elif total <= memory.available:
        verdict = f"It fits in the {memory.available / GIB:.1f} GiB of hardware={hardware.name}"
    elif memory.estimate.least <= memory.available:
        verdict = f"It may not fit in the {memory.available / GIB:.1f} GiB of hardware={hardware.name}"
    else:
        verdict = f"It does not fit in the {memory.available / GIB:.1f} GiB of hardware={hardware.name}"
    caveat = ""
    if hardware.device == "cuda":
        caveat = ", unmeasured: this estimate has never been compared with a GPU"
    log.info("Peak memory: %.2f GiB (%.0f MiB)%s. %s.", total / GIB, total / 2**20, caveat, verdict)
    if memory.estimate.assumption:
        log.info("%s", memory.estimate.assumption)


def _show_host_memory(resolution: Resolution) -> None:
    """Show the estimated host memory of a GPU run's node, and whether it fits."""
    memory = resolution.memory
    if memory is None or memory.host is None:
        return
    limit = memory.host_limit
    owner = f"hardware={resolution.config.hardware.name}"
    if limit.present < limit.requested:
        owner = "this machine"
    if math.isinf(limit.available):
        verdict = "What a node has is not known; set hardware.host_memory_gib"
    elif memory.host.total <= limit.available:
        verdict = f"That is within the {limit.available / GIB:.0f} GiB of {owner}"
    else:
        verdict = f"That is more than the {limit.available / GIB:.0f} GiB of {owner}"
    log.info("Host memory: %.1f GiB a node, without mapped files. %s.", memory.host.total / GIB, verdict)


def _show_steps_and_time(resolution: Resolution) -> None:
    """Show the run's steps, epochs and tokens, and an estimate of its time."""
    from runner.check.step_time import step_time

    config = resolution.config
    data = resolution.data
    method = config.rl_method
    if data is None:
        return
    steps = count_steps(resolution.run.steps, data)
    if not (data.train_tokens and data.train_rows and data.steps_per_epoch):
        log.info(
            "Steps: %s, of %d rows each. A stream's tokens, and so its time, are not known.",
            f"{steps:,}",
            config.train.batch_size,
        )
        return

    epochs = steps / method.updates_per_batch / data.steps_per_epoch
    tokens = f"about {epochs * data.train_tokens:,.0f}"
    time_caveat = ""
    if isinstance(method, OnlineMethod):
        tokens += ", and the sampled ones"
        time_caveat = ", with completions at full length and without the time to sample them"
    log.info(
        "Steps: %s, of %d rows each. Epochs: %.3g. Tokens: %s.", f"{steps:,}", config.train.batch_size, epochs, tokens
    )
    if resolution.memory is None:
        return

    cached = 1 - 1 / max(epochs, 1)  # the reference's log-probs are computed once for each row, or for each rollout
    if isinstance(method, OnlineMethod):
        cached = 1 - 1 / method.updates_per_batch
    step = step_time(config, resolution.memory.shape, data, cached, resolution.memory.images)
    if step is None:
        log.info("Time: not estimated, because this GPU's speed is not known. Name one in hardware.gpu.")
        return
    # The device's time follows the tokens, of which the first steps may have more or fewer than the others.
    device_seconds = step.device_seconds * steps * data.train_tokens / data.steps_per_epoch / step.data_tokens
    seconds = device_seconds + steps * (step.seconds - step.device_seconds)
    log.info("Time: roughly %s of training%s. This is an estimate.", _format_duration(seconds), time_caveat)


def _show_images(resolution: Resolution) -> None:
    """Show the run's images and their tokens, what the tower costs for each, and how often it runs."""
    if resolution.memory is None or resolution.memory.images is None:
        return
    config = resolution.config
    images = resolution.memory.images
    summary = images.summary
    log.info(
        "Images: %s%s, of %.0f tokens on average and %d at most. The tower takes %s GFLOP for one.",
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


def _format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, depending on its length."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _show_details(resolution: Resolution) -> None:
    """Show the notes on the data, the parameters, the layout and the parts of the memory estimate."""
    from runner.check.memory.estimate import trained_parameters

    config = resolution.config
    memory = resolution.memory
    log.info("")
    if resolution.data:
        for note in resolution.data.notes:
            log.info("%s", note)
    if memory is None:
        return

    source = ""
    if resolution.facts.model is None:
        source = " (from the sizes kept for this preset)"
    trained = trained_parameters(config, memory.shape)
    if memory.tower is not None:
        source = f", and {memory.tower.parameters:,} in the vision tower{source}"
    log.info("Parameters: %s%s; %s are trained.", f"{memory.shape.parameters:,}", source, f"{trained:,}")
    if config.engine.name == "packed":
        from runner.scoring.miniature import expected_layout

        options = {"scalar_head": config.rl_method.scalar_head, "own_code": config.model.trust_remote_code}
        log.info(
            "Layout: %s.", expected_layout(memory.shape.settings, **options) or "not known before the weights load"
        )

    unit = "GPU" if config.hardware.device == "cuda" else "process"
    assumed = ""
    if not resolution.data:
        assumed = ", if rows are as long as data.max_length"
    log.info("Memory per %s, in GiB, at %s tokens a pass%s:", unit, f"{memory.estimate.tokens:,}", assumed)
    for name, size in memory.estimate.parts.items():
        log.info("  %-20s %7.2f", name, size / GIB)
    if memory.host is not None:
        log.info("Host memory per node, in GiB. Loading, a checkpoint and the final weights take turns:")
        for name, size in memory.host.parts.items():
            log.info("  %-20s %7.2f", name, size / GIB)


def _show_config(config: RunConfig, every_key: bool) -> None:
    """Show the keys that differ from their defaults, or with `every_key` the whole config."""
    if every_key:
        log.info("\n%s", to_display_yaml(config))
        return
    defaults = {key: value for key, _, value in walk(RunConfig(rl_method=type(config.rl_method)()))}
    log.info("\n%s, with these keys off their defaults (--all prints every key):", config.rl_method.name)
    for key, _, value in walk(config):
        has_keys_below = any(map(is_dataclass, as_list(value)))
        if not has_keys_below and value != defaults.get(key):
            log.info("  %s: %s", key, without_secrets(value, key))


def _show_launch(run: ResolvedRun) -> None:
    """Show the torchrun command that would start the run's workers."""
    if run.hardware.world_size == 1:
        log.info("Launch: in one process, without torchrun.")
    else:
        arguments = worker_command(run.hardware, RunFolder(run.output_dir))[3:]
        log.info("Launch, on each node: %s", shlex.join(["torchrun", *arguments]))
