"""Takes one run from a config to a finished run folder."""

import logging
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
from runner.core.environment import temporary_environment
from runner.core.errors import Refusal, RunFailed, RunInterrupted
from runner.core.overrides import override
from runner.core.redaction import without_credentials
from runner.core.signals import stop
from runner.launch.claim import (
    begin_attempt,
    check_folder,
    check_inputs,
    find_length_change,
    locked,
    unwritable_refusal,
)
from runner.launch.conversion import check_and_convert
from runner.launch.failures import clear_failure_reports, worker_exit_error
from runner.launch.memory_limits import describe_limits, limits_in_force, within_limits
from runner.launch.network import network_environment
from runner.launch.nodes import Node, find_node
from runner.launch.plan_details import describe_pack_size
from runner.launch.restart import run_workers_with_restarts
from runner.launch.worker import run_worker
from runner.runs.folder import RunFolder, is_finished
from runner.runs.history import summarize
from runner.runs.recorder import show_result
from runner.specs.run import ResolvedRun

log = logging.getLogger(__name__)


def run(config: RunConfig, *, isolated: bool = False, inputs: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Train, or resume the run in `output_dir`, and return the contents of result.json.

    With `isolated`, even a single-process run trains in a child process. `inputs` are the hashes that a sweep recorded
    of the run's inputs; the run is refused if they have changed.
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
    """Resolve the run, train it unless its folder says that it has finished, and show and return its result."""
    resolution, node = _resolve_and_create_folder(given, inputs)
    folder = RunFolder(resolution.run.output_dir)
    os.environ.update(credential_variables(asdict(resolution.config)))  # the workers read config.yaml, which has none

    check_folder(folder, resolution)
    if not _report_if_finished(folder, resolution):
        # The first node alone writes the config and the result. The others' workers start only after its torchrun.
        with ExitStack() as held:
            if node.is_first:
                held.enter_context(locked(folder))
            # The lock's last holder may just have changed the folder, or finished the run.
            warnings = [*resolution.warnings, *check_folder(folder, resolution)]
            if not _report_if_finished(folder, resolution):
                _attempt(folder, resolution, warnings, node, isolated)

    result = folder.read_result() or {}
    if node.is_first:
        with logging_to():
            show_result(folder, result)
    return result


def _resolve_and_create_folder(given: RunConfig, inputs: Mapping[str, str]) -> tuple[Resolution, Node]:
    """Resolve the run and create its folder, unless it is refused. Return the resolution and this `Node`."""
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
            raise unwritable_refusal(RunFolder(path), error) from error
        return resolution, node


def _report_if_finished(folder: RunFolder, resolution: Resolution) -> bool:
    """Return whether the folder holds a run that has finished at this length, and tell the user if it does."""
    if find_length_change(folder, resolution) or not is_finished(folder):
        return False
    with logging_to():
        log.info("%s has already finished, and is left as it is.", folder.path)
    return True


def _attempt(folder: RunFolder, resolution: Resolution, warnings: list[str], node: Node, isolated: bool) -> None:
    """Train once, in this process or in workers. If that fails or is interrupted, record the error and raise it."""
    hardware = resolution.run.hardware
    was_killed = folder.metrics_file.exists() and not folder.result_file.exists()
    change = None
    if node.is_first:
        clear_failure_reports(folder)
        change = find_length_change(folder, resolution)
        begin_attempt(folder, resolution, change)
    with logging_to(folder.log_file, node.rank * hardware.processes):
        _announce(folder, resolution, warnings, was_killed)
        if change:
            log.info("%s", change.describe(folder))
        try:
            with temporary_environment(network_environment(resolution.run)):
                if hardware.world_size == 1 and not isolated:
                    run_worker(folder)
                else:
                    run_workers_with_restarts(hardware, folder, node)
        except (Refusal, RunFailed, KeyboardInterrupt) as error:
            if is_finished(folder):
                log.debug("A process failed after the run had finished.", exc_info=True)
                return
            raise _record_failure(folder, resolution.run, error, node) from error
        finally:
            if hardware.nodes == 1:  # other nodes may have yet to read them
                clear_failure_reports(folder)


def record_death(config: RunConfig, status: int) -> Exception:
    """Record the failure of a run whose process ended without a message, and return the error to show."""
    folder = RunFolder(Path(str(config.output_dir)))
    if not folder.config_file.exists():
        return RunFailed(f"Its process ended before the run began (status {status}). See {folder.log_file}")
    if is_finished(folder):  # it died while its model was scored
        return worker_exit_error(status, folder)
    return _record_failure(folder, folder.read_run(), worker_exit_error(status, folder), Node())


def _record_failure(folder: RunFolder, run: ResolvedRun, error: BaseException, node: Node) -> Exception:
    """Write result.json for a run that stopped early, and return its error with advice on how to go on."""
    shown: Exception = RunInterrupted("The run was stopped.")
    if isinstance(error, Refusal | RunFailed):
        shown = error

    steps = folder.checkpoint_steps()
    if steps and not isinstance(shown, Refusal):
        overrides = override("output_dir", folder.path)
        if run.steps.pause_at and steps[-1] >= run.steps.pause_at:
            overrides = f"train.pause_at=null {overrides}"
        shown = type(shown)(f"{shown}\nStep {steps[-1]} is saved. To continue, repeat the command with {overrides}")

    if node.is_first:
        status = "failed"
        if isinstance(shown, RunInterrupted):
            status = "interrupted"
        with suppress(OSError, Refusal):  # a full disk must not hide the message that says so
            message = without_credentials(str(shown))
            world_size = run.hardware.world_size
            result = summarize(folder, status, stopping=run.steps.stopping, world_size=world_size, error=message)
            folder.write_result(result)
    return shown


def _announce(folder: RunFolder, resolution: Resolution, warnings: list[str], was_killed: bool) -> None:
    """Log what is about to train, the notes on its data, and its warnings."""
    config = resolution.config
    hardware = config.hardware
    log.info(
        "%s on %s: adapter %s, %d x %s in %s, %s engine. Run folder: %s",
        config.rl_method.name,
        config.model.path,
        config.adapter.name,
        hardware.world_size,
        hardware.device,
        hardware.compute_dtype,
        config.engine.name,
        config.output_dir,
    )
    if resolution.data:
        for note in resolution.data.notes:
            log.info("%s", note)
    limits = limits_in_force(config, folder)
    if config.engine.name == "packed":
        log.info("%s", describe_pack_size(within_limits(config, limits)))
    for warning in warnings:
        log.warning("%s", warning)
    if limits:
        log.warning("%s", describe_limits(limits, folder))
    if was_killed:
        log.warning(
            "The last attempt was killed. If the system did that for lack of memory, try a smaller train.pack_tokens "
            "or train.gradient_checkpointing=true train.recomputed_layers=all."
        )
