"""Espalier from Python: `runner.run(runner.RunConfig(...))`. Each name is imported when it is first used."""

import importlib
from typing import Any

_EXPORTS = {
    "runner.api": ("run", "plan", "compare", "export", "generate"),
    "runner.config.schema": ("RunConfig", "ModelConfig", "AdapterConfig", "TrainConfig"),
    "runner.config.data": ("DataConfig", "SourceConfig"),
    "runner.config.engine": ("EngineConfig",),
    "runner.config.hardware": ("HardwareConfig",),
    "runner.config.kernels": ("KernelsConfig",),
    "runner.config.tracking": ("WandbConfig",),
    "runner.config.fields": ("option",),
    "runner.config.rules.base": ("Rule", "Problem", "Facts"),
    "runner.errors": ("Refusal", "RunFailed", "RunInterrupted"),
    "runner.methods.base": ("Method", "Scores", "Loss"),
    "runner.methods.online": ("OnlineMethod",),
    "runner.methods.registry": (
        *("SFT", "Pretrain", "Reward", "DPO", "IPO", "ORPO", "SimPO", "CPO", "KTO", "GRPO", "GDPO", "RLOO"),
    ),
    "runner.plugins": ("Plugin",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
