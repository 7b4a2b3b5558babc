"""Estimates a run's memory against what its hardware has."""

from dataclasses import dataclass
from pathlib import Path

from runner.config.hardware import Machine
from runner.config.schema import RunConfig
from runner.methods.online import OnlineMethod
from runner.models.memory.activations import compute_width
from runner.models.memory.estimate import GIB, Estimate
from runner.models.memory.fit import Sizer, default_pack_tokens
from runner.models.memory.shape import Shape, preset_shape, shape_of
from runner.models.memory.workload import Workload
from runner.models.start import Start, read_json
from runner.rollout.rewards import reward_model_folder


@dataclass(frozen=True)
class Memory:
    estimate: Estimate
    available: float  # bytes for one process; 0: not known
    fix: str | None  # where it does not fit: the cheapest overrides with which it would
    shape: Shape


def available_gib(config: RunConfig, machine: Machine, *, launching: bool) -> float:
    hardware = config.hardware
    host = machine.memory_gib if launching else hardware.host_memory_gib or machine.memory_gib
    found = machine.gpu_memory_gib if hardware.device == "cuda" else host / (hardware.processes or 1)
    if hardware.memory_gib is None:
        return found
    return min(hardware.memory_gib, found) if launching else hardware.memory_gib


def size_run(
    config: RunConfig, start: Start, workload: Workload, available: float, *, is_reachable: bool
) -> tuple[RunConfig, Memory | None]:
    """The config with its pack size resolved, and the estimate if the model's sizes can be had."""
    shape = shape_of(start, config) if is_reachable else preset_shape(start.base)
    if shape is None:
        if config.train.pack_tokens == "auto" and config.engine.name == "packed":
            config.train.pack_tokens = default_pack_tokens(config, workload)
        return config, None
    sizer = Sizer(shape, workload, available, _beside(config, available))
    resolved = sizer.resolved(config)
    estimate, fix = sizer.estimate(resolved), None
    if 0 < available < estimate.total and (changes := sizer.cheapest_fix(config)):
        fix = " ".join(map(str, changes))
    return resolved, Memory(estimate, available, fix, shape)


def _beside(config: RunConfig, available: float) -> float:
    """What shares the device with the policy."""
    if not isinstance(config.rl_method, OnlineMethod):
        return 0
    vllm = config.engine.vllm
    total = vllm.gpu_memory_utilization * available if vllm.mode == "colocate" and not vllm.sleep_mode else 0.0
    for folder in filter(None, map(reward_model_folder, config.rl_method.rewards)):
        shape = shape_of(Start(_base_of(folder), None), config)
        total += (shape.parameters - shape.untied_head) * compute_width(config) if shape else 0
    return total


def _base_of(folder: Path) -> str:
    adapter = folder / "adapter_config.json"
    return str(read_json(adapter).get("base_model_name_or_path") if adapter.is_file() else folder)


def in_gib(memory: Memory) -> tuple[float, float, float]:
    return memory.estimate.least / GIB, memory.estimate.total / GIB, memory.available / GIB
