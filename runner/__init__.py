"""Espalier from Python: `runner.run(runner.RunConfig(...))`. Each name is imported when it is first used."""

import importlib
from typing import Any

_EXPORTS = {
    "runner.api.training": ("run", "plan"),
    "runner.api.choosing": ("multirun", "race", "compare"),
    "runner.api.overrides": ("compose",),
    "runner.api.results": ("RunResult", "ComparisonResult"),
    "runner.api.trained": ("export", "generate", "generate_file", "chat"),
    "runner.api.converting": ("convert",),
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


def _modules_by_name() -> dict[str, str]:
    """Return the module that defines each public name. The built-in methods' classes are among them."""
    modules = {}
    for module, names in _EXPORTS.items():
        modules.update(dict.fromkeys(names, module))
    for method in importlib.import_module("runner.methods.registry").METHODS.values():
        modules[method.__name__] = method.__module__
    return modules


def __getattr__(name: str) -> Any:
    """Import and return a public name."""
    if name == "__all__":
        return list(_modules_by_name())
    if name.startswith("_") or name not in _modules_by_name():
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(_modules_by_name()[name]), name)


def __dir__() -> list[str]:
    """List the public names too, although they have not been imported."""
    return sorted([*globals(), *_modules_by_name()])
