"""The `hardware` section, and what a machine really has."""

from dataclasses import dataclass, replace

from runner.config.fields import option


@dataclass
class HardwareConfig:
    name: str = "auto"
    device: str = option("auto", choices=("auto", "cpu", "cuda"))
    nodes: int = option(1, at_least=1)
    processes: int | None = option(None, at_least=1)  # per node; None: one per GPU, or one without GPUs
    gpu: str | None = None  # part of the GPU's name, such as A100
    memory_gib: float | None = option(None, above=0)  # per process; None: what the machine has
    dtype: str = option("auto", choices=("auto", "fp32", "bf16", "fp16"))
    dtypes: list[str] | None = option(None, choices=("fp32", "bf16", "fp16"))  # those it runs well, best first
    strategy: str = option("ddp", choices=("ddp", "fsdp", "zero2", "zero3"))
    cpu_offload: bool = False
    context_parallel: int = option(1, at_least=1)
    # What a SLURM job asks for on each node.
    cpus: int | None = option(None, at_least=1)
    host_memory_gib: int | None = option(None, at_least=1)

    @property
    def world_size(self) -> int:
        return self.nodes * (self.processes or 1)

    @property
    def data_parallel_size(self) -> int:
        return max(self.world_size // max(self.context_parallel, 1), 1)

    @property
    def is_resolved(self) -> bool:
        return self.device != "auto" and self.processes is not None and self.dtypes is not None

    @property
    def compute_dtype(self) -> str:
        return (self.dtypes or ["fp32"])[0] if self.dtype == "auto" else self.dtype

    def resolved_on(self, machine: "Machine") -> "HardwareConfig":
        """Fill in from the machine what the config leaves open."""
        device = self.device if self.device != "auto" else "cuda" if machine.gpus else "cpu"
        on_gpus = device == "cuda"
        processes = self.processes or (max(len(machine.gpus), 1) if on_gpus else 1)
        dtypes = self.dtypes or (machine.gpu_dtypes if on_gpus else ["fp32"])
        return replace(self, device=device, processes=processes, dtypes=dtypes)


@dataclass(frozen=True)
class Machine:
    gpus: tuple[str, ...] = ()
    gpu_memory_gib: float = 0.0
    gpu_has_bf16: bool = True
    cpus: int = 1
    memory_gib: float = 0.0

    @property
    def gpu_dtypes(self) -> list[str]:
        return ["bf16", "fp16", "fp32"] if self.gpu_has_bf16 else ["fp16", "fp32"]

    def __str__(self) -> str:
        gpus = ", ".join(f"{self.gpus.count(name)} x {name}" for name in sorted(set(self.gpus))) or "no GPU"
        return f"{gpus}, {self.cpus} CPU cores and {self.memory_gib:.0f} GiB of memory"
