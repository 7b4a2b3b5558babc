"""The `hardware` and `kernels` sections: the machines that a run is for, and the fused kernels that it uses."""

import re
from dataclasses import dataclass, replace

from runner.core.machine import Machine, find_gpu, gpu_name_matches
from runner.core.options import option

MODES = ("auto", "on", "off")
KERNELS = ("head", "lora", "swiglu", "rms_norm", "rope", "onednn", "native")


@dataclass(kw_only=True)
class HardwareConfig:
    """The machines that a run is for, and how it uses them."""

    name: str = "auto"  # the preset's, as plans and reports show it

    # What there is.
    device: str = option("auto", choices=("auto", "cpu", "cuda"))
    nodes: int = option(1, at_least=1)
    processes: int | None = option(None, at_least=1)  # per node; None: one per GPU, or one without GPUs
    gpu: str | None = None  # its name or part of it, such as H200; a known one supplies memory and dtypes
    memory_gib: float | None = option(None, above=0)  # per process; None: what the machine has
    dtypes: list[str] | None = option(None, choices=("fp32", "bf16", "fp16"))  # those it runs well, best first

    # How the run uses it.
    dtype: str = option("auto", choices=("auto", "fp32", "bf16", "fp16"))  # auto: the first of `dtypes`
    strategy: str = option("ddp", choices=("ddp", "fsdp", "zero2", "zero3"))
    cpu_offload: bool = False
    context_parallel: int = option(1, at_least=1)  # the processes that share one pack's tokens

    # What a SLURM job asks for on each node.
    cpus: int | None = option(None, at_least=1)
    host_memory_gib: int | None = option(None, at_least=1)

    @property
    def world_size(self) -> int:
        """Return the number of processes on all nodes."""
        return self.nodes * (self.processes or 1)

    @property
    def data_parallel_size(self) -> int:
        """Return the number of groups of processes that each take their own rows."""
        return max(self.world_size // max(self.context_parallel, 1), 1)

    @property
    def is_resolved(self) -> bool:
        """True if the device, the number of processes and the dtypes are all known."""
        return self.device != "auto" and self.processes is not None and self.dtypes is not None

    @property
    def compute_dtype(self) -> str:
        """Return `dtype`, or for `auto` the best one that the hardware runs well."""
        if self.dtype != "auto":
            return self.dtype
        if self.dtypes:
            return self.dtypes[0]
        return "fp32"

    def resolved_on(self, machine: Machine) -> "HardwareConfig":
        """Return a copy with unset and `auto` keys filled in from the machine, or from a named GPU that it lacks."""
        device = self.device
        if device == "auto":
            device = "cuda" if machine.gpus or self.gpu else "cpu"

        processes = 1
        dtypes = ["fp32"]
        memory_gib = None
        if device == "cuda":
            dtypes = machine.gpu_dtypes
            if not self.gpu or any(gpu_name_matches(name, self.gpu) for name in machine.gpus):
                processes = max(len(machine.gpus), 1)
            elif gpu := find_gpu(self.gpu):
                dtypes = gpu.dtypes
                memory_gib = float(gpu.memory_gib)
        processes = self.processes or processes

        name = self.name
        if self.gpu and name == "auto":
            name = f"{processes}x{self.gpu}"
        return replace(
            self,
            name=name,
            device=device,
            processes=processes,
            dtypes=self.dtypes or dtypes,
            memory_gib=self.memory_gib or memory_gib,
        )


def named_hardware(name: str) -> HardwareConfig | None:
    """Return the hardware for a name such as `h200`, `4xh200` or `2x8xb200` (nodes, GPUs on each, kind), or None."""
    match = re.fullmatch(r"(?:(?:(\d+)x)?(\d+)x)?(.+)", name)
    if match is None:
        return None
    nodes, processes, gpu_name = match.groups()
    gpu = find_gpu(gpu_name)
    if gpu is None:
        return None
    return HardwareConfig(
        name=name,
        device="cuda",
        nodes=int(nodes or 1),
        processes=int(processes or 1),
        gpu=gpu_name,
        memory_gib=gpu.memory_gib,
        dtypes=gpu.dtypes,
    )


@dataclass(kw_only=True)
class KernelsConfig:
    """Which fused kernels the run uses.

    `auto`: on where it applies and gains. `on`: refuse the run if it cannot apply. `off`: plain PyTorch.
    """

    all: str = option("auto", choices=MODES)  # stands in for each key below that is left at auto
    head: str = option("auto", choices=MODES)
    lora: str = option("auto", choices=MODES)
    swiglu: str = option("auto", choices=MODES)
    rms_norm: str = option("auto", choices=MODES)
    rope: str = option("auto", choices=MODES)
    onednn: str = option("auto", choices=MODES)
    native: str = option("auto", choices=MODES)

    def mode(self, kernel: str) -> str:
        """Return a kernel's mode (auto, on or off): its own key's value, or else that of the key `all`."""
        mode: str = getattr(self, kernel)
        if mode != "auto":
            return mode
        if kernel == "native" and self.all == "on":  # which must go on working where there is no C compiler
            return "auto"
        return self.all
