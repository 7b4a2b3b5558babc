"""What the TRL engine needs to know, beside the model and the data."""

from dataclasses import dataclass
from pathlib import Path

from runner.specs.frozen import FrozenMap
from runner.specs.hardware import HardwareSpec
from runner.specs.optimizer import OptimizerSpec
from runner.specs.packed import RecomputeSpec


@dataclass(frozen=True, kw_only=True)
class MicroBatchSpec:
    """How a step is divided into padded forward passes."""

    batch_size: int  # the rows of a step, over all processes; for a method that samples, its prompts
    processes: int
    group_size: int | None  # the completions of each prompt; None: the method samples none

    fixed_rows: int | None  # the rows of a pass; None: as many as `max_tokens` holds
    max_tokens: int | None  # the tokens of a pass, with its padding; None: no limit
    min_rows: int  # the fewest rows that `max_tokens` may leave in a pass


@dataclass(frozen=True, kw_only=True)
class TrlVllmSpec:
    """How TRL's trainer reaches vLLM."""

    mode: str  # server or colocate

    # For a server.
    server_url: str
    server_timeout: float
    group_port: int

    # For a copy in each training process.
    gpu_memory_utilization: float
    tensor_parallel_size: int
    sleep_mode: bool


@dataclass(frozen=True, kw_only=True)
class TrlSpec:
    """The trainer class to run, and all that its arguments are made from, but for the method's own keys."""

    trainer_class: str | None  # package.module.Name or file.py:Name; None: TRL's own, or a plugin's
    extra_arguments: FrozenMap  # further fields of TRL's config class
    changed_train_keys: tuple[str, ...]  # those of the optimizer that the user set, which no extra argument may repeat

    output_dir: Path
    seed: int
    hardware: HardwareSpec
    optimizer: OptimizerSpec
    micro_batches: MicroBatchSpec
    recompute: RecomputeSpec
    vllm: TrlVllmSpec | None  # None: the policy samples by itself

    max_length: int
    attention: str | None  # transformers' name for it; None: the model's default
    router_aux_loss_coef: float
    trust_remote_code: bool
