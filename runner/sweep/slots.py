"""Shares this machine's GPUs, cores and memory among the jobs that run at one time."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from runner.config.schema import RunConfig
from runner.core.machine import Machine

USABLE_MEMORY = 0.8


@dataclass(frozen=True)
class Needs:
    gpus: int = 0
    processes: int = 1
    cores: int = 1  # at least, of a job on the CPU
    memory_gib: float = 0.0  # likewise


@dataclass(frozen=True, eq=False)
class Slot:
    needs: Needs
    gpus: tuple[str, ...]
    cores: tuple[int, ...]

    @property
    def environment(self) -> dict[str, str]:
        """More threads than cores would spin while they wait for each other."""
        threads = max(len(self.cores) // self.needs.processes, 1)
        if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            threads = max(min(threads, int(asked)), 1)
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus), "OMP_NUM_THREADS": str(threads)}

    def __str__(self) -> str:
        if self.gpus:
            return f"GPU {','.join(self.gpus)}"
        return f"core {self.cores[0]}" if len(self.cores) == 1 else f"{len(self.cores)} cores"


class Slots:
    def __init__(self, machine: Machine, limit: int | str, cores: Sequence[int] | None = None) -> None:
        """A `limit` that is a number overrules the estimates for cores and memory. Jobs never share a GPU."""
        visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
        self.gpus = visible[: len(machine.gpus)] or [str(index) for index in range(len(machine.gpus))]
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(machine.cpus)
        self.cores, self.memory_gib = list(cores or sorted(allowed)), machine.memory_gib * USABLE_MEMORY
        self.limit = None if isinstance(limit, str) else limit
        self.taken: list[Slot] = []

    def with_its_gpus(self, config: RunConfig, jobs: int) -> RunConfig:
        """Where the config leaves that open, each job takes its share of the GPUs. A step is the same on any number."""
        hardware = config.hardware
        is_whole_on_each = hardware.strategy == "ddp" and hardware.context_parallel == 1 and not config.rollout.gpus
        if hardware.processes is not None or hardware.device == "cpu" or not self.gpus or not is_whole_on_each:
            return config
        processes = max(len(self.gpus) // min(self.limit or jobs, jobs), 1)
        return replace(config, hardware=replace(hardware, processes=processes))

    def at_a_time(self, jobs: Sequence[Needs]) -> int:
        """How many of these, in order, would start together."""
        count = 1
        while count < len(jobs) and self._fit(jobs[: count + 1]):
            count += 1
        return count

    def take(self, waiting: Sequence[Needs]) -> Slot | None:
        """For the first of those that wait, or None if it has to wait on."""
        needs, running = waiting[0], [slot.needs for slot in self.taken]
        if running and not self._fit([*running, needs]):
            return None
        share = max(len(self.cores) // self.at_a_time([*running, *waiting]), needs.cores)
        users = {core: sum(core in slot.cores for slot in self.taken) for core in self.cores}
        cores = [core for core in self.cores if not users[core]][:share] or [min(self.cores, key=users.__getitem__)]
        gpus = [gpu for gpu in self.gpus if all(gpu not in slot.gpus for slot in self.taken)][: needs.gpus]
        self.taken.append(Slot(needs, tuple(gpus), tuple(cores)))
        return self.taken[-1]

    def give_back(self, slot: Slot) -> None:
        self.taken.remove(slot)

    def _fit(self, jobs: Sequence[Needs]) -> bool:
        if sum(job.gpus for job in jobs) > len(self.gpus):
            return False
        if self.limit:
            return len(jobs) <= self.limit
        on_cpu = [job for job in jobs if not job.gpus]
        has_cores = sum(job.cores for job in on_cpu) <= len(self.cores)
        return has_cores and sum(job.memory_gib for job in on_cpu) <= self.memory_gib
