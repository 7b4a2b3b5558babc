"""One run, from a config to a finished run folder."""

import logging
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runner.check.resolution import Resolution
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
from runner.specs.run import ResolvedRun

log = logging.getLogger(__name__)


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
    resolution, node = _resolve_and_create_folder(given, inputs)
    folder = RunFolder(resolution.run.output_dir)
    os.environ.update(credential_variables(asdict(resolution.config)))  # the workers read config.yaml, which has none

    check_folder(folder, resolution)
    if not _has_finished(folder):
        # The first node alone writes the config and the result. The others' workers start only after its torchrun.
        with ExitStack() as held:
            if node.is_first:
                held.enter_context(locked(folder))
            # The lock's last holder may just have changed the folder, or finished the run.
            warnings = [*resolution.warnings, *check_folder(folder, resolution)]
            if not _has_finished(folder):
                _attempt(folder, resolution, warnings, node, isolated)

    result = folder.read_result() or {}
    if node.is_first:
        with logging_to():
            show_result(folder, result)
    return result


def _resolve_and_create_folder(given: RunConfig, inputs: Mapping[str, str]) -> tuple[Resolution, Node]:
    """Return the resolved run and this machine's place in it. A run that is refused here leaves no folder behind."""
    while True:
        with logging_to():
            resolution = check_and_convert(given, launching=True)
        check_inputs(resolution, inputs)
        node = find_node(resolution.config.hardware)
        if resolution.run.hardware.nodes > 1 and not given.output_dir:
            raise Refusal("Each node would choose a folder of its own. Set output_dir to one that they all share.")

        path = resolution.run.output_dir
        try:
            path.mkdir(parents=True, exist_ok=bool(given.output_dir))
        except OSError as error:
            if isinstance(error, FileExistsError) and path.is_dir():
                continue  # a command of the same second has taken the name, and resolving again gives the next one
            raise unwritable(RunFolder(path), error) from error
        return resolution, node


def _has_finished(folder: RunFolder) -> bool:
    """True if the folder holds a finished run, which the user is then told."""
    if not is_finished(folder):
        return False
    with logging_to():
        log.info("%s has already finished, and is left as it is.", folder.path)
    return True


def _attempt(folder: RunFolder, resolution: Resolution, warnings: list[str], node: Node, isolated: bool) -> None:
    """Train until the run ends or stops. If it stops, record why and raise that."""
    hardware = resolution.run.hardware
    was_killed = folder.metrics_file.exists() and not folder.result_file.exists()
    if node.is_first:
        forget_failures(folder)
        begin_attempt(folder, resolution)
    with logging_to(folder.log_file, node.rank * hardware.processes):
        _announce(resolution, warnings, was_killed)
        try:
            if hardware.world_size == 1 and not isolated:
                work(folder)
            else:
                run_workers(hardware, folder, node)
        except (Refusal, RunFailed, KeyboardInterrupt) as error:
            if is_finished(folder):
                log.debug("A process failed after the run had finished.", exc_info=True)
                return
            raise _record(folder, resolution.run, error, node) from error
        finally:
            if hardware.nodes == 1:  # other nodes may have yet to read them
                forget_failures(folder)


def record_death(config: RunConfig, status: int) -> Exception:
    """For a run whose process ended without a word."""
    folder = RunFolder(Path(str(config.output_dir)))
    if not folder.config_file.exists():
        return RunFailed(f"Its process ended before the run began (status {status}). See {folder.log_file}")
    if is_finished(folder):  # it died while its model was scored
        return death(status, folder)
    return _record(folder, folder.read_run(), death(status, folder), Node())


def _record(folder: RunFolder, run: ResolvedRun, error: BaseException, node: Node) -> Exception:
    """Writes result.json, and returns the error with how to go on."""
    shown = error if isinstance(error, Refusal | RunFailed) else RunInterrupted("The run was stopped.")
    if not isinstance(shown, Refusal) and (steps := folder.checkpoint_steps()):
        unpause = "train.pause_at=null " if steps[-1] >= (run.steps.pause_at or math.inf) else ""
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
                    stopping=run.steps.stopping,
                    world_size=run.hardware.world_size,
                    error=without_credentials(str(shown)),
                )
            )
    return shown


def _announce(resolution: Resolution, warnings: list[str], was_killed: bool) -> None:
    config, hardware = resolution.config, resolution.config.hardware
    log.info(
        "%s on %s: adapter %s, %d x %s in %s, %s engine. Run folder: %s",
        *(config.rl_method.name, config.model.path, config.adapter.name, hardware.world_size, hardware.device),
        *(hardware.compute_dtype, config.engine.name, config.output_dir),
    )
    for note in resolution.data.notes if resolution.data else []:
        log.info("%s", note)
    for warning in warnings:
        log.warning("%s", warning)
    if was_killed:
        log.warning(
            "The last attempt was killed. If the system did that for lack of memory, try a smaller train.pack_tokens "
            "or train.gradient_checkpointing=true train.recomputed_layers=all."
        )
