"""How long a run will take: its arithmetic over a share of the device's rate. Good to a factor of about two."""

import time

import torch

from runner.check.memory.activations import recomputed_layers
from runner.config.schema import RunConfig
from runner.config.sections.hardware import HardwareConfig
from runner.core.gpus import find_gpu
from runner.core.machine import detect_machine
from runner.models.shape import ModelShape

# Dense 16-bit TFLOP/s of a typical GPU of each generation, and the share of that which training is taken to reach.
PEAK_TFLOPS = {(7, 0): 125, (7, 5): 65, (8, 0): 312, (8, 6): 100, (8, 9): 160, (9, 0): 990, (10, 0): 2250, (12, 0): 210}
SHARE = {"cuda": 0.35, "cpu": 0.6}
FP32_SLOWDOWN = 8  # without tensor cores


def training_seconds(config: RunConfig, shape: ModelShape, tokens: float, sequence_length: float) -> float | None:
    """For `tokens` in all, without loading, evaluation and sampling. None if the device's rate is not known."""
    if (rate := _rate(config.hardware)) is None:
        return None
    projections = shape.hidden * 2 * (shape.query + shape.key)
    mlp = shape.hidden * shape.intermediate * (3 if shape.is_gated else 2)
    scores = shape.query * sequence_length  # two products, over half of the sequence on average
    head = 0 if config.rl_method.scalar_head else shape.hidden * shape.vocabulary / 2  # prompts need none
    forward = 2 * (shape.layers * (projections + mlp + scores) + head)
    recomputed = recomputed_layers(config, shape) / shape.layers
    passes = 2 + config.adapter.trains_base + recomputed + config.rl_method.uses_reference
    return tokens * forward * passes / (rate * SHARE[config.hardware.device])


def _rate(hardware: HardwareConfig) -> float | None:
    """FLOP/s of all the run's processes. A CPU's is measured here."""
    if hardware.device == "cpu":
        return matmul_rate(torch.device("cpu"), torch.float32, 768) * hardware.nodes
    gpu = find_gpu(hardware.gpu or next(iter(detect_machine().gpus), ""))
    if gpu is None:
        return None
    peak = PEAK_TFLOPS[max(capability for capability in PEAK_TFLOPS if capability <= gpu.capability)] * 1e12
    return peak * hardware.world_size / (FP32_SLOWDOWN if hardware.compute_dtype == "fp32" else 1)


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """FLOP/s of a square product, at the best of three tries."""
    x, seconds = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(3):
        started = time.perf_counter()
        (x @ x)[0, 0].item()  # reading a value waits for a GPU
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
