"""A process that imports the libraries once, and forks a copy of itself for each job of a sweep.

multiprocessing's own would run the caller's script again in every job.
"""

import atexit
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from runner.core.signals import SIGNALS
from runner.launch.torchrun import search_paths

JOB_MODULE = "runner.launch.job"
PRELOADED = (
    JOB_MODULE,
    "runner.check.memory.sizing",
    "runner.engines.packed.loop",
    "runner.launch.model_card",
    "runner.evaluation.answers.scoring",
    "transformers.models.llama.modeling_llama",  # most of what any model imports
    "torch._dynamo",  # an optimizer's first step imports it
)
SERVER_ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or asking for a GPU starts CUDA, which does not survive a fork
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONFAULTHANDLER": "1",
}


@cache
def _server() -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start the fork server on the first call, and return its process and the socket that takes its requests."""
    parent_end, child_end = socket.socketpair()
    with child_end:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=os.environ | search_paths() | SERVER_ENVIRONMENT,
            stdin=child_end.fileno(),  # it closes when this process ends, and the server then leaves
            stderr=subprocess.DEVNULL,
            # A job inherits the mask, and lifts it once its handlers are in place.
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS),
        )
    atexit.register(process.kill)
    return process, parent_end


def start_server() -> socket.socket:
    """Return the server's socket, and start the server if it is not running.

    This does not wait: the server imports while the caller does other work.
    """
    if _server()[0].poll() is not None:
        _server.cache_clear()
    return _server()[1]


class ForkedJob:
    """A handle on a job's process, forked by the server. The job ends whenever the calling process does."""

    def __init__(self, request: Path, environment: Mapping[str, str], cores: Collection[int], output: int) -> None:
        """Start a job. `request` is the folder that `runner.launch.job` reads, and `output` its standard output."""
        parent_end, child_end = socket.socketpair()
        with child_end:
            socket.send_fds(start_server(), [b"."], [child_end.fileno(), output])
        self.line = Connection(parent_end.detach())
        self.line.send((str(request), dict(environment), set(cores), str(Path.cwd()), sys.path))
        self.pid: int | None = None
        self.status: int | None = None

    def poll(self) -> int | None:
        """Return the exit status, or None while the job runs. A negative one is the signal that ended it."""
        try:
            while self.status is None and self.line.poll():
                name, value = self.line.recv()  # first `pid`, and later `status`
                setattr(self, name, value)
        except (EOFError, OSError):  # the server itself was killed
            self.status = -signal.SIGKILL
        return self.status

    def terminate(self) -> None:
        """Ask the job to stop. One that has started saves first."""
        if self.poll() is None and self.pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
        elif self.status is None:
            self.status = -signal.SIGTERM
            self.close()

    def close(self) -> None:
        """Close the connection, which ends the job if it still runs."""
        self.line.close()


def _preload() -> None:
    """Import what every job would otherwise have to import for itself."""
    for name in PRELOADED:
        importlib.import_module(name)
    import torch
    from peft import LoraConfig, inject_adapter_in_model

    from runner.models.adapters.stored import import_gptqmodel_quietly

    # For its first adapter, peft imports every quantization library that is installed. On a GPU, they start CUDA.
    if not torch.cuda.is_available():
        import_gptqmodel_quietly()
        inject_adapter_in_model(LoraConfig(r=1, target_modules=["0"]), torch.nn.Sequential(torch.nn.Linear(1, 1)))


def _serve() -> None:
    """Preload the libraries, and then fork for each request until the caller's process ends."""
    # rich has seen by now whether this is a terminal. From here on, only a library's banner would go there.
    importlib.import_module("runner.core.console")
    os.dup2(2, 1)
    if sys.platform == "linux":  # elsewhere, system libraries do not survive a fork
        with suppress(Exception):  # the job meets the same error, and reports it
            _preload()
    sys.stdout.flush()
    gc.freeze()  # a collection in a job would copy every page

    control = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if os.fork() == 0:
            control.close()
            try:
                _fork_and_wait(*descriptors)
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_wait(descriptor: int, output: int) -> None:
    """Fork and run the job that is requested on the connection `descriptor`, and send back its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(descriptor, 0)
    os.dup2(output, 1)
    line = Connection(descriptor)
    request = line.recv()
    if pid := os.fork():
        line.send(("status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        return

    line.send(("pid", os.getpid()))
    line.close()
    try:
        status = _become_job(*request)
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


def _become_job(request: str, environment: dict[str, str], cores: set[int], folder: str, path: list[Any]) -> int:
    """Set this process's environment, folder, import path and cores, run the job, and return its exit status.

    If the server could not preload, or has started CUDA, a new interpreter replaces this process.
    """
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[:] = path
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    if JOB_MODULE not in sys.modules or not _set_up_torch():
        os.execv(sys.executable, [sys.executable, "-m", JOB_MODULE, request])
    return sys.modules[JOB_MODULE].main(Path(request))


def _set_up_torch() -> bool:
    """Set torch's thread count and initialize CUDA. Return False if the job's GPUs cannot be used after the fork."""
    import torch

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not gpus:
        return True
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError):
        return False
    return torch.cuda.device_count() == len(gpus.split(","))


if __name__ == "__main__":
    _serve()
