"""Holds a run's config to the limits that it has learned from running out of memory."""

from dataclasses import replace
from typing import Any

from runner.config.schema import RunConfig
from runner.config.storage import training_keys
from runner.launch.length_change import SCHEDULE_KEYS
from runner.runs.folder import RunFolder
from runner.runs.memory_limits import MemoryLimits, OutOfMemoryRecord


def limits_in_force(config: RunConfig, folder: RunFolder) -> MemoryLimits:
    """Return the limits in the run's folder, or none if `train.shrink_packs` is off."""
    if not config.train.shrink_packs:
        return MemoryLimits()
    return OutOfMemoryRecord.read(folder).limits


def within_limits(config: RunConfig, limits: MemoryLimits) -> RunConfig:
    """Return a copy of the resolved config in which no setting is above its limit."""
    train = replace(
        config.train,
        pack_tokens=_capped(config.train.pack_tokens, limits.pack_tokens),
        held_tokens=_capped(config.train.held_tokens, limits.held_tokens),
    )
    if limits.recomputes_all:
        train = replace(train, gradient_checkpointing=True, recomputed_layers="all")
    engine = replace(config.engine, micro_batch=_capped(config.engine.micro_batch, limits.micro_batch))
    rollout = replace(config.rollout, cache_gib=_capped(config.rollout.cache_gib, limits.cache_gib))
    return replace(config, train=train, engine=engine, rollout=rollout)


def _capped(setting: Any, limit: float | None) -> Any:
    """Return the lower of a setting and its limit. A setting that is no number, such as `auto`, gives way."""
    if limit is None:
        return setting
    if isinstance(setting, int | float):
        return min(setting, limit)
    return limit


def forget_outdated_limits(folder: RunFolder, config: RunConfig) -> None:
    """Delete the folder's limits if they were learned on other hardware or by another run than that of `config`."""
    if folder.out_of_memory_file.exists() and not has_limits_for(folder, config):
        folder.out_of_memory_file.unlink()


def has_limits_for(folder: RunFolder, config: RunConfig) -> bool:
    """True if the folder has limits that were learned by the run of `config`, on its hardware."""
    if not folder.out_of_memory_file.exists():
        return False
    return _what_decides_memory(folder.read_config()) == _what_decides_memory(config)


def describe_limits(limits: MemoryLimits, folder: RunFolder) -> str:
    """Return the warning that a run is held to these limits."""
    return (
        f"The run has run out of memory before, so it is held to {limits}. "
        f"Delete {folder.out_of_memory_file} to lift that."
    )


def _what_decides_memory(config: RunConfig) -> list[Any]:
    """Return the settings under which a limit holds."""
    hardware = config.hardware
    devices = [hardware.name, hardware.device, hardware.world_size, hardware.memory_gib, hardware.compute_dtype]
    sharding = [hardware.strategy, hardware.context_parallel, hardware.cpu_offload]
    keys = {key: value for key, value in training_keys(config).items() if key not in SCHEDULE_KEYS}
    return [*devices, *sharding, keys]
