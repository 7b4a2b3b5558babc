"""One process's peak memory, part by part, in bytes."""

from dataclasses import dataclass

from runner.check.memory.activations import (
    compute_width,
    has_kernel,
    layer_bytes,
    live_layers,
    padding_bytes,
    recomputed_layers,
    token_bytes,
)
from runner.check.memory.workload import PassSize, Workload, rows_per_process
from runner.config.schema import RunConfig
from runner.core.machine import GIB
from runner.engines.trl.recipes import nearest_recipe
from runner.methods.online import OnlineMethod
from runner.models.shape import ModelShape
from runner.specs.from_config import policy_spec, quantization_spec
from runner_kernels.logprob import CPU_TILE, GPU_TILE, REFERENCE_ROWS

MIB = 2**20
STATE_BYTES = {
    "adamw": 8,
    "paged_adamw": 8,
    "adamw_8bit": 2,
    "paged_adamw_8bit": 2,
    "adamw_4bit": 1,
    "muon": 4,
    "sgd": 0,
}

# Fitted to runs of scripts/check_memory.py: Python with its libraries, and the holes that malloc leaves.
CPU_RUNTIME = 720 * MIB
CPU_RUNTIME_WHILE_LOADING = 570 * MIB
CPU_HOLES = 0.15
CPU_HOLES_WHEN_RECOMPUTING = 1.3
MALLOC_MAPS_FROM = 32 * MIB  # larger blocks go back to the system when they are freed
# Allowances that no run has confirmed: CUDA's context, NCCL's buffers and the caching allocator's slack.
CUDA_RUNTIME = 1 * GIB
CUDA_SLACK = 0.05
ZERO_BUCKET = 500_000_000  # DeepSpeed's default, in elements


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, float]
    total: float  # less than the sum where parts take turns
    least: float  # the run is certain to need this much
    recorded: float  # what result.json's peak_memory_mib counts of the total
    tokens: int


def trained_parameters(config: RunConfig, shape: ModelShape) -> int:
    return shape.trained(policy_spec(config)).parameters


def base_bytes(config: RunConfig, shape: ModelShape) -> float:
    # Trained weights stay in fp32, except that DeepSpeed keeps that copy with the optimizer.
    is_fp32 = config.adapter.trains_base and not config.hardware.strategy.startswith("zero")
    return shape.weight_bytes(
        quantization_spec(config.adapter), 4 if is_fp32 else compute_width(config), config.rl_method.scalar_head
    )


def _resting(config: RunConfig, shape: ModelShape) -> dict[str, float]:
    """What stays between the passes: this process's part of it, less what is offloaded from its GPU."""
    hardware, adapter, width = config.hardware, config.adapter, compute_width(config)
    strategy, trained, is_zero = hardware.strategy, trained_parameters(config, shape), "zero" in hardware.strategy
    shard = 0.0 if hardware.cpu_offload and hardware.device == "cuda" else 1 / hardware.world_size
    of_weights = shard if strategy in ("fsdp", "zero3") else 1
    of_state = 1 if strategy == "ddp" else shard
    base, own = base_bytes(config, shape), 0 if adapter.trains_base else 4 * trained
    reference = 0.0
    if config.rl_method.uses_reference and not config.precompute_reference:
        reference = base if adapter.trains_base else own * bool(config.init_from)
    return {
        "weights": (base + own) * of_weights,
        "reference": reference * of_weights,
        "gradients": trained * (width if is_zero else 4) * of_state,
        "optimizer": trained * (STATE_BYTES[config.train.optimizer] + (8 if is_zero else 0)) * of_state,
    }


def _working_weights(config: RunConfig, shape: ModelShape) -> float:
    """Copies of weights that live during a pass: gathered, cast or dequantized."""
    hardware, width, is_full = config.hardware, compute_width(config), config.adapter.trains_base
    layer = (shape.parameters - shape.embeddings) / shape.layers
    copies = 0.0
    if hardware.strategy in ("fsdp", "zero3"):  # the embeddings and two layers, and their whole gradients
        copies = (shape.embeddings + 2 * layer) * (width + 4 * is_full)
    elif is_full and width == 2 and hardware.strategy == "ddp":  # autocast keeps each weight's cast
        copies = shape.base_parameters(config.rl_method.scalar_head) * width
    elif config.adapter.has_quantized_base or config.adapter.has_magnitudes:
        layers = [*shape.quantized(quantization_spec(config.adapter)), *shape.trained(policy_spec(config)).adapted]
        copies = 2 * width * max((one.size for one in layers), default=0)
    if config.adapter.has_magnitudes:  # peft forms each adapter's weight by passing it an identity matrix
        copies += 4 * max((one.inputs * (one.inputs + one.outputs) for one in shape.linears), default=0)
    if config.qat.enabled:  # the fake-quantized weights that the backward pass reads
        copies += layer * live_layers(config, shape) * width
    if "zero" in hardware.strategy and hardware.device == "cuda":
        copies += ZERO_BUCKET * width
    return copies


def _head(config: RunConfig, shape: ModelShape, tokens: float) -> float:
    if config.rl_method.scalar_head:
        return 0
    on_cpu = config.hardware.device == "cpu"
    recipe = nearest_recipe(config.rl_method) if config.engine.name == "trl" else None
    if recipe and not recipe.family.has_fused_head:
        logits = 4 * tokens * shape.vocabulary  # these trainers keep all, with their log-softmax
    elif has_kernel(config, "head"):
        logits = min(2 * (CPU_TILE if on_cpu else GPU_TILE), tokens * shape.vocabulary)
    else:
        logits = 3 * min(tokens, REFERENCE_ROWS) * shape.vocabulary
    # The head's and the embeddings' gradients are each formed whole before they are added up.
    return 4 * logits + (4 * shape.vocabulary * shape.hidden if config.adapter.trains_base else 0)


def _rollout(config: RunConfig, shape: ModelShape, workload: Workload) -> float:
    method = config.rl_method
    if not isinstance(method, OnlineMethod) or config.engine.vllm.mode != "none" or config.rollout.backend == "vllm":
        return 0
    # The packed engine's cache grows into whatever memory is free, and holds a prompt once for its group.
    is_packed = config.engine.name == "packed"
    sequences = method.num_generations * (1 if is_packed else rows_per_process(config))
    prompt_copies = 1 if is_packed else sequences
    prompt_length = workload.longest_sequence - method.max_completion_length
    tokens = prompt_copies * prompt_length + sequences * method.max_completion_length
    sampling = sequences * shape.vocabulary * (40 if method.top_p < 1 else 20)
    return tokens * shape.layers * 2 * shape.key * compute_width(config) + sampling


def _holes(config: RunConfig, shape: ModelShape, activations: float) -> float:
    """Freed memory that stays resident between tensors that are still needed."""
    sizes = (one.size * compute_width(config) for one in shape.quantized(quantization_spec(config.adapter)))
    is_quantized = config.adapter.base_quantization != "none"
    # Each weight can leave one when it is quantized or dequantized, which only a long pack's activations fill.
    dequantized = sum(size for size in sizes if size < MALLOC_MAPS_FROM) if is_quantized else 0
    kept = activations
    if recomputed_layers(config, shape):
        kept *= (live_layers(config, shape) - 1) * layer_bytes(config, shape) / token_bytes(config, shape)
    return CPU_HOLES_WHEN_RECOMPUTING * (activations - kept) + max(CPU_HOLES * kept, dequantized - kept / 2)


def estimate(
    config: RunConfig, shape: ModelShape, workload: Workload, largest: PassSize, beside: float = 0
) -> Estimate:
    """`beside` is what else stays on the device: reward models, a teacher, or vLLM."""
    hardware, on_cpu = config.hardware, config.hardware.device == "cpu"
    tokens, per_token = largest.tokens / hardware.context_parallel, token_bytes(config, shape)
    parts = _resting(config, shape)
    resting = sum(parts.values()) + beside
    parts |= {
        "weight copies": _working_weights(config, shape),
        "activations": tokens * per_token + padding_bytes(config, shape, largest.tokens),
        "head": _head(config, shape, tokens),
        "rollout cache": _rollout(config, shape, workload),
        "reward models, vLLM": beside,
    }
    tensors = resting + parts["weight copies"] + max(parts["activations"] + parts["head"], parts["rollout cache"])
    if on_cpu:
        parts["runtime"] = CPU_RUNTIME + _holes(config, shape, parts["activations"])
        # The mapped file counts as resident while it is converted.
        loading = CPU_RUNTIME_WHILE_LOADING + parts["weights"] + shape.parameters * shape.stored_width
        total = recorded = max(tensors + parts["runtime"], loading)
    else:
        parts["runtime"] = CUDA_RUNTIME * (1 if hardware.world_size == 1 else 2) + CUDA_SLACK * tensors
        total, recorded = tensors + parts["runtime"], tensors

    # The reference may be cached, a paged optimizer can leave the GPU, and a first pass has no optimizer state yet.
    state = 0 if config.train.optimizer.startswith("paged") else parts["optimizer"]
    kept = 0.7 * largest.certain_tokens / hardware.context_parallel * per_token
    least = parts["weights"] + max(parts["gradients"] + state, kept)
    return Estimate({name: size for name, size in parts.items() if size}, total, least, recorded, largest.tokens)
