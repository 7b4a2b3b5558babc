"""Estimates the bytes that one token leaves behind for the backward pass, over all layers."""

from collections import Counter
from dataclasses import dataclass

from runner.check.memory.layers import (
    adapter_bytes,
    attention_kernel_bytes,
    bytes_per_value,
    bytes_without_mixer,
    gradient_bytes,
    mixer_bytes,
    residual_bytes_per_value,
    runs_scan_kernel,
)
from runner.check.memory.paths import PathLoad, assumed_load
from runner.config.schema import RunConfig
from runner.models.layer_shape import LayerShape
from runner.models.shape import ModelShape
from runner_kernels.attention.flex import MAX_HEAD_WIDTH, bucket_length


@dataclass(frozen=True)
class _LayerBytes:
    """A token's bytes in one layer."""

    kept: float  # from the forward pass to the backward pass
    rebuilt: float  # what its mixer computes again in the backward pass


def _one_layer(
    config: RunConfig, shape: ModelShape, layer: LayerShape, load: PathLoad, *, is_recomputed: bool = False
) -> _LayerBytes:
    """Return a token's bytes in a layer. For one that `is_recomputed`, `kept` is what it holds when it runs again."""
    kept = bytes_without_mixer(config, shape, layer, load.sequence) + adapter_bytes(config, shape) / shape.layers
    if layer.mixer is None:
        return _LayerBytes(kept, 0)
    per_path_token = mixer_bytes(config, layer.mixer, load.scan_padding)
    if recomputes_mixer(config, layer) and not is_recomputed:
        return _LayerBytes(kept, per_path_token * max(load.largest_call, load.largest_recomputed_call))
    return _LayerBytes(kept + per_path_token * load.kept, per_path_token * load.largest_recomputed_call)


def recomputes_mixer(config: RunConfig, layer: LayerShape) -> bool:
    """True if the layer has a mixer that runs again in the backward pass, because its scan has no kernel."""
    if layer.mixer is None or layer.mixer.scan is None or runs_scan_kernel(config, layer.mixer):
        return False
    return config.engine.name == "packed" and config.hardware.device == "cuda" and config.hardware.strategy != "zero3"


def layer_bytes(config: RunConfig, shape: ModelShape, load: PathLoad | None = None) -> float:
    """Return the bytes that a token keeps in an average layer that is not recomputed."""
    load = load or assumed_load(config)
    counts = Counter(shape.layer_shapes)
    return sum(count * _one_layer(config, shape, layer, load).kept for layer, count in counts.items()) / shape.layers


def bytes_after_layers(config: RunConfig, shape: ModelShape) -> int:
    """Return the bytes that a token keeps as the inputs of the last norm and the head."""
    return shape.hidden * (residual_bytes_per_value(config) + bytes_per_value(config))


def recomputed_layers(config: RunConfig, shape: ModelShape) -> int:
    """Return how many layers gradient checkpointing computes again in the backward pass."""
    count = config.train.recomputed_layers
    if config.chooses_recomputed_layers and isinstance(count, int):
        return min(count, shape.layers)
    if config.train.gradient_checkpointing:
        return shape.layers
    return 0


def live_layers(config: RunConfig, shape: ModelShape) -> int:
    """Return the most layers whose activations are held at once: those not recomputed, and at least one."""
    return max(shape.layers - recomputed_layers(config, shape), 1)


def padding_bytes(config: RunConfig, shape: ModelShape, tokens: int) -> float:
    """Return the bytes that FlexAttention adds by padding the pack's length to a power of two."""
    attention = config.model.attention
    on_gpu = config.hardware.device == "cuda"
    is_flex = attention == "flex" or (attention == "auto" and on_gpu and not config.model.keep_dropout)
    if config.engine.name != "packed" or not is_flex:
        return 0
    per_layer = []
    for layer in shape.layer_shapes:
        if layer.attention and layer.attention.head_width <= MAX_HEAD_WIDTH:
            per_layer.append(attention_kernel_bytes(config, layer.attention))
        else:
            per_layer.append(0)
    per_token = max(sum(per_layer[recomputed_layers(config, shape) :]), *per_layer)
    # Under context parallelism, a process has all tokens for its share of the heads.
    return (bucket_length(tokens) - tokens) * per_token / config.hardware.context_parallel


def token_bytes(config: RunConfig, shape: ModelShape, load: PathLoad | None = None) -> float:
    """Return a token's bytes in the whole model, at the peak of a step."""
    load = load or assumed_load(config)
    count = recomputed_layers(config, shape)
    recomputed, others = shape.layer_shapes[:count], shape.layer_shapes[count:]
    # A recomputed layer keeps only its inputs.
    inputs = sum(shape.hidden + 2 * layer.side_input for layer in recomputed) * residual_bytes_per_value(config)

    # The backward pass starts in the last layers, while all that they have kept is still there.
    kept: float = bytes_after_layers(config, shape)
    working = _detached_pass_bytes(config, shape)
    for layer, layers in Counter(others).items():
        found = _one_layer(config, shape, layer, load)
        kept += layers * found.kept
        working = max(working, found.rebuilt + gradient_bytes(config, shape, layer))
    peaks = [kept + working]
    # By the time that it reaches a recomputed layer, that has been freed.
    for layer in set(recomputed):
        found = _one_layer(config, shape, layer, load, is_recomputed=True)
        peaks.append(found.kept + found.rebuilt + gradient_bytes(config, shape, layer))
    return inputs + max(peaks)


def _detached_pass_bytes(config: RunConfig, shape: ModelShape) -> float:
    """Return the bytes of a prompt token's keys, values and mixer inputs, which KTO's mismatched completions read.

    They are freed before the backward pass.
    """
    if not config.holds_packs:
        return 0
    values = sum(2 * layer.attention.key for layer in shape.layer_shapes if layer.attention)
    values += sum(shape.hidden for layer in shape.layer_shapes if layer.mixer)
    return values * bytes_per_value(config)
