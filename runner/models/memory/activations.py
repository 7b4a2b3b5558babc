"""The bytes that one token leaves behind for the backward pass."""

from runner.config.schema import RunConfig
from runner.models.memory.shape import Linear, Shape


def compute_width(config: RunConfig) -> int:
    return 4 if config.hardware.compute_dtype == "fp32" else 2


def has_kernel(config: RunConfig, kernel: str) -> bool:
    return config.engine.name == "packed" and config.kernels.mode(kernel) != "off"


def fuses_lora(config: RunConfig) -> bool:
    adapter = config.adapter
    is_plain = adapter.is_lora and adapter.name not in ("dora", "gptq_lora") and not adapter.dropout
    is_covered = adapter.base_quantization != "int8" and config.hardware.strategy != "zero3"
    return is_plain and is_covered and has_kernel(config, "lora")


def adapted_layers(config: RunConfig, shape: Shape) -> list[Linear]:
    targets = config.adapter.targets
    if not config.adapter.is_lora or targets is None:
        return list(shape.linears) if config.adapter.is_lora else []
    layers = [*shape.linears, Linear("lm_head", shape.hidden, shape.vocabulary)]
    return [layer for layer in layers if any(f".{layer.name}".endswith(f".{target}") for target in targets)]


def layer_bytes(config: RunConfig, shape: Shape) -> float:
    """For one layer, without checkpointing."""
    width, on_cpu = compute_width(config), config.hardware.device == "cpu"
    is_full = config.adapter.name == "none"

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
    elif on_cpu:  # a second copy of the output, and of each prompt's keys and values
        attention += (shape.query + shape.key) * width
    else:
        attention += shape.query * width

    if shape.has_experts or not shape.is_gated or not has_kernel(config, "swiglu"):
        mlp = (4 if shape.is_gated else 2) * shape.intermediate * width
    else:
        mlp = (3 if config.adapter.is_lora and not fuses_lora(config) else 2) * shape.intermediate * width

    adapters = 0
    for layer in adapted_layers(config, shape):
        adapters += config.adapter.r * width
        if config.adapter.dropout:  # its own input, and the mask
            adapters += layer.inputs * (width + (width if on_cpu else 1))
        elif width == 2 and not fuses_lora(config):  # peft casts the input for each adapter
            adapters += layer.inputs * width
        if config.adapter.name == "dora":
            adapters += 2 * layer.outputs * width
    return projection_inputs + norms + attention + mlp + adapters / shape.layers


def token_bytes(config: RunConfig, shape: Shape) -> float:
    layer, width = layer_bytes(config, shape), compute_width(config)
    residual = shape.hidden * (4 if config.adapter.name == "none" else width)
    # The gradients that flow through the layer at work.
    working = (3 * shape.intermediate + 4 * shape.hidden) * width
    if config.train.gradient_checkpointing:
        return shape.layers * residual + layer + working
    return shape.layers * layer + working
