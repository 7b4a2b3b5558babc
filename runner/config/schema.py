"""A run's settings as plain dataclasses."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.data import DataConfig
from runner.config.engine import EngineConfig
from runner.config.fields import option
from runner.config.hardware import HardwareConfig
from runner.config.kernels import KernelsConfig
from runner.config.qat import QatConfig
from runner.config.tracking import WandbConfig
from runner.methods.base import Method
from runner.methods.dpo import DPO


@dataclass
class ModelConfig:
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = option(None, source=True)
    chat_template: str | None = option(None, source=True)
    attention: str = option("auto", choices=("auto", "sdpa", "flex", "flash", "eager"), incidental=True)
    trust_remote_code: bool = option(False, source=True)
    # These two make the result depend on how rows are packed, so they are off unless asked for.
    keep_dropout: bool = False
    router_aux_loss_coef: float = option(0.0, at_least=0)


# The quantization of the base that an adapter's name stands for.
NAMED_QUANTIZATION = {"qlora": "nf4", "lora8bit": "int8"}


@dataclass
class AdapterConfig:
    name: str = option("lora", choices=("none", "lora", "dora", "qlora", "lora8bit", "gptq_lora", "prompt_tuning"))
    r: int = option(16, at_least=1)
    alpha: float = option(32.0, above=0)
    dropout: float = option(0.0, at_least=0, below=1)
    targets: list[str] | None = None  # None: every linear layer but the head
    quantization: str = option("auto", choices=("auto", "none", "nf4", "fp4", "int8"))
    double_quant: bool = False
    quant_storage: str = option("auto", choices=("auto", "uint8", "fp32", "bf16", "fp16"), incidental=True)
    int8_threshold: float = option(0.0, at_least=0)
    virtual_tokens: int = option(16, at_least=1)

    @property
    def base_quantization(self) -> str:
        return NAMED_QUANTIZATION.get(self.name, "none") if self.quantization == "auto" else self.quantization

    @property
    def is_4bit(self) -> bool:
        return self.base_quantization in ("nf4", "fp4")

    @property
    def is_lora(self) -> bool:
        return self.name not in ("none", "prompt_tuning")


OPTIMIZERS = ("adamw", "adamw_8bit", "paged_adamw", "paged_adamw_8bit", "sgd")


@dataclass
class TrainConfig:
    batch_size: int = option(16, at_least=1)
    pack_tokens: int | str = option("auto", choices=("auto",), at_least=2, incidental=True)
    epochs: float = option(1.0, above=0)
    max_steps: int | None = option(None, at_least=1)
    lr: float | None = option(None, above=0, below=1)  # None: the method's own
    schedule: str = option("cosine", choices=("constant", "cosine", "linear"))
    warmup: float = option(0.0, at_least=0)
    weight_decay: float = option(0.0, at_least=0)
    max_grad_norm: float = option(1.0, at_least=0)  # 0: no clipping
    optimizer: str = option("adamw", choices=OPTIMIZERS)
    seed: int = option(42, at_least=0, below=2**32)
    save_every: int = option(500, at_least=0, incidental=True)  # 0: only when interrupted
    keep_checkpoints: int = option(2, at_least=1, incidental=True)
    eval_every: int = option(0, at_least=0, incidental=True)  # 0: only before and after
    gradient_checkpointing: bool = option(False, incidental=True)
    use_reentrant: bool = option(False, incidental=True)


@dataclass
class RunConfig:
    model: ModelConfig = field(default_factory=ModelConfig)
    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    rl_method: Method = field(default_factory=DPO)
    hardware: HardwareConfig = option(HardwareConfig, incidental=True)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    kernels: KernelsConfig = option(KernelsConfig, incidental=True)
    qat: QatConfig = field(default_factory=QatConfig)
    wandb: WandbConfig = option(WandbConfig, incidental=True)
    plugins: list[Any] = option(list)
    init_from: str | None = None
    precompute_reference: bool = option(False, incidental=True)
    skip_memory_check: bool = option(False, incidental=True)
    sweep_metric: str | None = option(None, incidental=True)  # what a sweeper plugin optimises
    output_dir: str | None = option(None, incidental=True)
    cache_dir: str | None = option(None, incidental=True)

    @property
    def learning_rate(self) -> float:
        if self.train.lr is not None:
            return self.train.lr
        return self.rl_method.lr_full if self.adapter.name == "none" else self.rl_method.lr_adapter

    @property
    def cache_path(self) -> Path:
        if self.cache_dir is not None:
            return Path(self.cache_dir).expanduser()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "espalier"
