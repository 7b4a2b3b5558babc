"""Estimates a run's FLOPs and the rate at which its devices do them. Their ratio is good to a factor of about two.

A GPU is taken to reach 35% of its peak 16-bit rate, and a CPU 60% of its measured matmul rate. step_time.py adds the
time of the kernel launches.
"""

import time

import torch

from runner.check.memory.activations import recomputed_layers
from runner.config.schema import RunConfig
from runner.config.sections.hardware import HardwareConfig
from runner.core.machine import detect_machine, find_gpu
from runner.models.shape import ModelShape

# Dense 16-bit TFLOP/s of a typical GPU of each generation, and the share of that which training is taken to reach.
PEAK_TFLOPS = {(7, 0): 125, (7, 5): 65, (8, 0): 312, (8, 6): 100, (8, 9): 160, (9, 0): 990, (10, 0): 2250, (12, 0): 210}
UTILIZATION = {"cuda": 0.35, "cpu": 0.6}
FP32_SLOWDOWN = 8  # without tensor cores


def training_flops(
    config: RunConfig, shape: ModelShape, tokens: float, sequence_length: float, forward_only: float = 0
) -> float:
    """Return the FLOPs of training on `tokens`, and of `forward_only` more tokens, such as the reference's."""
    # The multiplications for one token, in a layer and in the head.
    projections = shape.hidden * 2 * (shape.query + shape.key)
    mlp = 2 * shape.hidden * shape.intermediate
    if shape.is_gated:
        mlp += shape.hidden * shape.intermediate
    scores = shape.query * sequence_length  # two products, over half of the sequence on average
    head = 0.0
    if not config.rl_method.scalar_head:
        head = shape.hidden * shape.vocabulary / 2  # prompts need none
    forward = 2 * (shape.layers * (projections + mlp + scores) + head)

    # In units of a forward pass: itself, the activations' gradients, the weights', and recomputation.
    passes = 2 + config.adapter.trains_base + recomputed_layers(config, shape) / shape.layers
    return (tokens * passes + forward_only) * forward


def training_rate(hardware: HardwareConfig) -> float | None:
    """Return the FLOP/s that all the run's processes reach together while they are busy, or None for an unknown GPU."""
    peak = _peak_rate(hardware)
    if peak is None:
        return None
    return peak * UTILIZATION[hardware.device]


def _peak_rate(hardware: HardwareConfig) -> float | None:
    """Return the FLOP/s of all the run's processes, or None for an unknown GPU. A CPU's is measured here."""
    if hardware.device == "cpu":
        return matmul_rate(torch.device("cpu"), torch.float32, 768) * hardware.nodes
    gpu = find_gpu(hardware.gpu or next(iter(detect_machine().gpus), ""))
    if gpu is None:
        return None
    peak = PEAK_TFLOPS[max(capability for capability in PEAK_TFLOPS if capability <= gpu.capability)] * 1e12
    rate = peak * hardware.world_size
    if hardware.compute_dtype == "fp32":
        return rate / FP32_SLOWDOWN
    return rate


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """Measure the FLOP/s of a square matrix product, and return the best of three tries."""
    x = torch.ones(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        (x @ x)[0, 0].item()  # reading a value waits for a GPU
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
