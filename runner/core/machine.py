"""Knows NVIDIA's GPUs by name, for planning without them, and detects this machine's GPUs, cores and memory."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

BF16_SINCE = (8, 0)

GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    """A model of GPU, with its usable memory and its CUDA compute capability."""

    name: str
    memory_gib: float  # of its commonest size
    capability: tuple[int, int]

    @property
    def dtypes(self) -> list[str]:
        """Return the dtypes that this GPU can train in, the best first."""
        return supported_dtypes(self.capability >= BF16_SINCE)


# Some data-centre cards are sold in decimal gigabytes, or keep part of their memory for error correction.
GPUS = (
    Gpu("V100", 16, (7, 0)),
    Gpu("T4", 15, (7, 5)),
    Gpu("A100", 80, (8, 0)),
    Gpu("A800", 80, (8, 0)),
    Gpu("A30", 24, (8, 0)),
    Gpu("A10", 22, (8, 6)),
    Gpu("A10G", 22, (8, 6)),
    Gpu("A40", 45, (8, 6)),
    Gpu("RTX A4000", 16, (8, 6)),
    Gpu("RTX A5000", 24, (8, 6)),
    Gpu("RTX A6000", 48, (8, 6)),
    Gpu("RTX 3060", 12, (8, 6)),
    Gpu("RTX 3080", 10, (8, 6)),
    Gpu("RTX 3090", 24, (8, 6)),
    Gpu("L4", 22, (8, 9)),
    Gpu("L40", 45, (8, 9)),
    Gpu("L40S", 45, (8, 9)),
    Gpu("RTX 4070", 12, (8, 9)),
    Gpu("RTX 4080", 16, (8, 9)),
    Gpu("RTX 4090", 24, (8, 9)),
    Gpu("RTX 6000 Ada", 48, (8, 9)),
    Gpu("H100", 80, (9, 0)),
    Gpu("H100 NVL", 93, (9, 0)),
    Gpu("H800", 80, (9, 0)),
    Gpu("H20", 95, (9, 0)),
    Gpu("H200", 140, (9, 0)),
    Gpu("GH200", 95, (9, 0)),
    Gpu("B200", 179, (10, 0)),
    Gpu("GB200", 185, (10, 0)),
    Gpu("B300", 268, (10, 3)),
    Gpu("RTX 5080", 16, (12, 0)),
    Gpu("RTX 5090", 32, (12, 0)),
    Gpu("RTX PRO 6000", 95, (12, 0)),
)


def supported_dtypes(has_bf16: bool) -> list[str]:
    """Return the dtypes that a GPU can train in, the best first."""
    if has_bf16:
        return ["bf16", "fp16", "fp32"]
    return ["fp16", "fp32"]


def find_gpu(name: str) -> Gpu | None:
    """Return the known GPU for a name such as `rtx5090`, `A100-40GB` or `NVIDIA H100 80GB HBM3`, or None."""
    words = _name_words(name)
    named = [gpu for gpu in GPUS if _name_words(gpu.name) <= words]
    if not named:
        return None
    gpu = max(named, key=lambda gpu: len(gpu.name))
    size = _size_in_name(name)
    # A size that is only the advertised form of the known one, as in H200-141GB, changes nothing.
    if size and not _has_size(gpu, size):
        return replace(gpu, memory_gib=size)
    return gpu


def gpu_name_matches(found: str, wanted: str) -> bool:
    """True if the driver's GPU name `found` matches the user's name `wanted`. An A10 does not match an A100."""
    gpu = find_gpu(found)
    if gpu is None or find_gpu(wanted) is None:
        return wanted.lower() in found.lower()
    size = _size_in_name(wanted)
    if size is not None and not _has_size(gpu, size):
        return False
    model_words = {word for word in _name_words(wanted) if not _size_in_name(word)}
    return model_words <= _name_words(found)


def _has_size(gpu: Gpu, gigabytes: int) -> bool:
    """True if an advertised size is within a tenth of the GPU's usable memory."""
    return abs(gigabytes / gpu.memory_gib - 1) <= 0.1


def _name_words(name: str) -> set[str]:
    """Return the words of a GPU's name in lower case, without those of its brand."""
    spaced = re.sub(r"nvidia|geforce|tesla|rtx|(?<=pro)(?=\d)|(?<=\d)(?=ada|nvl)", " ", name.lower())
    return set(re.findall(r"[a-z0-9]+", spaced))


def _size_in_name(name: str) -> int | None:
    """Return the gigabytes that a name states, as in `A100-40GB`, or None."""
    match = re.search(r"(?<![a-z0-9])(\d{1,3}) ?gi?b?\b", name.lower())
    if not match:
        return None
    return int(match[1])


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
