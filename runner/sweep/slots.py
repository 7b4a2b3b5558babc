"""Shares this machine's GPUs, cores and memory among the jobs that run at one time."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from runner.config.schema import RunConfig
from runner.core.machine import Machine

USABLE_MEMORY = 0.8  # the share of the machine's memory that the jobs' estimates may add up to


@dataclass(frozen=True)
class Resources:
    """What one job needs. Cores and memory are minimums, and count only for a job on the CPU."""

    gpus: int = 0
    processes: int = 1
    cores: int = 1
    memory_gib: float = 0.0


@dataclass(frozen=True, eq=False)
class Slot:
    """The GPUs and cores that one running job has been given."""

    resources: Resources
    gpus: tuple[str, ...]
    cores: tuple[int, ...]

    @property
    def environment(self) -> dict[str, str]:
        """Return the variables that confine a job to this slot."""
        # More threads than cores would spin while they wait for each other.
        threads = max(len(self.cores) // self.resources.processes, 1)
        requested = os.environ.get("OMP_NUM_THREADS", "")
        if requested.isdecimal():
            threads = max(min(threads, int(requested)), 1)
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus), "OMP_NUM_THREADS": str(threads)}

    def __str__(self) -> str:
        """Return how the table of progress names the slot."""
        if self.gpus:
            return f"GPU {','.join(self.gpus)}"
        if len(self.cores) == 1:
            return f"core {self.cores[0]}"
        return f"{len(self.cores)} cores"


class SlotPool:
    """Hands out slots for as long as the machine has room. Jobs never share a GPU."""

    def __init__(self, machine: Machine, limit: int | str, cores: Sequence[int] | None = None) -> None:
        """Record the machine's GPUs, cores and memory.

        `limit` is `sweep_parallel`. If it is a number, it overrules the estimates for cores and memory.
        """
        visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
        self.gpus = visible[: len(machine.gpus)] or [str(index) for index in range(len(machine.gpus))]
        self.cores = list(cores or _allowed_cores(machine))
        self.memory_gib = machine.memory_gib * USABLE_MEMORY
        self.limit = None if isinstance(limit, str) else limit
        self.taken: list[Slot] = []

    def with_gpu_share(self, config: RunConfig, job_count: int) -> RunConfig:
        """Return the config with `hardware.processes` set to an even share of the GPUs, if it is unset in a DDP job.

        The number of processes does not change what a step computes.
        """
        hardware = config.hardware
        is_replicated = hardware.strategy == "ddp" and hardware.context_parallel == 1 and not config.rollout.gpus
        if hardware.processes is not None or hardware.device == "cpu" or not self.gpus or not is_replicated:
            return config
        side_by_side = min(self.limit or job_count, job_count)
        processes = max(len(self.gpus) // side_by_side, 1)
        return replace(config, hardware=replace(hardware, processes=processes))

    def concurrent_job_count(self, jobs: Sequence[Resources]) -> int:
        """Return how many of these jobs, in order, would start together."""
        count = 1
        while count < len(jobs) and self._has_room_for(jobs[: count + 1]):
            count += 1
        return count

    def acquire(self, waiting: Sequence[Resources]) -> Slot | None:
        """Reserve and return a slot for the first of the waiting jobs, or return None if there is no room yet."""
        resources = waiting[0]
        running = [slot.resources for slot in self.taken]
        if running and not self._has_room_for([*running, resources]):
            return None

        core_count = max(len(self.cores) // self.concurrent_job_count([*running, *waiting]), resources.cores)
        users = {core: sum(core in slot.cores for slot in self.taken) for core in self.cores}
        cores = [core for core in self.cores if users[core] == 0][:core_count]
        if not cores:  # `limit` allows more jobs than there are cores, so the least used one is shared
            cores = [min(self.cores, key=lambda core: users[core])]
        free_gpus = [gpu for gpu in self.gpus if all(gpu not in slot.gpus for slot in self.taken)]

        slot = Slot(resources, tuple(free_gpus[: resources.gpus]), tuple(cores))
        self.taken.append(slot)
        return slot

    def release(self, slot: Slot) -> None:
        """Free a slot's GPUs and cores."""
        self.taken.remove(slot)

    def _has_room_for(self, jobs: Sequence[Resources]) -> bool:
        """True if all these jobs can run at one time."""
        if sum(job.gpus for job in jobs) > len(self.gpus):
            return False
        if self.limit:
            return len(jobs) <= self.limit
        on_cpu = [job for job in jobs if not job.gpus]
        has_cores = sum(job.cores for job in on_cpu) <= len(self.cores)
        return has_cores and sum(job.memory_gib for job in on_cpu) <= self.memory_gib


def _allowed_cores(machine: Machine) -> list[int]:
    """Return the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(machine.cpus))
