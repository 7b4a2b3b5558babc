"""One run, from a config to a finished run folder."""

import itertools
import logging
import math
import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from runner.check.preflight import Checked
from runner.config.credentials import credential_variables
from runner.config.schema import RunConfig
from runner.core.console import logging_to
from runner.core.errors import Refusal, RunFailed, RunInterrupted
from runner.core.overrides import override
from runner.core.redaction import without_credentials
from runner.core.signals import stop
from runner.launch.claim import begin_attempt, check_folder, check_inputs, is_finished, locked, unwritable
from runner.launch.conversion import check_and_convert
from runner.launch.failures import death, forget_failures
from runner.launch.nodes import Node, find_node
from runner.launch.supervise import run_workers
from runner.launch.worker import work
from runner.runs.folder import RunFolder
from runner.runs.recorder import show_result
from runner.runs.result import summarize
from runner.specs.from_config import hardware_spec, steps_spec

log = logging.getLogger(__name__)


def default_output_dir(config: RunConfig) -> str:
    return unused_name(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}-{config.rl_method.name}-{config.adapter.name}")


def unused_name(stem: str, *, create: bool = False) -> str:
    """With `create`, two commands that start in the same second cannot both get the name."""
    for number in itertools.count(1):
        path = Path(stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            if not path.exists():
                if create:
                    path.mkdir(parents=True)
                break
    return str(path)


def run(config: RunConfig, *, isolated: bool = False, inputs: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Trains, or continues what is in `output_dir`. Returns the contents of result.json.

    With `isolated`, even one process trains outside the caller's. `inputs` are those that a sweep has checked.
    """
    with stop.listening():
        try:
            return _run(config, isolated, inputs or {})
        except (Exception, KeyboardInterrupt) as error:
            was_interrupted = isinstance(error, KeyboardInterrupt) or (stop.received and not stop.deferred)
            if was_interrupted and not isinstance(error, RunFailed):
                raise RunInterrupted("The run was stopped.") from error
            raise


def _run(given: RunConfig, isolated: bool, inputs: Mapping[str, str]) -> dict[str, Any]:
    with logging_to():
        checked = check_and_convert(
            replace(given, output_dir=given.output_dir or default_output_dir(given)), launching=True
        )
    check_inputs(checked, inputs)
    config = checked.config
    os.environ.update(credential_variables(asdict(config)))  # the workers read config.yaml, which has none
    node = find_node(config.hardware)
    if config.hardware.nodes > 1 and not given.output_dir:
        raise Refusal("Each node would choose a folder of its own. Set output_dir to one that they all share.")
    folder = RunFolder(Path(str(config.output_dir)))
    try:
        if not given.output_dir:
            config.output_dir = unused_name(str(folder.path), create=True)
            folder = RunFolder(Path(config.output_dir))
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from error

    if not _is_done(folder, checked):
        # The first node alone writes the config and the result. The others' workers start only after its torchrun.
        with locked(folder) if node.is_first else nullcontext():
            if not _is_done(folder, checked):  # the lock's last holder may just have finished
                _attempt(folder, checked, node, isolated)
    result = folder.read_result() or {}
    if node.is_first:
        with logging_to():
            show_result(folder, result)
    return result


def _is_done(folder: RunFolder, checked: Checked) -> bool:
    checked.warnings += [text for text in check_folder(folder, checked) if text not in checked.warnings]
    if finished := is_finished(folder):
        with logging_to():
            log.info("%s has already finished, and is left as it is.", folder.path)
    return finished


def _attempt(folder: RunFolder, checked: Checked, node: Node, isolated: bool) -> None:
    config = checked.config
    was_killed = folder.metrics_file.exists() and not folder.result_file.exists()
    if node.is_first:
        forget_failures(folder)
        begin_attempt(folder, checked)
    with logging_to(folder.log_file, node.rank * (config.hardware.processes or 1)):
        _announce(checked, was_killed)
        try:
            if config.hardware.world_size == 1 and not isolated:
                work(folder)
            else:
                run_workers(hardware_spec(config), folder, node)
        except (Refusal, RunFailed, KeyboardInterrupt) as error:
            if is_finished(folder):
                log.debug("A process failed after the run had finished.", exc_info=True)
                return
            raise _record(folder, config, error, node) from error
        finally:
            if config.hardware.nodes == 1:  # other nodes may have yet to read them
                forget_failures(folder)


def record_death(config: RunConfig, status: int) -> Exception:
    """For a run whose process ended without a word."""
    folder = RunFolder(Path(str(config.output_dir)))
    if not folder.config_file.exists():
        return RunFailed(f"Its process ended before the run began (status {status}). See {folder.log_file}")
    if is_finished(folder):  # it died while its model was scored
        return death(status, folder)
    return _record(folder, folder.read_config(), death(status, folder), Node())


def _record(folder: RunFolder, config: RunConfig, error: BaseException, node: Node) -> Exception:
    """Writes result.json, and returns the error with how to go on."""
    shown = error if isinstance(error, Refusal | RunFailed) else RunInterrupted("The run was stopped.")
    if not isinstance(shown, Refusal) and (steps := folder.checkpoint_steps()):
        unpause = "train.pause_at=null " if steps[-1] >= (config.train.pause_at or math.inf) else ""
        shown = type(shown)(
            f"{shown}\nStep {steps[-1]} is saved. To continue, repeat the command with {unpause}"
            + override("output_dir", folder.path)
        )
    if node.is_first:
        outcome = "interrupted" if isinstance(shown, RunInterrupted) else "failed"
        with suppress(OSError, Refusal):  # a full disk must not hide the message that says so
            folder.write_result(
                summarize(
                    folder,
                    outcome,
                    stopping=steps_spec(config).stopping,
                    world_size=config.hardware.world_size,
                    error=without_credentials(str(shown)),
                )
            )
    return shown


def _announce(checked: Checked, was_killed: bool) -> None:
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
    if was_killed:
        log.warning(
            "The last attempt was killed. If the system did that for lack of memory, try a smaller train.pack_tokens "
            "or train.gradient_checkpointing=true train.recomputed_layers=all."
        )
