"""The optimizer and its learning-rate schedule."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ScheduleSpec:
    """How the learning rate changes over a run."""

    shape: str  # constant, cosine or linear
    warmup: float  # a number of steps, or below 1 a fraction of the run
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
