"""Runs the workers, passes a stop on to them, and leaves none behind."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from runner.core.errors import RunInterrupted
from runner.core.signals import SIGNALS, stop
from runner.launch.agent import FAILURE_PIPE
from runner.launch.failures import death, first_failure, report_failure, unreportable_failure
from runner.launch.nodes import Node
from runner.launch.torchrun import worker_command, worker_environment
from runner.launch.worker import LIFELINE
from runner.runs.folder import RunFolder
from runner.specs.training import HardwareSpec

POLL_SECONDS = 0.2
# How long the others have to leave once a worker has failed. One that waits in a GPU collective never would.
GRACE_SECONDS = 20
PR_SET_PDEATHSIG = 1


def run_workers(hardware: HardwareSpec, folder: RunFolder, node: Node) -> None:
    """Runs this node's workers to their end, and raises the error that ended the run, if one did."""
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    with os.fdopen(reading, "rb") as failure_pipe, os.fdopen(writing, "wb"):
        with stop.later(), _started(hardware, folder, node, writing) as child:
            watch = Watch(child, folder, is_torchrun=hardware.world_size > 1)
            try:
                status = watch.until_exit()
            finally:
                watch.kill_all()
        failed_worker = failure_pipe.read()
    if status == 0:
        return
    if failed_worker:  # torchrun's own status says only that there is one
        pid, worker_status = json.loads(failed_worker)
        status = status if pid in watch.killed else worker_status
    if status < 0 and child.pid not in watch.killed:
        # The others' complaints about a lost connection may be on file before this is.
        report_failure(folder, f"node{node.rank}", death(status, folder), is_cause=True)
    stopped = RunInterrupted("The run was stopped.") if stop.received and child.pid in watch.killed else None
    raise first_failure(folder) or stopped or unreportable_failure(folder) or death(status, folder)


@contextmanager
def _started(
    hardware: HardwareSpec, folder: RunFolder, node: Node, failure_pipe: int
) -> Iterator[subprocess.Popen[bytes]]:
    """Workers speak to the user on standard output. Standard error carries torchrun's and the libraries' noise."""
    sys.stdout.flush()
    with (
        folder.log_file.open("ab") as log,
        subprocess.Popen(
            worker_command(hardware, folder, node),
            env=worker_environment(hardware) | {LIFELINE: "1", FAILURE_PIPE: str(failure_pipe)},
            pass_fds=[failure_pipe],
            stdin=subprocess.PIPE,  # it closes when this process ends, and the workers then leave
            stderr=log,
            preexec_fn=_child_setup(),
        ) as child,
    ):
        yield child


def _child_setup() -> Callable[[], None]:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def setup() -> None:
        # A terminal or SLURM signals every process, and torchrun would end its workers before they have saved.
        # They inherit the mask, and lift it once their handlers are in place.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        if prctl:
            prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))

    return setup


class Watch:
    """Waits for the workers, passes a stop on to them, and kills those that outlast a failure."""

    def __init__(self, child: subprocess.Popen[bytes], folder: RunFolder, *, is_torchrun: bool) -> None:
        self.child, self.folder, self.is_torchrun = child, folder, is_torchrun
        self.process = psutil.Process(child.pid)
        self.workers: set[psutil.Process] = set() if is_torchrun else {self.process}
        self.killed: set[int] = set()

    def until_exit(self) -> int:
        told: set[psutil.Process] = set()
        failed_at = None
        while True:
            with suppress(subprocess.TimeoutExpired):
                return self.child.wait(POLL_SECONDS)
            if self.is_torchrun and (stop.received or not self.workers):
                with suppress(psutil.Error):
                    self.workers.update(filter(_is_worker, self.process.children()))
            if stop.received and not self.workers:  # still waiting for the other nodes, so nothing is lost
                self._kill([self.process])
            for worker in self.workers - told if stop.received else ():
                told.add(worker)
                with suppress(psutil.Error):
                    worker.terminate()
            # Until there are workers, the first node may not have cleared an earlier attempt's reports.
            if failed_at is None and self.workers and first_failure(self.folder):
                failed_at = time.monotonic()
            if failed_at is not None and time.monotonic() - failed_at > GRACE_SECONDS:
                self._kill(self._descendants() or [self.process])
                failed_at = time.monotonic()

    def kill_all(self) -> None:
        running = [self.process] if self.child.poll() is None else []
        self._kill([*running, *self._descendants(), *(self.workers - {self.process})])

    def _descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return self.process.children(recursive=True)
        return []

    def _kill(self, processes: list[psutil.Process]) -> None:
        for process in processes:
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    self.killed.add(process.pid)


def _is_worker(process: psutil.Process) -> bool:
    """torchrun gives each worker a session of its own, and none to what its imports may start."""
    with suppress(OSError):
        return os.getsid(process.pid) == process.pid
    return False
