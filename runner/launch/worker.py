"""Runs one training process. It reads the resolved config from the run folder, and never starts Hydra."""

import importlib
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from runner.config.plugins import Plugins
from runner.core.console import logging_to, quiet_libraries
from runner.core.errors import RunInterrupted
from runner.core.signals import SIGNALS, stop
from runner.launch.failures import report_failure, user_facing_error
from runner.launch.memory_limits import limits_in_force, within_limits
from runner.launch.torchrun import limited_threads
from runner.runs.folder import RunFolder
from runner.specs.from_config import resolved_run
from runner.specs.run import ResolvedRun

log = logging.getLogger("runner.launch.worker")

LIFELINE = "ESPALIER_LIFELINE"  # set when standard input is a pipe from the launcher


def run_worker(folder: RunFolder, rank: int = 0) -> None:
    """Train this process's part of the run in `folder`. Every error becomes a Refusal or a RunFailed."""
    with logging_to(folder.log_file, rank), stop.listening():
        try:
            quiet_libraries()
            from runner.engines.job import run_job
            from runner.engines.parallel.world import join_world
            from runner.launch.model_card import write_final_card

            stored = folder.read_run(import_plugins=True)
            run = _limited_run(stored, folder)
            with limited_threads(run.hardware), join_world(run.hardware) as world:
                run_job(run, folder, world, partial(write_final_card, stored, folder))
        except (Exception, KeyboardInterrupt) as error:
            log.debug("The run stopped.", exc_info=not isinstance(error, RunInterrupted))
            shown = user_facing_error(error, folder)
            if shown is error:
                raise
            raise shown from error


def _limited_run(stored: ResolvedRun, folder: RunFolder) -> ResolvedRun:
    """Return the stored run, held to the limits that it has learned from running out of memory."""
    config = folder.read_config()
    limits = limits_in_force(config, folder)
    if not limits:
        return stored
    return resolved_run(within_limits(Plugins(config.plugins).bind(config), limits))


def _exit_when_pipe_closes(lifeline: int) -> None:
    """Wait until the launcher's end of the pipe `lifeline` closes, then kill this process's children and exit."""
    with suppress(ConnectionResetError):
        while os.read(lifeline, 1):
            pass
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)


def exit_when_stdin_closes() -> None:
    """Start a thread that ends this process and its children when standard input closes."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library that prompts must not wait for an answer
    threading.Thread(target=_exit_when_pipe_closes, args=(lifeline,), daemon=True).start()


def _open_store_on_loopback() -> object:
    """Open and return the rendezvous `TCPStore`, listening on the master address alone.

    Left to itself, torch would listen on every interface. It reuses a store that is already open on the same port.
    """
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    listener = socket.create_server(address)
    from torch.distributed import TCPStore

    return TCPStore(
        *address, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def main() -> int:
    """Run the worker for the run folder on the command line, and return its exit status."""
    folder = RunFolder(Path(sys.argv[1]))
    rank = int(os.environ.get("RANK", "0"))
    if os.environ.pop(LIFELINE, None):
        exit_when_stdin_closes()
    opens_store = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "False"
    try:
        with stop.listening(afterwards=signal.SIG_IGN):  # a late signal must not turn an exit into a death
            importlib.import_module("runner.engines.job")  # an interrupt inside torch's import aborts the process
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            if opens_store and os.environ["MASTER_ADDR"] == "127.0.0.1":
                _store = _open_store_on_loopback()  # it stays open for as long as this name holds it
            run_worker(folder, rank)
    except (Exception, KeyboardInterrupt) as error:
        report_failure(folder, str(rank), user_facing_error(error, folder))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
