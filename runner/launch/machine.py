"""What this machine has."""

import os
from pathlib import Path

import psutil

from runner.config.hardware import Machine

GIB = 2**30


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _host_memory_gib() -> float:
    total = psutil.virtual_memory().total
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's
    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
        total = min(total, int(text))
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
