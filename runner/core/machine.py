"""What this machine has."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from runner.core.gpus import BF16_SINCE, dtypes_of

GIB = 2**30


@dataclass(frozen=True)
class Machine:
    gpus: tuple[str, ...] = ()
    gpu_memory_gib: float = 0.0
    gpu_has_bf16: bool = True
    cpus: int = 1
    memory_gib: float = 0.0
    gpu_capabilities: tuple[tuple[int, int], ...] = ()
    torch_architectures: tuple[str, ...] = ()  # what the installed torch was compiled for, such as sm_80

    @property
    def gpu_dtypes(self) -> list[str]:
        return dtypes_of(self.gpu_has_bf16)

    def has_kernels_for(self, capability: tuple[int, int]) -> bool:
        """Machine code serves the later GPUs of its generation, and PTX all later ones. ROCm's is not judged."""
        built = [
            (kind, divmod(int(number), 10))
            for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(self.torch_architectures))
        ]
        return not built or any(
            version <= capability and (kind == "compute" or version[0] == capability[0]) for kind, version in built
        )

    def __str__(self) -> str:
        gpus = ", ".join(f"{self.gpus.count(name)} x {name}" for name in sorted(set(self.gpus))) or "no GPU"
        return f"{gpus}, {self.cpus} CPU cores and {self.memory_gib:.0f} GiB of memory"


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _host_memory_gib() -> float:
    total = psutil.virtual_memory().total
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's
    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
        total = min(total, int(text))
    if (mib := os.environ.get("SLURM_MEM_PER_NODE", "")).isdigit() and int(mib):  # 0: all of the node's
        total = min(total, int(mib) * 2**20)
    return total / GIB


def detect_machine() -> Machine:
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
