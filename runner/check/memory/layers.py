"""Estimates the bytes that one token leaves in each part of a layer for the backward pass.

The tests hold these figures to the tensors that autograd saves, at the widths of real models.

With all kernels on and no checkpointing, a Llama-style layer with LoRA of rank r on every projection keeps this many
values for each token, where `query_width` and `key_width` are the heads times their width:

    2 hidden + 2 query_width + 2 key_width + 2 intermediate + 7 r + heads + 2

That is exact in fp32 with attention in C, and comes to 23.5 kB for SmolLM2-135M. On CUDA or in 16 bits, the norms also
keep their inputs, which adds 2 hidden. SDPA and FlexAttention keep a second copy of their output, and FlexAttention
the padding of its queries, keys, values and output. A pass also keeps one copy of the adapters' matrices in the run's
dtype, whatever its length.
"""

from runner.config.schema import RunConfig
from runner.models.layer_shape import AttentionShape, ExpertsShape, LayerShape, MixerShape, Scan
from runner.models.shape import ModelShape
from runner.scoring.mixers import has_scan_kernel
from runner.specs.from_config import policy_spec

# What a head of transformers' own scans keeps, in bytes, by the bytes of a value in the run's dtype. The three figures
# are for each unit of its mean width, for each token of its chunk, and for each element of its state in a chunk.
TORCH_SCAN_BYTES = {
    Scan.DELTA_RULE: {2: (42, 22, 8), 4: (60, 20, 4)},
    Scan.STATE_SPACE: {2: (30, 8, 6), 4: (36, 12, 8)},
}
UNKNOWN_SCAN_BYTES = 56  # for each channel
CONVOLUTION_VALUES = 6  # for each channel of a gated convolution without a scan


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


def adapters_copy_inputs(config: RunConfig) -> bool:
    """True if each adapter keeps a copy of its input, after dropout or a cast, and nothing keeps the original."""
    is_cast = bytes_per_value(config) == 2 and not fuses_lora(config)
    return config.adapter.is_lora and (config.adapter.dropout > 0 or is_cast)


def residual_bytes_per_value(config: RunConfig) -> int:
    """Return the bytes of one value of the hidden states between layers, which have the dtype of the weights."""
    if config.adapter.trains_base and config.hardware.strategy == "ddp":
        return 4
    return bytes_per_value(config)


def bytes_without_mixer(config: RunConfig, shape: ModelShape, layer: LayerShape, sequence: int) -> float:
    """Return a token's bytes in a layer, without its mixer and its adapters. A sequence has `sequence` tokens."""
    width = bytes_per_value(config)
    # The linear layers of a block share their input, unless autocast makes a copy for each.
    inputs = bool(layer.attention or layer.mixer) + bool(layer.intermediate) + bool(layer.side_input)
    if residual_bytes_per_value(config) > width:
        inputs = layer.readers
    elif adapters_copy_inputs(config) and not _norms_keep_outputs(config):
        inputs = 0
    total = inputs * shape.hidden * width + _norm_bytes(config, shape, layer) + _mlp_bytes(config, layer)
    if layer.attention:
        total += _attention_bytes(config, layer.attention, sequence)
    if layer.experts:
        total += _experts_bytes(config, shape, layer.experts)
    return total


def _norms_keep_outputs(config: RunConfig) -> bool:
    """True if a norm's backward pass works from its output, which is the input of the linear layers that follow."""
    return has_kernel(config, "rms_norm") and config.hardware.device == "cpu" and bytes_per_value(config) == 4


def _norm_bytes(config: RunConfig, shape: ModelShape, layer: LayerShape) -> int:
    """Return a token's bytes in the norms of one layer. In plain PyTorch, a norm works in fp32."""
    width = bytes_per_value(config)
    total = layer.normed_without_weight * 4
    on_residual = min(layer.normed, 2 * shape.hidden)
    if not has_kernel(config, "rms_norm"):
        if config.adapter.trains_base:  # the weight's gradient needs the normalized input too
            return total + layer.normed * (4 + width) + on_residual * (residual_bytes_per_value(config) - width)
        return total + layer.normed * 4
    total += (layer.normed - on_residual) * width
    if _norms_keep_outputs(config):
        return total
    return total + on_residual * residual_bytes_per_value(config)


def _attention_bytes(config: RunConfig, attention: AttentionShape, sequence: int) -> int:
    """Return a token's bytes in one layer's attention."""
    width = bytes_per_value(config)
    total = attention_kernel_bytes(config, attention)
    if attention.has_output_gate:  # the gate before and after its sigmoid, and the output before the gate
        total += 3 * attention.query * width
    if config.engine.name == "trl":  # given a mask, SDPA needs the keys and values once for each query head
        total += 2 * (attention.query - attention.key) * width
        if config.model.attention == "eager" or (config.model.attention == "auto" and attention.needs_own_softmax):
            total += attention.heads * sequence * (4 + width)  # each score in fp32, and its weight
        return total
    is_native = config.hardware.device == "cpu" and width == 4 and has_kernel(config, "native")
    if not (is_native or adapters_copy_inputs(config)):
        total += attention.query * width  # the output projection keeps another copy of the output
    return total


def attention_kernel_bytes(config: RunConfig, attention: AttentionShape) -> int:
    """Return the bytes that a fused attention kernel keeps for a token: its inputs, output and log-sum-exp."""
    return (2 * attention.query + 2 * attention.key) * bytes_per_value(config) + 4 * attention.heads


def _mlp_bytes(config: RunConfig, layer: LayerShape) -> int:
    """Return a token's bytes in the MLPs of one layer that every token passes through."""
    if not layer.has_gated_mlp:
        tensors = 2
    elif not (layer.has_fusable_mlp and has_kernel(config, "swiglu")):
        tensors = 4
    elif config.adapter.is_lora and not fuses_lora(config):
        tensors = 3
    else:
        tensors = 2
    if adapters_copy_inputs(config) and tensors > 2:  # one of them was the last projection's input
        tensors -= 1
    return (tensors * layer.intermediate + 2 * layer.side_input) * bytes_per_value(config)


def _experts_bytes(config: RunConfig, shape: ModelShape, experts: ExpertsShape) -> int:
    """Return a token's bytes in the routed experts of one layer, and in their router."""
    hidden_values = 2 * shape.hidden  # each chosen expert has its own copy of the input and the output
    inner_values = 4 * experts.width  # both halves, the activation and the product
    if experts.clamps:
        inner_values += 3 * experts.width
    is_adapted = any(layer.experts for layer in shape.trained_weights(policy_spec(config)).adapted)
    if not (config.adapter.trains_base or is_adapted):  # a frozen product does not keep its input
        hidden_values -= shape.hidden
        inner_values -= experts.width
    if config.hardware.device == "cpu" and not (is_adapted or config.adapter.is_4bit):
        hidden_values += shape.hidden  # transformers' own experts keep the output twice
    return experts.routed * (hidden_values + inner_values) * bytes_per_value(config) + 4 * experts.count


def runs_scan_kernel(config: RunConfig, mixer: MixerShape) -> bool:
    """True if the mixer's scan runs in a GPU kernel, given the packages that are installed here."""
    return config.hardware.device == "cuda" and mixer.scan is not None and has_scan_kernel(mixer.scan)


def mixer_bytes(config: RunConfig, mixer: MixerShape, scan_padding: float) -> float:
    """Return the bytes that a recurrent or convolution layer keeps for each token of each path that it is given.

    transformers' own scan pads the paths to whole chunks, which makes them `scan_padding` times as long.
    """
    width = bytes_per_value(config)
    if mixer.scan is None:
        return CONVOLUTION_VALUES * mixer.channels * width
    in_kernel = runs_scan_kernel(config, mixer)
    if not mixer.heads:
        if in_kernel:
            return CONVOLUTION_VALUES * mixer.channels * width
        return UNKNOWN_SCAN_BYTES * mixer.channels

    # The convolution's input and output. Its own kernel does without the output, which is about an eighth of the whole.
    convolution = 2 * mixer.channels * width
    # The gated norm keeps three tensors in fp32, or four if it is trained. Its result is the last projection's input.
    norm = mixer.value * (12 + 4 * config.adapter.trains_base + 2 * width)
    if in_kernel:  # its inputs, and a square for each chunk. It computes the states again
        return convolution + norm + (mixer.channels + mixer.heads * mixer.chunk) * width
    per_width, per_chunk_token, per_state_element = TORCH_SCAN_BYTES[mixer.scan][width]
    per_head = per_width * (mixer.key_width + mixer.value_width) / 2 + per_chunk_token * mixer.chunk
    per_head += per_state_element * mixer.key_width * mixer.value_width / mixer.chunk
    return convolution + norm + mixer.heads * per_head * scan_padding


def gradient_bytes(config: RunConfig, shape: ModelShape, layer: LayerShape) -> int:
    """Return a token's bytes in the gradients that flow through a layer, while the backward pass is in it."""
    blocks = [3 * layer.intermediate]
    if layer.attention:
        blocks.append(4 * layer.attention.query)
    if layer.mixer:
        blocks.append(4 * layer.mixer.channels)
    if layer.experts:
        blocks.append(layer.experts.routed * (3 * layer.experts.width + shape.hidden))
    return (max(blocks) + 4 * shape.hidden) * bytes_per_value(config)


def adapter_bytes(config: RunConfig, shape: ModelShape) -> int:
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
