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
from runner.launch.failures import first_failure, probe_write_failure, report_failure, worker_exit_error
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
    """Run this node's workers to their end, and raise the error that ended the run, if one did."""
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    with os.fdopen(reading, "rb") as failure_pipe, os.fdopen(writing, "wb"):
        with stop.uninterruptible(), _start_workers(hardware, folder, node, writing) as child:
            monitor = WorkerMonitor(child, folder, is_torchrun=hardware.world_size > 1)
            try:
                status = monitor.wait()
            finally:
                monitor.kill_all()
        failed_worker = failure_pipe.read()
    if status == 0:
        return

    if failed_worker:  # torchrun's own status says only that there is one
        pid, worker_status = json.loads(failed_worker)
        if pid not in monitor.killed:
            status = worker_status
    if status < 0 and child.pid not in monitor.killed:
        # The others' complaints about a lost connection may be on file before this is.
        report_failure(folder, f"node{node.rank}", worker_exit_error(status, folder), is_cause=True)
    if failure := first_failure(folder):
        raise failure
    if stop.received and child.pid in monitor.killed:
        raise RunInterrupted("The run was stopped.")
    raise probe_write_failure(folder) or worker_exit_error(status, folder)


@contextmanager
def _start_workers(
    hardware: HardwareSpec, folder: RunFolder, node: Node, failure_pipe: int
) -> Iterator[subprocess.Popen[bytes]]:
    """Start torchrun, or the only worker, and yield its process.

    Workers speak to the user on standard output. Standard error, with the libraries' noise, goes to the log.
    """
    sys.stdout.flush()
    with (
        folder.log_file.open("ab") as log,
        subprocess.Popen(
            worker_command(hardware, folder, node),
            env=worker_environment(hardware) | {LIFELINE: "1", FAILURE_PIPE: str(failure_pipe)},
            pass_fds=[failure_pipe],
            stdin=subprocess.PIPE,  # it closes when this process ends, and the workers then leave
            stderr=log,
            preexec_fn=_make_preexec_fn(),
        ) as child,
    ):
        yield child


def _make_preexec_fn() -> Callable[[], None]:
    """Return a `preexec_fn` that blocks the stop signals in the child, and makes it die with its parent."""
    prctl = None
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl

    def setup() -> None:
        """Block the stop signals, and on Linux ask for SIGKILL when the parent exits."""
        # A terminal or SLURM signals every process, and torchrun would end its workers before they have saved.
        # They inherit the mask, and lift it once their handlers are in place.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        if prctl:
            prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))

    return setup


class WorkerMonitor:
    """Waits for the workers, forwards stop signals to them, and kills any that keep running after a failure."""

    def __init__(self, child: subprocess.Popen[bytes], folder: RunFolder, *, is_torchrun: bool) -> None:
        self.child = child
        self.folder = folder
        self.is_torchrun = is_torchrun
        self.process = psutil.Process(child.pid)
        self.workers: set[psutil.Process] = set()
        if not is_torchrun:
            self.workers.add(self.process)
        self.killed: set[int] = set()  # the pids that this monitor has killed

    def wait(self) -> int:
        """Wait for the child and return its exit status, meanwhile forwarding stops and killing stuck workers."""
        terminated: set[psutil.Process] = set()
        failed_at = None
        while True:
            with suppress(subprocess.TimeoutExpired):
                return self.child.wait(POLL_SECONDS)
            if self.is_torchrun and (stop.received or not self.workers):
                with suppress(psutil.Error):
                    self.workers.update(filter(_is_worker, self.process.children()))

            if stop.received:
                if not self.workers:  # still waiting for the other nodes, so nothing is lost
                    self._kill([self.process])
                for worker in self.workers - terminated:
                    terminated.add(worker)
                    with suppress(psutil.Error):
                        worker.terminate()

            # Until there are workers, the first node may not have cleared an earlier attempt's reports.
            if failed_at is None and self.workers and first_failure(self.folder):
                failed_at = time.monotonic()
            if failed_at is not None and time.monotonic() - failed_at > GRACE_SECONDS:
                self._kill(self._descendants() or [self.process])
                failed_at = time.monotonic()

    def kill_all(self) -> None:
        """Kill the child and every process below it that is left."""
        running = []
        if self.child.poll() is None:
            running.append(self.process)
        self._kill([*running, *self._descendants(), *(self.workers - {self.process})])

    def _descendants(self) -> list[psutil.Process]:
        """Return all the processes below the child."""
        with suppress(psutil.Error):
            return self.process.children(recursive=True)
        return []

    def _kill(self, processes: list[psutil.Process]) -> None:
        """Kill those of the processes that are still alive, and note their pids."""
        for process in processes:
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    self.killed.add(process.pid)


def _is_worker(process: psutil.Process) -> bool:
    """True if a child of torchrun is a worker: it leads a session, unlike processes that imports may start."""
    with suppress(OSError):
        return os.getsid(process.pid) == process.pid
    return False
