"""Estimates a run's memory against what its hardware has."""

from dataclasses import dataclass, replace

from runner.check.memory.activations import compute_width
from runner.check.memory.estimate import Estimate
from runner.check.memory.fit import Sizer, default_pack_tokens
from runner.check.memory.workload import Workload
from runner.check.model_files import ModelFiles
from runner.config.schema import RunConfig
from runner.core.machine import Machine
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.models.base.files import HubUnreachable
from runner.models.base.spec import BaseModelSpec
from runner.models.shape import ModelShape, UnknownShape, preset_shape
from runner.models.start import find_saved
from runner.rewards.classifier import Classifier
from runner.rewards.registry import RewardRegistry
from runner.rewards.reward_model import PackedRewardModel
from runner.scoring.teacher import open_teacher
from runner.specs.from_config import policy_spec


@dataclass(frozen=True)
class Memory:
    estimate: Estimate
    available: float  # bytes for one process; 0: not known
    fix: str | None  # where it does not fit: the cheapest overrides with which it would
    shape: ModelShape


def available_gib(config: RunConfig, machine: Machine, *, launching: bool) -> float:
    hardware = config.hardware
    host = machine.memory_gib if launching else hardware.host_memory_gib or machine.memory_gib
    found = machine.gpu_memory_gib if hardware.device == "cuda" else host / (hardware.processes or 1)
    if hardware.memory_gib is None:
        return found
    return min(hardware.memory_gib, found) if launching else hardware.memory_gib


def size_run(
    config: RunConfig,
    start: BaseModelSpec,
    files: ModelFiles,
    workload: Workload,
    available: float,
    warnings: list[str],
    *,
    is_reachable: bool,
) -> tuple[RunConfig, Memory | None]:
    """Return the config with its pack size, held tokens and recomputed layers chosen, and the estimate for it.

    There is no estimate where the model's sizes cannot be had, and `warnings` is then told why.
    """
    shape = _shape(start, config, files, warnings) if is_reachable else preset_shape(start.path)
    if shape is None:
        if config.train.pack_tokens == "auto" and config.engine.name == "packed":
            config = replace(config, train=replace(config.train, pack_tokens=default_pack_tokens(config, workload)))
        return config, None
    sizer = Sizer(shape, workload, available, _beside(config, files, available, warnings))
    resolved = sizer.resolved(config)
    estimate, fix = sizer.estimate(resolved), None
    if 0 < available < estimate.total and (changes := sizer.cheapest_fix(config)):
        fix = " ".join(map(str, changes))
    return resolved, Memory(estimate, available, fix, shape)


def _shape(start: BaseModelSpec, config: RunConfig, files: ModelFiles, warnings: list[str]) -> ModelShape | None:
    try:
        return files.shape(start, config.model.trust_remote_code)
    except UnknownShape as error:
        if (shape := preset_shape(start.path)) is None:  # a teacher may be out of reach, as the policy may
            warnings.append(str(error))
        return shape


def _beside(config: RunConfig, files: ModelFiles, available: float, warnings: list[str]) -> float:
    """What shares the device with the policy."""
    if not isinstance(config.rl_method, OnlineMethod):
        return 0
    vllm = config.engine.vllm
    total = vllm.gpu_memory_utilization * available if vllm.mode == "colocate" and not vllm.sleep_mode else 0.0
    method = config.rl_method
    models = []
    for scorer in _reward_models(config, method):
        if isinstance(scorer, Classifier):
            total += scorer.parameters * compute_width(config)
        else:
            models.append((find_saved(scorer.saved), True))
    if isinstance(method, Distill) and method.teacher:
        models.append((open_teacher(method, policy_spec(config)).files(), False))
    for model, scalar_head in models:
        if shape := _shape(model, config, files, warnings):
            total += shape.weight_bytes(model.quantization, compute_width(config), scalar_head)
    return total


def _reward_models(config: RunConfig, method: OnlineMethod) -> list[PackedRewardModel | Classifier]:
    try:
        return RewardRegistry().scorers(method.rewards, config.model.trust_remote_code)
    except HubUnreachable:  # the check of the rewards reports it
        return []
