"""`plan`: validates and describes a run without training."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.schema import RunConfig
from runner.config.storage import to_yaml
from runner.config.validate import validate
from runner.launch.preflight import Checked, examine
from runner.launch.run import default_output_dir
from runner.launch.torchrun import worker_command
from runner.runs.console import logging_to
from runner.runs.folder import RunFolder

if TYPE_CHECKING:
    from runner.launch.sizing import Memory

log = logging.getLogger(__name__)

GIB = 2**30


def plan(config: RunConfig, *, brief: bool = False) -> Checked:
    """With `brief`, it says only how large the run is and whether it can work."""
    with logging_to():
        checked = examine(replace(config, output_dir=config.output_dir or default_output_dir(config)), launching=False)
        config = checked.config
        if not brief:
            log.info("%s", to_yaml(config))
            for note in checked.data.notes if checked.data else []:
                log.info("%s", note)
        _show_work(checked)
        if checked.memory:
            _show_memory(checked, checked.memory, brief=brief)
        else:
            log.info("Memory: not estimated, because the model's sizes are not known here.")
        checked.warnings = validate(config, checked.facts) + checked.warnings
        for warning in checked.warnings:
            log.warning("%s", warning)
        if not brief:
            _show_launch(config)
        log.info("The run is valid%s.", "" if checked.data else ", as far as it could be checked here")
    return checked


def _show_work(checked: Checked) -> None:
    from runner.engines.job import count_steps

    config, data = checked.config, checked.data
    if data is None:
        return
    steps, tokens = count_steps(config, data), ""
    if data.train_tokens and data.steps_per_epoch:
        epochs = steps / config.rl_method.updates_per_batch / data.steps_per_epoch
        sampled = ", and the sampled ones" if config.rl_method.row_kind == "prompts" else ""
        tokens = f" Epochs: {epochs:.3g}. Tokens: about {epochs * data.train_tokens:,.0f}{sampled}."
    log.info("Steps: %s, of %d rows each.%s", f"{steps:,}", config.train.batch_size, tokens)


def _show_memory(checked: Checked, memory: "Memory", *, brief: bool) -> None:
    from runner.models.memory.estimate import trained_parameters

    config, estimate = checked.config, memory.estimate
    on_gpu = config.hardware.device == "cuda"
    if not brief:
        trained = trained_parameters(config, memory.shape)
        source = " (from the sizes kept for this preset)" if checked.facts.model is None else ""
        log.info("Parameters: %s%s; %s are trained.", f"{memory.shape.parameters:,}", source, f"{trained:,}")
        assumed = "" if checked.data else ", if rows are as long as data.max_length"
        log.info(
            "Memory per %s, in GiB, at %s tokens a pass%s:",
            "GPU" if on_gpu else "process",
            f"{estimate.tokens:,}",
            assumed,
        )
        for name, size in estimate.parts.items():
            log.info("  %-20s %7.2f", name, size / GIB)
    verdict = "The memory of this hardware is not known; set hardware.memory_gib"
    if memory.available:
        fits = "It fits" if estimate.total <= memory.available else "It does not fit"
        verdict = f"{fits} in the {memory.available / GIB:.1f} GiB of hardware={config.hardware.name}"
    caveat = ", unmeasured: this estimate has never been compared with a GPU" if on_gpu else ""
    log.info("Peak memory: %.2f GiB (%.0f MiB)%s. %s.", estimate.total / GIB, estimate.total / 2**20, caveat, verdict)


def _show_launch(config: RunConfig) -> None:
    if config.hardware.world_size == 1:
        log.info("Launch: in one process, without torchrun.")
    else:
        arguments = worker_command(config, RunFolder(Path(str(config.output_dir))))[3:]
        log.info("Launch, on each node: %s", shlex.join(["torchrun", *arguments]))
