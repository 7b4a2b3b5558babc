"""`plan`: validates and describes a run without training."""

import logging
import shlex
from dataclasses import replace
from pathlib import Path

from runner.config.schema import RunConfig
from runner.config.storage import to_yaml
from runner.launch.preflight import Checked, preflight
from runner.launch.run import default_output_dir
from runner.launch.torchrun import worker_command
from runner.runs.console import logging_to
from runner.runs.folder import RunFolder

log = logging.getLogger(__name__)


def plan(config: RunConfig, *, brief: bool = False) -> Checked:
    with logging_to():
        checked = preflight(
            replace(config, output_dir=config.output_dir or default_output_dir(config)), launching=False
        )
        config = checked.config
        if not brief:
            log.info("%s", to_yaml(config))
        for note in checked.data.notes if checked.data else []:
            log.info("%s", note)
        for warning in checked.warnings:
            log.warning("%s", warning)
        if config.hardware.world_size == 1:
            log.info("Launch: in one process, without torchrun.")
        else:
            arguments = worker_command(config, RunFolder(Path(str(config.output_dir))))[3:]
            log.info("Launch, on each node: %s", shlex.join(["torchrun", *arguments]))
        log.info("The run is valid.")
    return checked
