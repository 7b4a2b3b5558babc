"""One process's peak memory, part by part, in bytes."""

import math
from dataclasses import dataclass

from runner.config.schema import RunConfig
from runner.methods.online import OnlineMethod
from runner.models.memory.activations import adapted_layers, compute_width, has_kernel, token_bytes
from runner.models.memory.shape import Shape
from runner.models.memory.workload import Pass, Workload
from runner.rollout.budget import cache_budget
from runner_kernels.logprob import CPU_TILE, GPU_TILE, REFERENCE_ROWS

MIB, GIB = 2**20, 2**30
STATE_BYTES = {"adamw": 8, "paged_adamw": 8, "adamw_8bit": 2, "paged_adamw_8bit": 2, "sgd": 0}

# Fitted to runs of scripts/check_memory.py: Python with its libraries, and the holes that malloc leaves.
CPU_RUNTIME = 640 * MIB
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


def trained_parameters(config: RunConfig, shape: Shape) -> int:
    adapter = config.adapter
    if adapter.name == "none":
        return base_parameters(config, shape)
    if adapter.name == "prompt_tuning":
        return adapter.virtual_tokens * shape.hidden
    is_dora = adapter.name == "dora"
    return sum(adapter.r * (one.inputs + one.outputs) + is_dora * one.outputs for one in adapted_layers(config, shape))


def base_parameters(config: RunConfig, shape: Shape) -> int:
    return shape.parameters - shape.untied_head * config.rl_method.scalar_head


def base_bytes(config: RunConfig, shape: Shape) -> float:
    adapter, width = config.adapter, compute_width(config)
    # Trained weights stay in fp32, except that DeepSpeed keeps that copy with the optimizer.
    if adapter.name == "none" and not config.hardware.strategy.startswith("zero"):
        width = 4
    quantized: float = width
    if adapter.is_4bit:  # with a scale for each block of 64
        quantized = 0.5 + (1 if adapter.double_quant else 4) / 64
    elif bits := (8 if adapter.base_quantization == "int8" else shape.stored_bits):
        quantized = bits / 8
    linear = sum(layer.inputs * layer.outputs for layer in shape.linears)
    return linear * quantized + (base_parameters(config, shape) - linear) * width


def _resting(config: RunConfig, shape: Shape) -> dict[str, float]:
    """What stays between the passes: this process's part of it, less what is offloaded from its GPU."""
    hardware, adapter, width = config.hardware, config.adapter, compute_width(config)
    strategy, trained, is_zero = hardware.strategy, trained_parameters(config, shape), "zero" in hardware.strategy
    shard = 0.0 if hardware.cpu_offload and hardware.device == "cuda" else 1 / hardware.world_size
    of_weights = shard if strategy in ("fsdp", "zero3") else 1
    of_state = 1 if strategy == "ddp" else shard
    base, own = base_bytes(config, shape), 0 if adapter.name == "none" else 4 * trained
    reference = 0.0
    if config.rl_method.uses_reference and not config.precompute_reference:
        reference = base if adapter.name == "none" else own * bool(config.init_from)
    return {
        "weights": (base + own) * of_weights,
        "reference": reference * of_weights,
        "gradients": trained * (width if is_zero else 4) * of_state,
        "optimizer": trained * (STATE_BYTES[config.train.optimizer] + (8 if is_zero else 0)) * of_state,
    }


def _working_weights(config: RunConfig, shape: Shape) -> float:
    """Copies of weights that live during a pass: gathered, cast or dequantized."""
    hardware, width, is_full = config.hardware, compute_width(config), config.adapter.name == "none"
    layer = (shape.parameters - shape.embeddings) / shape.layers
    copies = 0.0
    if hardware.strategy in ("fsdp", "zero3"):  # the embeddings and two layers, and their whole gradients
        copies = (shape.embeddings + 2 * layer) * (width + 4 * is_full)
    elif is_full and width == 2 and hardware.strategy == "ddp":  # autocast keeps each weight's cast
        copies = base_parameters(config, shape) * width
    elif config.adapter.base_quantization != "none" or config.adapter.name in ("dora", "gptq_lora"):
        copies = 2 * width * max((one.inputs * one.outputs for one in shape.linears), default=0)
    if config.adapter.name == "dora":  # peft forms each adapter's weight by passing it an identity matrix
        copies += 4 * max((one.inputs * (one.inputs + one.outputs) for one in shape.linears), default=0)
    if config.qat.enabled:  # the fake-quantized weights that the backward pass reads
        copies += layer * (1 if config.train.gradient_checkpointing else shape.layers) * width
    if "zero" in hardware.strategy and hardware.device == "cuda":
        copies += ZERO_BUCKET * width
    return copies


def _head(config: RunConfig, shape: Shape, tokens: float) -> float:
    if config.rl_method.scalar_head:
        return 0
    on_cpu = config.hardware.device == "cpu"
    if config.engine.name == "trl" and config.rl_method.name in ("orpo", "cpo", "simpo"):
        logits = 4 * tokens * shape.vocabulary  # these trainers keep all, with their log-softmax
    elif has_kernel(config, "head"):
        logits = min(2 * (CPU_TILE if on_cpu else GPU_TILE), tokens * shape.vocabulary)
    else:
        logits = 3 * min(tokens, REFERENCE_ROWS) * shape.vocabulary
    # The head's and the embeddings' gradients are each formed whole before they are added up.
    return 4 * logits + (4 * shape.vocabulary * shape.hidden if config.adapter.name == "none" else 0)


def _rollout(config: RunConfig, shape: Shape, workload: Workload, largest: Pass) -> float:
    method = config.rl_method
    if not isinstance(method, OnlineMethod) or config.engine.vllm.mode != "none":
        return 0
    prompts = math.ceil(config.train.batch_size / config.hardware.data_parallel_size)
    prompt_length = workload.longest_sequence - method.max_completion_length
    if config.engine.name == "packed":
        budget = cache_budget(given if isinstance(given := config.train.pack_tokens, int) else largest.tokens)
        prompts = min(
            prompts, max(budget // (prompt_length + method.num_generations * method.max_completion_length), 1)
        )
    sequences = prompts * method.num_generations
    # The packed engine holds a prompt once for its group, and twice while it arranges the cache.
    prompt_copies = 2 * prompts if config.engine.name == "packed" else sequences
    tokens = prompt_copies * prompt_length + sequences * method.max_completion_length
    sampling = sequences * shape.vocabulary * (40 if method.top_p < 1 else 20)
    return tokens * shape.layers * 2 * shape.key * compute_width(config) + sampling


def _holes(config: RunConfig, shape: Shape, activations: float) -> float:
    """Freed memory that stays resident between tensors that are still needed."""
    sizes = (one.inputs * one.outputs * compute_width(config) for one in shape.linears)
    is_quantized = config.adapter.base_quantization != "none"
    # Each dequantized weight can leave one, which only a long pack's activations fill.
    dequantized = sum(size for size in sizes if size < MALLOC_MAPS_FROM) if is_quantized else 0
    if config.train.gradient_checkpointing:
        return CPU_HOLES_WHEN_RECOMPUTING * activations + min(dequantized / 4, activations)
    return max(CPU_HOLES * activations, dequantized - activations / 2)


def estimate(config: RunConfig, shape: Shape, workload: Workload, largest: Pass, beside: float = 0) -> Estimate:
    """`beside` is what else stays on the device: reward models, or vLLM."""
    hardware, on_cpu = config.hardware, config.hardware.device == "cpu"
    tokens, per_token = largest.tokens / hardware.context_parallel, token_bytes(config, shape)
    parts = _resting(config, shape)
    resting = sum(parts.values()) + beside
    parts |= {
        "weight copies": _working_weights(config, shape),
        "activations": tokens * per_token,
        "head": _head(config, shape, tokens),
        "rollout cache": _rollout(config, shape, workload, largest),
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
