"""Estimates the kernel launches of a step, for each of which the host has to run some Python.

The figures are counted on the simulated device, for Llama's layer in 16 bits with FlexAttention, and a test holds
them to that count. Recurrent layers and SDPA launch more. `python -m tests.simulated.step_counts` counts any step.
"""

import math
from dataclasses import dataclass

from runner.check.memory.activations import recomputed_layers
from runner.check.memory.layers import fuses_lora
from runner.config.schema import RunConfig
from runner.models.shape import ModelShape
from runner_kernels.logprob import MAX_TILE_WIDTH


@dataclass(frozen=True)
class Launches:
    """The launches of a forward and of a backward pass."""

    forward: int
    backward: int

    def __add__(self, other: "Launches") -> "Launches":
        """Return the launches of both parts together."""
        return Launches(self.forward + other.forward, self.backward + other.backward)


# A layer with frozen 16-bit weights, and what each feature adds to it.
FROZEN_LAYER = Launches(19, 20)
TRAINED_BASE = Launches(14, 30)
QUANTIZED_BASE = Launches(7, 7)
QUANTIZED_SCALES = Launches(14, 14)
FUSED_LORA = Launches(25, 38)
PEFT_LORA = Launches(60, 80)
PEFT_DORA = Launches(165, 160)
EXPERTS = Launches(25, 26)
WITHOUT_KERNELS = Launches(25, 30)  # transformers' own norms, rotary embedding and activation
# A pack after the first adds each of a layer's gradients to the one before.
ACCUMULATION = 14

# Outside the layers: the uploads, the embedding and the loss of a pack, and each tile of the head's vocabulary.
AROUND_THE_LAYERS = Launches(75, 60)
HEAD_TILE = Launches(12, 3)
COMPARING_LOSS = 150  # a loss on pairs or with a statistic, and its metrics


def step_launches(config: RunConfig, shape: ModelShape, *, trained: float, scored: float, reference: float) -> float:
    """Return one process's launches in a step, from its numbers of passes.

    `trained` passes go forward and backward, `scored` ones only forward, and `reference` ones through the reference.
    """
    base = _base_layer(config, shape)
    layer = base + _adapter(config)
    around = AROUND_THE_LAYERS
    if not config.rl_method.scalar_head:
        tiles = math.ceil(shape.vocabulary / MAX_TILE_WIDTH)
        around += Launches(tiles * HEAD_TILE.forward, tiles * HEAD_TILE.backward)

    forward = shape.layers * layer.forward + around.forward
    backward = shape.layers * layer.backward + recomputed_layers(config, shape) * layer.forward + around.backward
    if config.rl_method.row_kind == "pairs" or config.rl_method.has_statistic:
        backward += COMPARING_LOSS
    accumulation = max(trained - 1, 0) * shape.layers * ACCUMULATION
    through_reference = shape.layers * base.forward + around.forward
    return (trained + scored) * forward + trained * backward + accumulation + reference * through_reference


def _base_layer(config: RunConfig, shape: ModelShape) -> Launches:
    """Return the launches of one layer without its adapter."""
    adapter = config.adapter
    layer = FROZEN_LAYER
    if adapter.trains_base:
        layer += TRAINED_BASE
    if adapter.has_quantized_base:
        layer += QUANTIZED_BASE
    if adapter.is_4bit and adapter.double_quant:
        layer += QUANTIZED_SCALES
    if shape.has_experts:
        layer += EXPERTS
    if config.engine.name != "packed":
        layer += WITHOUT_KERNELS
    return layer


def _adapter(config: RunConfig) -> Launches:
    """Return the launches that the adapter adds to one layer."""
    if not config.adapter.is_lora:
        return Launches(0, 0)
    if config.adapter.has_magnitudes:
        return PEFT_DORA
    if fuses_lora(config):
        return FUSED_LORA
    return PEFT_LORA
