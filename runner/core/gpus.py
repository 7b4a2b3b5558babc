"""What is known of NVIDIA's GPUs by name, so that a run can be planned on a machine without them."""

import re
from dataclasses import dataclass, replace

BF16_SINCE = (8, 0)


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float  # of its commonest size
    capability: tuple[int, int]

    @property
    def dtypes(self) -> list[str]:
        return dtypes_of(self.capability >= BF16_SINCE)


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


def dtypes_of(has_bf16: bool) -> list[str]:
    return ["bf16", "fp16", "fp32"] if has_bf16 else ["fp16", "fp32"]


def find_gpu(name: str) -> Gpu | None:
    """By the name that people or the driver give it: `rtx5090`, `A100-40GB`, `NVIDIA H100 80GB HBM3`."""
    words = _words(name)
    named = [gpu for gpu in GPUS if _words(gpu.name) <= words]
    if not named:
        return None
    gpu, size = max(named, key=lambda gpu: len(gpu.name)), _size(name)
    # A size that is only the advertised form of the known one, as in H200-141GB, changes nothing.
    return replace(gpu, memory_gib=size) if size and abs(size / gpu.memory_gib - 1) > 0.1 else gpu


def is_named(found: str, wanted: str) -> bool:
    """Whether the GPU that the driver calls `found` is one that `wanted` names. An A10 is not an A100."""
    if find_gpu(wanted) is None or (gpu := find_gpu(found)) is None:
        return wanted.lower() in found.lower()
    size = _size(wanted)
    return {word for word in _words(wanted) if not _size(word)} <= _words(found) and (
        size is None or abs(size / gpu.memory_gib - 1) <= 0.1
    )


def _words(name: str) -> set[str]:
    spaced = re.sub(r"nvidia|geforce|tesla|rtx|(?<=pro)(?=\d)|(?<=\d)(?=ada|nvl)", " ", name.lower())
    return set(re.findall(r"[a-z0-9]+", spaced))


def _size(name: str) -> int | None:
    match = re.search(r"(?<![a-z0-9])(\d{1,3}) ?gi?b?\b", name.lower())
    return int(match[1]) if match else None
