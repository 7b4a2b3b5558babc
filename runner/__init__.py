"""Espalier from Python: `runner.run(runner.RunConfig(...))`. Each name is imported when it is first used."""

import importlib
from typing import Any

_EXPORTS = {
    "runner.api": ("run", "plan", "compare", "export", "generate", "generate_file", "chat", "convert"),
    "runner.config.schema": ("RunConfig",),
    "runner.config.sections.model": ("ModelConfig", "AdapterConfig"),
    "runner.config.sections.train": ("TrainConfig", "RaceConfig", "WandbConfig"),
    "runner.config.sections.data": ("DataConfig", "SourceConfig", "RetainConfig"),
    "runner.config.sections.engine": ("EngineConfig", "RolloutConfig"),
    "runner.config.sections.hardware": ("HardwareConfig", "KernelsConfig"),
    "runner.core.options": ("option",),
    "runner.config.rule": ("Rule", "Problem", "Facts"),
    "runner.core.errors": ("Refusal", "RunFailed", "RunInterrupted"),
    "runner.methods.base": ("Method", "Scores", "Loss"),
    "runner.methods.online": ("OnlineMethod",),
    "runner.config.plugins": ("Plugin", "Tracker"),
}


def _homes() -> dict[str, str]:
    methods = importlib.import_module("runner.methods.registry").METHODS.values()
    named = {name: module for module, names in _EXPORTS.items() for name in names}
    return named | {method.__name__: method.__module__ for method in methods}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return list(_homes())
    if name.startswith("_") or name not in _homes():
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(_homes()[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_homes()])
