"""One run, from a config to a finished run folder."""

import logging
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.config.schema import RunConfig
from runner.errors import Refusal, RunFailed, RunInterrupted
from runner.launch.failures import take_first_failure
from runner.launch.preflight import Checked, preflight
from runner.launch.torchrun import run_workers
from runner.launch.worker import work
from runner.runs.console import logging_to
from runner.runs.folder import RunFolder
from runner.runs.recorder import show_result
from runner.runs.result import summarize

log = logging.getLogger(__name__)


def default_output_dir(config: RunConfig) -> str:
    stem = f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}-{config.rl_method.name}-{config.adapter.name}"
    return next(name for n in range(1, 10_000) if not Path(name := stem if n == 1 else f"{stem}-{n}").exists())


def run(config: RunConfig, *, isolated: bool = False) -> dict[str, Any]:
    """Returns the contents of result.json. With `isolated`, even one process trains outside the caller's."""
    with logging_to():
        checked = preflight(replace(config, output_dir=config.output_dir or default_output_dir(config)), launching=True)
    config = checked.config
    folder = _open_folder(config)
    with logging_to(folder.log_file):
        _announce(checked)
        try:
            if config.hardware.world_size == 1 and not isolated:
                work(folder)
            elif status := run_workers(config, folder):
                raise take_first_failure(folder) or RunFailed(
                    f"A worker died without a message (exit status {status}); the system may have killed it for "
                    f"lack of memory. See {folder.log_file}"
                )
        except (Refusal, RunFailed) as error:
            outcome = "interrupted" if isinstance(error, RunInterrupted) else "failed"
            folder.write_result(summarize(folder, config, outcome, error=str(error)))
            raise
        result = folder.read_result()
        assert result is not None
        show_result(folder, result)
    return result


def _open_folder(config: RunConfig) -> RunFolder:
    folder = RunFolder(Path(str(config.output_dir)))
    if folder.metrics_file.exists():
        raise Refusal(f"{folder.path} already holds a run. Set another output_dir.")
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.write_config(config)
    except OSError as error:
        raise Refusal(f"Cannot write to output_dir={folder.path}: {error.strerror}.") from error
    return folder


def _announce(checked: Checked) -> None:
    config, hardware = checked.config, checked.config.hardware
    log.info(
        "%s on %s: adapter %s, %d x %s in %s, %s engine. Run folder: %s",
        *(config.rl_method.name, config.model.path, config.adapter.name, hardware.world_size, hardware.device),
        *(hardware.compute_dtype, config.engine.name, config.output_dir),
    )
    for note in checked.data.notes if checked.data else []:
        log.info("%s", note)
    for warning in checked.warnings:
        log.warning("%s", warning)
