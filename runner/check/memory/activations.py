"""Estimates the bytes that one token leaves behind for the backward pass."""

from runner.config.schema import RunConfig
from runner.models.shape import ModelShape
from runner.scoring.mixers import KEPT_PER_TOKEN
from runner.specs.from_config import policy_spec
from runner_kernels.attention.flex import bucket_length

# What a token leaves in a mixer, for each channel of its convolution. Delta rules keep 10 to 14, and Mamba 2 more.
SCAN_VALUES = 14
CONVOLUTION_VALUES = 5


def bytes_per_value(config: RunConfig) -> int:
    """Return the bytes of one value in the dtype that the run computes in."""
    if config.hardware.compute_dtype == "fp32":
        return 4
    return 2


def has_kernel(config: RunConfig, kernel: str) -> bool:
    """True if the run may use this fused kernel."""
    return config.engine.name == "packed" and config.kernels.mode(kernel) != "off"


def fuses_lora(config: RunConfig) -> bool:
    """True if the adapters run in the fused LoRA kernel."""
    adapter = config.adapter
    is_covered = adapter.is_plain_lora and not adapter.dropout and config.hardware.strategy != "zero3"
    return is_covered and has_kernel(config, "lora")


def layer_bytes(config: RunConfig, shape: ModelShape) -> float:
    """Return a token's bytes in an average layer that is not recomputed."""
    projection_inputs = 2 * shape.hidden * bytes_per_value(config)
    attention = _attention_bytes(config, shape) * shape.attention_layers
    mixers = _mixer_channel_bytes(config, shape) * shape.mixer_channels
    mixing = (attention + mixers) / shape.layers
    adapters = _adapter_bytes(config, shape) / shape.layers
    return projection_inputs + _norm_bytes(config, shape) + mixing + _mlp_bytes(config, shape) + adapters


def _norm_bytes(config: RunConfig, shape: ModelShape) -> int:
    """Return a token's bytes in the norms of one layer."""
    width = bytes_per_value(config)
    is_full = config.adapter.trains_base
    if not has_kernel(config, "rms_norm"):
        if is_full:
            return shape.normed * 8
        return shape.normed * 4
    if config.hardware.device == "cpu" and width == 4:  # it works from its output, which the projections keep anyway
        return max(shape.normed - 2 * shape.hidden, 0) * width
    if is_full:
        return shape.normed * 4
    return shape.normed * width


def _attention_bytes(config: RunConfig, shape: ModelShape) -> int:
    """Return a token's bytes in one attention layer."""
    width = bytes_per_value(config)
    total = (2 * shape.query + 2 * shape.key) * width + 4 * shape.heads
    if config.engine.name == "trl":  # given a mask, SDPA needs the keys and values once for each query head
        total += 2 * (shape.query - shape.key) * width
    elif config.hardware.device != "cpu":
        total += shape.query * width
    elif width != 4 or not has_kernel(config, "native"):  # a second copy of the output, and of each prompt's keys
        total += (shape.query + shape.key) * width
    return total


def _mixer_channel_bytes(config: RunConfig, shape: ModelShape) -> float:
    """Return a token's bytes for one channel of a recurrent or convolution layer."""
    # transformers' own scans work in fp32. The figure for a GPU's fused kernels is an allowance.
    total = CONVOLUTION_VALUES * bytes_per_value(config)
    if shape.has_scans and config.hardware.device == "cpu":
        total = SCAN_VALUES * 4
    if config.engine.name == "packed":  # a mixer runs each of a prompt's paths from its start
        total *= {"pairs": 2, "prompts": KEPT_PER_TOKEN}.get(config.rl_method.row_kind, 1)
    return total


def list_mixer_bytes(config: RunConfig, shape: ModelShape) -> float:
    """Return the bytes that a token adds in the mixers if its row is a list, whose paths repeat more than a pair's."""
    if config.engine.name != "packed":
        return 0
    of_pair = _mixer_channel_bytes(config, shape) * shape.mixer_channels * live_layers(config, shape) / shape.layers
    return of_pair * (KEPT_PER_TOKEN / 2 - 1)


def _mlp_bytes(config: RunConfig, shape: ModelShape) -> int:
    """Return a token's bytes in the MLP or the experts of one layer."""
    if not shape.is_gated:
        tensors = 2
    elif shape.has_experts or not has_kernel(config, "swiglu"):
        tensors = 4
    elif config.adapter.is_lora and not fuses_lora(config):
        tensors = 3
    else:
        tensors = 2
    expert_copies = 2 * shape.routed * shape.hidden  # each chosen expert has its own copy of the input and the output
    return (tensors * shape.intermediate + expert_copies) * bytes_per_value(config)


def _adapter_bytes(config: RunConfig, shape: ModelShape) -> int:
    """Return a token's bytes in the adapters of all layers."""
    adapter = config.adapter
    width = bytes_per_value(config)
    mask_width = 1
    if config.hardware.device == "cpu":
        mask_width = width

    total = 0
    for layer in shape.trained_weights(policy_spec(config)).adapted:
        if layer.experts:
            total += shape.routed * adapter.r * width
            continue
        total += adapter.r * width
        if adapter.dropout:  # its own input, and the mask
            total += layer.inputs * (width + mask_width)
        elif width == 2 and not fuses_lora(config):  # peft casts the input for each adapter
            total += layer.inputs * width
        if adapter.has_magnitudes:
            total += 2 * layer.outputs * width
    return total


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
    per_token = (2 * shape.query + 2 * shape.key) * bytes_per_value(config) + 4 * shape.heads
    layers = min(live_layers(config, shape), shape.attention_layers)
    # Under context parallelism, a process has all tokens for its share of the heads.
    return (bucket_length(tokens) - tokens) * per_token * layers / config.hardware.context_parallel


def token_bytes(config: RunConfig, shape: ModelShape) -> float:
    """Return a token's bytes in the whole model, at the peak of the backward pass."""
    layer = layer_bytes(config, shape)
    width = bytes_per_value(config)
    # A recomputed layer keeps only its input.
    residual = shape.hidden * width
    if config.adapter.trains_base:
        residual = shape.hidden * 4
    # The gradients that flow through the layer at work.
    working = (3 * shape.intermediate + 4 * shape.hidden) * width
    return recomputed_layers(config, shape) * residual + live_layers(config, shape) * layer + working
