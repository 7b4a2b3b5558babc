"""Defines `RunConfig`, which holds all the sections of a run's settings."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from runner.config.sections.compat import CompatConfig
from runner.config.sections.data import DataConfig, RetainConfig
from runner.config.sections.engine import EngineConfig, RolloutConfig
from runner.config.sections.hardware import HardwareConfig, KernelsConfig
from runner.config.sections.model import AdapterConfig, ModelConfig, QatConfig
from runner.config.sections.train import RaceConfig, TrainConfig, WandbConfig
from runner.core.cache import default_cache_dir
from runner.core.options import option
from runner.methods.base import Method
from runner.methods.dpo import DPO


@dataclass(kw_only=True)
class RunConfig:
    """Everything that a user says about a run. Each field is a top-level key, or a section of keys."""

    # What is trained, on what, and how.
    model: ModelConfig = field(default_factory=ModelConfig)
    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    rl_method: Method = field(default_factory=DPO)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    retain: RetainConfig = field(default_factory=RetainConfig)
    qat: QatConfig = field(default_factory=QatConfig)
    init_from: str | None = None  # a run, checkpoint, export or peft adapter to continue from
    plugins: list[Any] = option(list)  # each a class's path, a mapping of `path` and arguments, or an instance

    # What computes it.
    hardware: HardwareConfig = option(HardwareConfig, incidental=True)
    engine: EngineConfig = field(default_factory=EngineConfig)
    kernels: KernelsConfig = option(KernelsConfig, incidental=True)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    precompute_reference: bool = option(False, incidental=True)  # score every row with the reference before step 1
    skip_memory_check: bool = option(False, incidental=True)

    # Where its results go.
    output_dir: str | None = option(None, incidental=True)  # the run folder; None: a new one under outputs/
    cache_dir: str | None = option(None, incidental=True)  # None: espalier/ in the user's cache folder
    allow_changed_files: bool = option(False, incidental=True)  # resume after an edit, such as a reward's repair
    wandb: WandbConfig = option(WandbConfig, incidental=True)
    tensorboard: bool = option(False, incidental=True)  # events in the run folder's tensorboard/

    # Read only by sweeps and races.
    sweep_parallel: int | str = option("auto", choices=("auto",), at_least=1, incidental=True)  # jobs at a time
    sweep_metric: str | None = option(None, incidental=True)  # what a sweeper plugin optimises
    race: RaceConfig = option(RaceConfig, incidental=True)

    # Set only for the runs of earlier releases.
    compat: CompatConfig = field(default_factory=CompatConfig)

    def with_train(self, **values: Any) -> "RunConfig":
        """Return a copy with these keys of `train` set. It shares its other sections with this config."""
        return replace(self, train=replace(self.train, **values))

    @property
    def learning_rate(self) -> float:
        """Return `train.lr`, or else the method's default for full tuning or for an adapter."""
        if self.train.lr is not None:
            return self.train.lr
        if self.adapter.trains_base:
            return self.rl_method.lr_full
        return self.rl_method.lr_adapter

    @property
    def uses_torchao_optimizer(self) -> bool:
        """True if torchao supplies the optimizer. bitsandbytes has no 4-bit state, and cannot shard its 8-bit one."""
        optimizer = self.train.optimizer
        return optimizer == "adamw_4bit" or (optimizer == "adamw_8bit" and self.hardware.strategy == "fsdp")

    @property
    def chooses_recomputed_layers(self) -> bool:
        """True if gradient checkpointing can apply to only some of the layers."""
        return self.train.gradient_checkpointing and self.engine.name == "packed"

    @property
    def holds_packs(self) -> bool:
        """True if several packs can keep their activations until the step's statistic, such as KTO's KL, is known.

        ZeRO-3 cannot, because it frees a layer's weights only if each forward pass is followed by its backward pass.
        """
        return self.rl_method.has_statistic and self.engine.name == "packed" and self.hardware.strategy != "zero3"

    @property
    def cache_path(self) -> Path:
        """Return `cache_dir`, or else the user's default cache folder."""
        if self.cache_dir is not None:
            return Path(self.cache_dir).expanduser()
        return default_cache_dir()


def with_values(config: RunConfig, values: Mapping[str, Any]) -> RunConfig:
    """Return a copy of the config with these values, whose keys are top-level ones or those of a section."""
    config = copy.copy(config)
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        if section:
            setattr(config, section, replace(getattr(config, section), **{name: value}))
        else:
            setattr(config, name, value)
    return config
