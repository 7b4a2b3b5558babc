"""Detects this machine's GPUs, CPU cores and memory."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from runner.core.gpus import BF16_SINCE, supported_dtypes

GIB = 2**30


@dataclass(frozen=True)
class Machine:
    """The hardware that a run is planned for. Of several GPUs, `gpu_memory_gib` is the smallest one's."""

    gpus: tuple[str, ...] = ()
    gpu_memory_gib: float = 0.0
    gpu_has_bf16: bool = True
    cpus: int = 1
    memory_gib: float = 0.0
    gpu_capabilities: tuple[tuple[int, int], ...] = ()
    torch_architectures: tuple[str, ...] = ()  # what the installed torch was compiled for, such as sm_80

    @property
    def gpu_dtypes(self) -> list[str]:
        """Return the dtypes that all of the GPUs can train in, the best first."""
        return supported_dtypes(self.gpu_has_bf16)

    def has_kernels_for(self, capability: tuple[int, int]) -> bool:
        """True if the installed torch can run on a GPU of this compute capability. A build for ROCm is not judged."""
        builds = re.findall(r"(sm|compute)_(\d+)", " ".join(self.torch_architectures))
        if not builds:
            return True
        for kind, number in builds:
            major, minor = divmod(int(number), 10)
            # Machine code (sm) serves the later GPUs of its generation, and PTX (compute) all later ones.
            if (major, minor) <= capability and (kind == "compute" or major == capability[0]):
                return True
        return False

    def __str__(self) -> str:
        """Return the GPUs, CPU cores and memory as a phrase for a message."""
        gpus = ", ".join(f"{self.gpus.count(name)} x {name}" for name in sorted(set(self.gpus))) or "no GPU"
        return f"{gpus}, {self.cpus} CPU cores and {self.memory_gib:.0f} GiB of memory"


def usable_cpus() -> int:
    """Return the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _host_memory_gib() -> float:
    """Return the machine's memory, or the limit of the container or SLURM job if that is lower."""
    total = psutil.virtual_memory().total
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's
    if limit.is_file():
        text = limit.read_text().strip()
        if text.isdigit():
            total = min(total, int(text))
    mib = os.environ.get("SLURM_MEM_PER_NODE", "")
    if mib.isdigit() and int(mib):  # 0: all of the node's
        total = min(total, int(mib) * 2**20)
    return total / GIB


def detect_machine() -> Machine:
    """Return what this machine has. It imports torch."""
    import torch

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return Machine(
        gpus=tuple(gpu.name for gpu in gpus),
        gpu_memory_gib=min((gpu.total_memory / GIB for gpu in gpus), default=0.0),
        gpu_has_bf16=all((gpu.major, gpu.minor) >= BF16_SINCE for gpu in gpus),
        cpus=usable_cpus(),
        memory_gib=_host_memory_gib(),
        gpu_capabilities=tuple((gpu.major, gpu.minor) for gpu in gpus),
        torch_architectures=tuple(torch.cuda.get_arch_list()),
    )
