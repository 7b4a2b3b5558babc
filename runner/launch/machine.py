"""What this machine has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from runner.config.hardware import HardwareConfig, Machine

GIB = 2**30


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_per_process(hardware: HardwareConfig) -> int:
    return max(min(usable_cpus(), hardware.cpus or usable_cpus()) // (hardware.processes or 1), 1)


@contextmanager
def limited_threads(hardware: HardwareConfig) -> Iterator[None]:
    """Applies hardware.cpus to a process that started without it."""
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
        gpu_has_bf16=all(gpu.major >= 8 for gpu in gpus),
        cpus=usable_cpus(),
        memory_gib=_host_memory_gib(),
    )
