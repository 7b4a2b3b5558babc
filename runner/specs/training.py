"""Describes how a run trains: its steps, its optimizer, its hardware, and how the work is spread over that."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CadenceSpec:
    """How often a run evaluates or saves."""

    every: float = 0  # a number of steps, or below 1 a fraction of the run; 0: never
    per_epoch: int | None = None  # takes the place of `every`


@dataclass(frozen=True, kw_only=True)
class StoppingSpec:
    """What a run's metrics decide: whether it ends early, and which step's weights it keeps."""

    keep_best: bool = False  # final/ gets the weights of the best evaluation
    patience: int | None = None  # this many evaluations without a new best end the run
    max_loss: float | None = None
    max_loss_patience: int = 3  # this many steps in a row above `max_loss` fail the run


@dataclass(frozen=True, kw_only=True)
class StepsSpec:
    """The size and number of a run's steps, and what happens between them."""

    batch_size: int  # the rows of a step, over all processes; for a method that samples, its prompts
    updates_per_batch: int  # the steps that each batch is used for
    epochs: float
    max_steps: int | None  # takes the place of `epochs`
    seed: int

    evaluation: CadenceSpec  # beside the evaluations before the first step and after the last
    saving: CadenceSpec
    keep_checkpoints: int
    pause_at: int | None  # the run saves this step and stops
    stopping: StoppingSpec


@dataclass(frozen=True, kw_only=True)
class ScheduleSpec:
    """How the learning rate changes over a run."""

    shape: str  # constant, cosine, linear or wsd
    warmup: float  # a number of steps, or below 1 a fraction of the run
    decay: float  # the length of the last phase of wsd, given like `warmup`
    min_lr_ratio: float  # where the schedule ends, as a share of the peak


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    """How gradients become an update."""

    name: str  # a value of `train.optimizer`
    uses_torchao: bool  # its low-bit state is torchao's, and not that of bitsandbytes

    learning_rate: float  # at the schedule's peak
    lora_plus_ratio: float | None  # the learning rate of LoRA's B over that of its A; None: one rate for all
    schedule: ScheduleSpec

    betas: tuple[float, ...]
    eps: float
    weight_decay: float
    max_grad_norm: float  # 0: no clipping


@dataclass(frozen=True, kw_only=True)
class HardwareSpec:
    """Where a run computes, in which precision, and how the model is spread over its processes."""

    device: str = "cpu"  # cpu or cuda
    compute_dtype: str = "fp32"  # fp32, bf16 or fp16
    tf32: bool = False  # fp32 products may be rounded to TF32

    nodes: int = 1
    processes: int = 1  # on each node
    strategy: str = "ddp"  # ddp, fsdp, zero2 or zero3
    cpu_offload: bool = False
    context_parallel: int = 1  # this many neighbouring processes split each pack

    memory_gib: float | None = None  # the most that a process may use; None: no limit but the machine's
    cpus: int | None = None  # the most cores that a node's processes may use together; None: likewise

    @property
    def world_size(self) -> int:
        """Return the number of processes on all nodes."""
        return self.nodes * self.processes

    @property
    def data_parallel_size(self) -> int:
        """Return the number of shares that a step's rows are divided into."""
        return max(self.world_size // self.context_parallel, 1)


@dataclass(frozen=True, kw_only=True)
class StrategySpec:
    """What either engine's DDP, FSDP or DeepSpeed strategy needs in order to place a model and update it."""

    hardware: HardwareSpec
    optimizer: OptimizerSpec

    loads_whole_weights: bool  # they are quantized or merged as they load, which cannot be done to a shard
    reentrant: bool  # gradient checkpointing nests its backward passes
    scalar_head: bool  # the model gives a score, and cannot generate
