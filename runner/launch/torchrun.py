"""Builds the command and the environment that start a run's workers, and shares the CPU threads out among them."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runner.core import machine
from runner.core.environment import USER_PYTHONPATH
from runner.core.network import LOOPBACK_INTERFACE
from runner.launch.nodes import DEFAULT_PORT, Node
from runner.runs.folder import RunFolder
from runner.specs.training import HardwareSpec


def worker_command(hardware: HardwareSpec, folder: RunFolder, node: Node | None = None) -> list[str]:
    """Return the command that starts this node's workers.

    Without `node`, a job of several nodes gets placeholders for what differs between them.
    """
    worker = ["-m", "runner.launch.worker", str(folder.path)]
    if hardware.world_size == 1:
        return [sys.executable, *worker]
    if hardware.nodes == 1:
        # torchrun's own store would listen on every interface, so it meets in a file and picks a free port.
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    elif node is None:
        rendezvous = ["--node-rank=NODE", "--master-addr=FIRST_NODE", f"--master-port={DEFAULT_PORT}"]
    else:
        # With fixed ranks the first process is on the first node, whose launcher owns the run folder.
        rendezvous = [f"--node-rank={node.rank}", f"--master-addr={node.first_address}", f"--master-port={node.port}"]
    size = [f"--nnodes={hardware.nodes}", f"--nproc-per-node={hardware.processes}"]
    return [sys.executable, "-m", "runner.launch.agent", *size, *rendezvous, *worker]


def worker_environment(hardware: HardwareSpec) -> dict[str, str]:
    """Return this process's environment, with defaults for the workers' threads and gloo's network interface.

    NCCL's interface is chosen by `network_environment`, because a run of one process may use NCCL too.
    """
    defaults = {"OMP_NUM_THREADS": str(threads_per_process(hardware)), "PYTHONFAULTHANDLER": "1"}
    if hardware.nodes == 1:
        defaults["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
        defaults["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # the first worker opens it, on loopback
    return {**defaults, **os.environ, **search_paths()}


def search_paths() -> dict[str, str]:
    """Return PYTHONPATH and PATH for a child process, with this package and this interpreter's programs first."""
    searched = {
        # The workers must run this very copy of the package, even if it is not the installed one, and find the
        # modules beside a script that calls `runner.run`.
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), str(Path(sys.path[0]).resolve())]),
        # DeepSpeed looks for ninja there, and the virtual environment may not be activated.
        "PATH": sysconfig.get_path("scripts"),
    }
    paths = {name: os.pathsep.join(filter(None, [first, os.environ.get(name)])) for name, first in searched.items()}
    paths[USER_PYTHONPATH] = os.environ.get(USER_PYTHONPATH, os.environ.get("PYTHONPATH", ""))
    return paths


def threads_per_process(hardware: HardwareSpec) -> int:
    """Return a process's share of the CPUs that the run may use, and at least 1."""
    return max(min(machine.usable_cpus(), hardware.cpus or machine.usable_cpus()) // hardware.processes, 1)


@contextmanager
def limited_threads(hardware: HardwareSpec) -> Iterator[None]:
    """Limit torch's threads to `hardware.cpus` within the block, in a process that started without the limit."""
    import torch

    before = torch.get_num_threads()
    if hardware.cpus is None or before <= threads_per_process(hardware):
        yield
        return
    torch.set_num_threads(threads_per_process(hardware))
    try:
        yield
    finally:
        torch.set_num_threads(before)
