"""Espalier from Python: `runner.run(runner.RunConfig(...))`. Each name is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

# Type checkers and editors cannot follow `__getattr__`. A test holds these names to those that it gives.
if TYPE_CHECKING:
    from runner.api.choosing import compare as compare
    from runner.api.choosing import multirun as multirun
    from runner.api.choosing import race as race
    from runner.api.converting import convert as convert
    from runner.api.overrides import compose as compose
    from runner.api.results import ComparisonResult as ComparisonResult
    from runner.api.results import RunResult as RunResult
    from runner.api.trained import chat as chat
    from runner.api.trained import export as export
    from runner.api.trained import generate as generate
    from runner.api.trained import generate_file as generate_file
    from runner.api.training import plan as plan
    from runner.api.training import run as run
    from runner.config.plugins import Plugin as Plugin
    from runner.config.plugins import Tracker as Tracker
    from runner.config.rule import Facts as Facts
    from runner.config.rule import Problem as Problem
    from runner.config.rule import Rule as Rule
    from runner.config.schema import RunConfig as RunConfig
    from runner.config.sections.data import DataConfig as DataConfig
    from runner.config.sections.data import RetainConfig as RetainConfig
    from runner.config.sections.data import SourceConfig as SourceConfig
    from runner.config.sections.engine import EngineConfig as EngineConfig
    from runner.config.sections.engine import RolloutConfig as RolloutConfig
    from runner.config.sections.hardware import HardwareConfig as HardwareConfig
    from runner.config.sections.hardware import KernelsConfig as KernelsConfig
    from runner.config.sections.model import AdapterConfig as AdapterConfig
    from runner.config.sections.model import ModelConfig as ModelConfig
    from runner.config.sections.train import RaceConfig as RaceConfig
    from runner.config.sections.train import TrainConfig as TrainConfig
    from runner.config.sections.train import WandbConfig as WandbConfig
    from runner.core.errors import Refusal as Refusal
    from runner.core.errors import RunFailed as RunFailed
    from runner.core.errors import RunInterrupted as RunInterrupted
    from runner.core.options import option as option
    from runner.methods.base import Loss as Loss
    from runner.methods.base import Method as Method
    from runner.methods.base import Scores as Scores
    from runner.methods.cpo import CPO as CPO
    from runner.methods.distill import Distill as Distill
    from runner.methods.dpo import DPO as DPO
    from runner.methods.grpo import GDPO as GDPO
    from runner.methods.grpo import GRPO as GRPO
    from runner.methods.ipo import IPO as IPO
    from runner.methods.kto import KTO as KTO
    from runner.methods.online import OnlineMethod as OnlineMethod
    from runner.methods.orpo import ORPO as ORPO
    from runner.methods.reward import Reward as Reward
    from runner.methods.rloo import RLOO as RLOO
    from runner.methods.sft import SFT as SFT
    from runner.methods.sft import Pretrain as Pretrain
    from runner.methods.simpo import SimPO as SimPO

    __version__: str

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


def _import_name(name: str) -> Any:
    """Import and return a public name."""
    if name == "__version__":
        return importlib.import_module("runner.core.version").VERSION
    if name == "__all__":
        return list(_modules_by_name())
    if name.startswith("_") or name not in _modules_by_name():
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(importlib.import_module(_modules_by_name()[name]), name)


def __dir__() -> list[str]:
    """List the public names too, although they have not been imported."""
    return sorted([*globals(), *_modules_by_name(), "__version__"])


# A type checker that saw this would take every misspelled name for Any.
if not TYPE_CHECKING:
    __getattr__ = _import_name
