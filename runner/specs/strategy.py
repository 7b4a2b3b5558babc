"""How a model and its optimizer are spread over processes."""

from dataclasses import dataclass

from runner.specs.hardware import HardwareSpec
from runner.specs.optimizer import OptimizerSpec


@dataclass(frozen=True, kw_only=True)
class StrategySpec:
    """What either engine's DDP, FSDP or DeepSpeed strategy needs in order to place a model and update it."""

    hardware: HardwareSpec
    optimizer: OptimizerSpec

    loads_whole_weights: bool  # they are quantized or merged as they load, which cannot be done to a shard
    reentrant: bool  # gradient checkpointing nests its backward passes
    scalar_head: bool  # the model gives a score, and cannot generate
