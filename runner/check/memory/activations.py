"""The bytes that one token leaves behind for the backward pass."""

from runner.config.schema import RunConfig
from runner.models.shape import ModelShape
from runner.scoring.mixers import KEPT_PER_TOKEN
from runner.specs.from_config import policy_spec
from runner_kernels.attention.flex import bucket

# What a token leaves in a mixer, for each channel of its convolution. Delta rules keep 10 to 14, and Mamba 2 more.
SCAN_VALUES, CONVOLUTION_VALUES = 14, 5


def compute_width(config: RunConfig) -> int:
    return 4 if config.hardware.compute_dtype == "fp32" else 2


def has_kernel(config: RunConfig, kernel: str) -> bool:
    return config.engine.name == "packed" and config.kernels.mode(kernel) != "off"


def fuses_lora(config: RunConfig) -> bool:
    adapter = config.adapter
    is_covered = adapter.is_plain_lora and not adapter.dropout and config.hardware.strategy != "zero3"
    return is_covered and has_kernel(config, "lora")


def layer_bytes(config: RunConfig, shape: ModelShape) -> float:
    """For one layer, without checkpointing."""
    width, on_cpu = compute_width(config), config.hardware.device == "cpu"
    is_full = config.adapter.trains_base

    projection_inputs = 2 * shape.hidden * width
    if not has_kernel(config, "rms_norm"):
        norms = shape.normed * (8 if is_full else 4)
    elif on_cpu and width == 4:  # it works from its output, which the projections keep anyway
        norms = max(shape.normed - 2 * shape.hidden, 0) * width
    else:
        norms = shape.normed * (4 if is_full else width)

    attention = (2 * shape.query + 2 * shape.key) * width + 4 * shape.heads
    if config.engine.name == "trl":  # given a mask, SDPA needs the keys and values once for each query head
        attention += 2 * (shape.query - shape.key) * width
    elif not on_cpu:
        attention += shape.query * width
    elif width != 4 or not has_kernel(config, "native"):  # a second copy of the output, and of each prompt's keys
        attention += (shape.query + shape.key) * width

    # transformers' own scans work in fp32. The figure for a GPU's fused kernels is an allowance.
    per_channel = SCAN_VALUES * 4 if shape.has_scans and on_cpu else CONVOLUTION_VALUES * width
    if config.engine.name == "packed":  # a mixer runs each of a prompt's paths from its start
        per_channel *= {"pairs": 2, "prompts": KEPT_PER_TOKEN}.get(config.rl_method.row_kind, 1)
    mixing = (attention * shape.attention_layers + per_channel * shape.mixer_channels) / shape.layers

    if shape.has_experts or not shape.is_gated or not has_kernel(config, "swiglu"):
        mlp = (4 if shape.is_gated else 2) * shape.intermediate * width
    else:
        mlp = (3 if config.adapter.is_lora and not fuses_lora(config) else 2) * shape.intermediate * width

    mlp += 2 * shape.routed * shape.hidden * width  # each chosen expert has its own copy of the input and the output

    adapters = 0
    for layer in shape.trained(policy_spec(config)).adapted:
        if layer.experts:
            adapters += shape.routed * config.adapter.r * width
            continue
        adapters += config.adapter.r * width
        if config.adapter.dropout:  # its own input, and the mask
            adapters += layer.inputs * (width + (width if on_cpu else 1))
        elif width == 2 and not fuses_lora(config):  # peft casts the input for each adapter
            adapters += layer.inputs * width
        if config.adapter.has_magnitudes:
            adapters += 2 * layer.outputs * width
    return projection_inputs + norms + mixing + mlp + adapters / shape.layers


def recomputed_layers(config: RunConfig, shape: ModelShape) -> int:
    count = config.train.recomputed_layers
    if config.chooses_recomputed_layers and isinstance(count, int):
        return min(count, shape.layers)
    return shape.layers if config.train.gradient_checkpointing else 0


def live_layers(config: RunConfig, shape: ModelShape) -> int:
    """The most whose activations exist at once. Those that were kept are gone when the first is recomputed."""
    return max(shape.layers - recomputed_layers(config, shape), 1)


def padding_bytes(config: RunConfig, shape: ModelShape, tokens: int) -> float:
    """FlexAttention keeps its queries, keys, values and output at the next power of two of the pack's length."""
    attention, on_gpu = config.model.attention, config.hardware.device == "cuda"
    is_flex = attention == "flex" or (attention == "auto" and on_gpu and not config.model.keep_dropout)
    if config.engine.name != "packed" or not is_flex:
        return 0
    per_token = (2 * shape.query + 2 * shape.key) * compute_width(config) + 4 * shape.heads
    layers = min(live_layers(config, shape), shape.attention_layers)
    # Under context parallelism, a process has all tokens for its share of the heads.
    return (bucket(tokens) - tokens) * per_token * layers / config.hardware.context_parallel


def token_bytes(config: RunConfig, shape: ModelShape) -> float:
    layer, width = layer_bytes(config, shape), compute_width(config)
    residual = shape.hidden * (4 if config.adapter.trains_base else width)
    # The gradients that flow through the layer at work.
    working = (3 * shape.intermediate + 4 * shape.hidden) * width
    return recomputed_layers(config, shape) * residual + live_layers(config, shape) * layer + working
