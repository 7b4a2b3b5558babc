"""Starts a run's worker processes."""

import os
import subprocess
import sys
from pathlib import Path

import runner
from runner.config.schema import RunConfig
from runner.launch.machine import usable_cpus
from runner.runs.folder import RunFolder


def worker_command(config: RunConfig, folder: RunFolder) -> list[str]:
    hardware = config.hardware
    worker = ["-m", "runner.launch.worker", str(folder.path)]
    if hardware.world_size == 1:
        return [sys.executable, *worker]
    if hardware.nodes == 1:  # port 0 lets the system choose a free one
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    else:
        address = f"{os.environ.get('MASTER_ADDR', 'FIRST_NODE')}:{os.environ.get('MASTER_PORT', '29500')}"
        rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={address}"]
    size = [f"--nnodes={hardware.nodes}", f"--nproc-per-node={hardware.processes}"]
    return [sys.executable, "-m", "torch.distributed.run", *size, *rendezvous, *worker]


def worker_environment(config: RunConfig) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(usable_cpus() // (config.hardware.processes or 1), 1))}
    if config.hardware.nodes == 1:
        defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    # The workers must run this very copy of the package, even if it is not the installed one.
    path = [str(Path(runner.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**defaults, **os.environ, "PYTHONPATH": os.pathsep.join(path)}


def run_workers(config: RunConfig, folder: RunFolder) -> int:
    """Workers speak to the user on standard output. Standard error carries torchrun's and the libraries' noise."""
    sys.stdout.flush()
    with folder.log_file.open("ab") as log:
        return subprocess.call(worker_command(config, folder), env=worker_environment(config), stderr=log)
