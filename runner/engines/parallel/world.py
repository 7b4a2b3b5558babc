"""This process's place among the job's processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from runner.core.errors import RunFailed
from runner.specs.training import HardwareSpec

T = TypeVar("T")

# Others wait while one process downloads or saves a large model.
TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class World:
    """This process's device and rank, and the collective operations between all processes of the job.

    Under context parallelism, neighbouring processes work on the same rows. Together they are one data-parallel rank.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None  # gloo, so that exchanging Python values never waits for a GPU
    context_size: int = 1  # this many neighbouring processes split each pack, and so have one share of a step

    @property
    def data_parallel_rank(self) -> int:
        """Return the index of this process's share of a step's rows."""
        return self.rank // self.context_size

    @property
    def is_first(self) -> bool:
        """True on rank 0, which writes the run's files."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return every process's value, on every process, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def gather_on(self, rank: int, value: T) -> list[T]:
        """Return every process's value, in rank order, on process `rank`, and an empty list on the others."""
        if self.size == 1:
            return [value]
        if self.rank != rank:
            dist.gather_object(value, dst=rank, group=self.host_group)
            return []
        values: list[Any] = [None] * self.size
        dist.gather_object(value, values, dst=rank, group=self.host_group)
        return values

    def gather_data_parallel(self, value: T) -> list[T]:
        """Return one value for each data-parallel rank, from its first process, on every process."""
        return self.gather(value)[:: self.context_size]

    def all_reduce_max(self, count: int) -> int:
        """Return the largest `count` of any process, such as the most passes that one has to make."""
        return max(self.gather(count))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum the tensor over all processes, in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def for_another_thread(self) -> "World":
        """Return a copy with its own host group, as calls in one group must not overlap. Every process calls it."""
        return replace(self, host_group=dist.new_group(backend="gloo", timeout=TIMEOUT))

    def barrier(self) -> None:
        """Block until every process has called this."""
        self.gather(None)

    def reset_peak_memory(self) -> None:
        """Start measuring `peak_memory_mib` from now."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        else:
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")

    def peak_memory_mib(self) -> float:
        """Return the largest peak of any process: allocated on its GPU, or resident on the host."""
        if self.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self.device)
        else:
            peak = _peak_resident_bytes()
        return round(self.all_reduce_max(peak) / 2**20, 1)


def _peak_resident_bytes() -> int:
    """Return the most host memory that this process has held."""
    status = Path("/proc/self/status")
    if status.exists():
        return next(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith("VmHWM")) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS


@contextmanager
def join_world(hardware: HardwareSpec) -> Iterator[World]:
    """Select this process's device, and join the process group for the length of the block."""
    device = torch.device("cpu")
    backend = "gloo"
    if hardware.device == "cuda":
        local_rank = 0
        if hardware.world_size > 1:
            local_rank = int(os.environ["LOCAL_RANK"])
        device = torch.device("cuda", local_rank)
        backend = "cuda:nccl,cpu:gloo"
        torch.cuda.set_device(device)
        torch.cuda.init()  # the memory statistics do not start CUDA by themselves
    if hardware.world_size == 1:
        yield World(device)
        return

    owns_group = not dist.is_initialized()
    if owns_group:
        dist.init_process_group(backend, timeout=TIMEOUT)
    if dist.get_world_size() != hardware.world_size:
        raise RunFailed(f"{dist.get_world_size()} processes started, and the run asks for {hardware.world_size}.")
    host_group = dist.new_group(backend="gloo", timeout=TIMEOUT)
    yield World(device, dist.get_rank(), dist.get_world_size(), host_group, hardware.context_parallel)
    if owns_group:  # not after an error, when the others may never arrive
        dist.destroy_process_group()
