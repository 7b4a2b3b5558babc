"""Finds out which of a job's nodes this is, and where they all meet."""

import os
import re
import subprocess
from dataclasses import dataclass

from runner.config.sections.hardware import HardwareConfig
from runner.core.errors import Refusal

DEFAULT_PORT = 29500
SLURM_PORTS = range(20000, 30000)  # below those that the system hands out
MULTI_NODE_ADVICE = (
    "Submit it with `-m hydra/launcher=submitit_slurm`, or run the same command on every node with MASTER_ADDR set "
    "to the first node's address and NODE_RANK to 0, 1 and so on."
)


@dataclass(frozen=True)
class Node:
    """A machine's rank in its job, and the address and port at which the job's nodes meet."""

    rank: int = 0
    first_address: str = "127.0.0.1"
    port: int = DEFAULT_PORT

    @property
    def is_first(self) -> bool:
        """True for the node of rank 0, which writes the run's config and result."""
        return self.rank == 0


def scontrol(*arguments: str) -> str:
    """Return the output of SLURM's `scontrol`, or refuse if it fails."""
    try:
        return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise Refusal(f"`scontrol {' '.join(arguments)}` failed: {getattr(error, 'stderr', error)}".strip()) from error


def find_node(hardware: HardwareConfig) -> Node:
    """Return this node's rank and rendezvous address, from NODE_RANK, MASTER_ADDR and MASTER_PORT, or from SLURM.

    A run on several nodes is refused if neither gives them.
    """
    environment = os.environ
    if hardware.nodes == 1:
        return Node()
    in_slurm = "SLURM_JOB_NODELIST" in environment and "SLURM_STEP_ID" in environment
    if not in_slurm and not {"MASTER_ADDR", "NODE_RANK"} <= environment.keys():
        raise Refusal(f"hardware={hardware.name} spans {hardware.nodes} nodes. {MULTI_NODE_ADVICE}")
    if "NODE_RANK" not in environment and environment.get("SLURM_NTASKS") != str(hardware.nodes):
        raise Refusal(
            f"srun started {environment.get('SLURM_NTASKS')} tasks, and hardware={hardware.name} needs one on each of "
            f"{hardware.nodes} nodes. Use --nodes={hardware.nodes} --ntasks-per-node=1."
        )

    if "NODE_RANK" in environment:
        rank = _read_number("NODE_RANK", range(hardware.nodes))
    else:
        rank = _read_number("SLURM_NODEID", range(hardware.nodes))
    if "MASTER_PORT" in environment:
        port = _read_number("MASTER_PORT", range(1, 2**16))
    elif in_slurm:  # jobs that share a first node must not share a port
        port = SLURM_PORTS[int(environment["SLURM_JOB_ID"]) % len(SLURM_PORTS)]
    else:
        port = DEFAULT_PORT
    return Node(rank, environment.get("MASTER_ADDR") or _first_slurm_address(), port)


def _read_number(variable: str, allowed: range) -> int:
    """Return the number in an environment variable, or refuse one outside `allowed`."""
    text = os.environ.get(variable, "")
    if not text.isdecimal() or int(text) not in allowed:
        raise Refusal(f"{variable}={text} must be a number from {allowed[0]} to {allowed[-1]}.")
    return int(text)


def _first_slurm_address() -> str:
    """Return the network address of the SLURM job's first node, whose SLURM name need not be a host name."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    name = scontrol("show", "hostnames", nodes).split()[0]
    address = re.search(r"\bNodeAddr=(\S+)", scontrol("show", "node", name))
    if address is None:
        return name
    return address[1]
