"""The devices and processes that a run computes on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class HardwareSpec:
    """Where a run computes, in which precision, and how the model is spread over its processes."""

    device: str = "cpu"  # cpu or cuda
    compute_dtype: str = "fp32"  # fp32, bf16 or fp16
    tf32: bool = False  # fp32 products may be rounded to TF32

    nodes: int = 1
    processes: int = 1  # on each node
    strategy: str = "ddp"  # ddp, fsdp, zero2 or zero3
    cpu_offload: bool = False
    context_parallel: int = 1  # this many neighbouring processes split each pack

    memory_gib: float | None = None  # the most that a process may use; None: no limit but the machine's
    cpus: int | None = None  # the most cores that a node's processes may use together; None: likewise

    @property
    def world_size(self) -> int:
        """Return the number of processes on all nodes."""
        return self.nodes * self.processes

    @property
    def data_parallel_size(self) -> int:
        """Return the number of shares that a step's rows are divided into."""
        return max(self.world_size // self.context_parallel, 1)
