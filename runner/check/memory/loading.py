"""Estimates what loading the policy needs at its peak, on the GPU and on the host."""

from dataclasses import dataclass, replace

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter

from runner.check.memory.estimate import CUDA_RUNTIME, MemoryEstimate
from runner.check.memory.layers import bytes_per_value
from runner.config.schema import RunConfig
from runner.models.base.files import DEQUANTIZED, stored_quantization
from runner.models.base.pieces import PIECES_OF_LARGEST, SMALLEST_PIECE
from runner.models.shape import LinearShape, ModelShape
from runner.specs.from_config import policy_spec, quantization_spec, strategy_spec

# Dequantizing one piece holds its codes, two copies in fp32 and the result. These are the bytes for each weight.
DEQUANTIZING_BYTES = 12


@dataclass(frozen=True)
class LoadingPeak:
    """The bytes that one process holds while it loads: the model so far, and the weight that is being converted."""

    device_model: float
    device_passing: float
    host_model: float  # only FSDP's first process has any. Mapped files do not count
    host_passing: float


def stored_method(shape: ModelShape) -> str | None:
    """Return how the model's files are quantized, or None if they are not."""
    return stored_quantization({"quantization_config": getattr(shape.settings, "quantization_config", None)})


def rebuilt_stacks(shape: ModelShape) -> list[LinearShape]:
    """Return the stacks of experts that transformers builds from other tensors, such as one for each expert."""
    model_types = {shape.settings.model_type, shape.settings.get_text_config().model_type}
    for model_type in model_types:
        if any(isinstance(step, WeightConverter) for step in get_checkpoint_conversion_mapping(model_type) or ()):
            return [layer for layer in shape.linears if layer.experts]
    return []


def largest_tensor(shape: ModelShape) -> int:
    """Return the number of elements in the model's largest weight."""
    return max([shape.vocabulary * shape.hidden, *(layer.size for layer in shape.linears)])


def _is_loaded_whole(config: RunConfig, shape: ModelShape) -> bool:
    """True if each GPU holds the whole model before any of it is sharded."""
    strategy = config.hardware.strategy
    if strategy == "zero3":
        return strategy_spec(config).loads_whole_weights or bool(stored_method(shape) or config.model.new_tokens)
    return strategy != "fsdp"


def _loaded_width(config: RunConfig) -> int:
    """Return the bytes of each unquantized weight as it is loaded."""
    is_cast_by_deepspeed = config.hardware.strategy == "zero3" and not strategy_spec(config).loads_whole_weights
    if config.adapter.trains_base and not is_cast_by_deepspeed:
        return 4
    return bytes_per_value(config)


def _converted_layers(config: RunConfig, shape: ModelShape) -> set[LinearShape]:
    """Return the layers that are quantized, dequantized or stacked as they load, and so cannot stay in their files."""
    layers = {*shape.quantized_linears(quantization_spec(config.adapter)), *rebuilt_stacks(shape)}
    method = stored_method(shape)
    if method == "mxfp4":
        layers.update(layer for layer in shape.linears if layer.experts)
    elif method:
        layers.update(shape.linears)
    return layers


def loading_peak(config: RunConfig, shape: ModelShape) -> LoadingPeak:
    """Estimate what a process of a GPU run holds while it loads the policy, and on TRL a reference beside it."""
    width = _loaded_width(config)
    scalar_head = config.rl_method.scalar_head
    parameters = shape.base_parameters(scalar_head)
    converted = _converted_layers(config, shape)
    is_cast = width != shape.stored_width

    # The model as it is once loaded, and the part of that which no file holds as it is.
    model: float = parameters * width
    adapter = 0
    if not config.adapter.trains_base:
        model = shape.weight_bytes(quantization_spec(config.adapter), width, scalar_head)
        adapter = 4 * shape.trained_weights(policy_spec(config)).parameters
    unmapped = model
    if not is_cast:
        unmapped -= (parameters - sum(layer.size for layer in converted)) * width
    copies = 1
    if config.engine.name == "trl" and config.adapter.trains_base and config.rl_method.uses_reference:
        copies = 2

    # Where the model is held, a weight waits to be quantized. It exists twice while its experts are joined.
    largest_converted = max((layer.size for layer in converted), default=0)
    waiting = 0
    if rebuilt_stacks(shape):
        waiting = 2 * width * largest_converted
    elif stored_method(shape) in DEQUANTIZED or is_cast or config.hardware.strategy != "fsdp":
        waiting = width * largest_converted

    # The GPU converts one piece at a time, but 8-bit weights whole.
    working = DEQUANTIZING_BYTES * max(largest_tensor(shape) // PIECES_OF_LARGEST, SMALLEST_PIECE)
    if config.adapter.base_quantization == "int8":
        working = 2 * width * largest_converted
    if config.hardware.strategy == "fsdp":
        return LoadingPeak(0, working, copies * unmapped + adapter, waiting)
    if not _is_loaded_whole(config, shape):  # ZeRO-3 gathers one module at a time
        return LoadingPeak(0, 2 * width * largest_tensor(shape), 0, waiting)

    # torch casts a tensor on the host before it copies it, and transformers takes 8-bit weights through the host.
    casting = 0
    if is_cast or config.adapter.base_quantization == "int8":
        casting = 2 * width * largest_tensor(shape)
    return LoadingPeak(copies * model + adapter, waiting + working, 0, casting)


def including_loading(
    training: MemoryEstimate, config: RunConfig, shape: ModelShape, other_models: float
) -> MemoryEstimate:
    """Return a GPU's estimate for `training`, raised to what loading needs where that is more.

    It is so where DeepSpeed shards or casts a model that was loaded whole. Smaller packs would not help with that, so
    the `auto` sizes are chosen without it.
    """
    if config.hardware.device != "cuda":
        return training
    loading = loading_peak(config, shape)
    tensors = loading.device_model + loading.device_passing + other_models
    least = max(training.least, loading.device_model)
    if tensors + CUDA_RUNTIME <= training.total:
        return replace(training, least=least)
    parts = training.parts | {"while loading": tensors}
    return replace(training, parts=parts, total=tensors + CUDA_RUNTIME, least=least)
