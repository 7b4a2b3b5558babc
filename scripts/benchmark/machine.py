"""Names the machine of a measurement, and times its matrix products."""

import platform
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from runner.config.schema import RunConfig
from runner.models.base.loading import DTYPES
from runner_kernels import onednn


def describe_cpu() -> str:
    """Return the CPU's name, and the number of threads that PyTorch uses."""
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads"


def describe_hardware(config: RunConfig) -> str:
    """Return a description of the devices and the precision that a run used."""
    hardware = config.hardware
    if hardware.device == "cuda":
        return f"{hardware.world_size} x {torch.cuda.get_device_name()}, {hardware.compute_dtype}"
    return f"CPU only: {describe_cpu()}, {hardware.compute_dtype}"


def matmul_rates(config: RunConfig) -> dict[str, float]:
    """Return the FLOP/s of each library that the packed engine can use, at its best over a few shapes."""
    device = config.hardware.device
    dtype = DTYPES[config.hardware.compute_dtype]
    products: dict[str, Callable[..., torch.Tensor]] = {}
    if device == "cuda":
        products["cuBLAS"] = F.linear
        shapes = [(8192, 8192, 8192)]
        devices = config.hardware.world_size
    else:
        products["BLAS"] = F.linear
        shapes = [(1024, 576, 1536), (2048, 1536, 576), (2048, 2048, 2048)]
        devices = 1
    if device == "cpu" and dtype == torch.float32 and onednn.is_available():
        products["oneDNN"] = onednn.linear

    rates = dict.fromkeys(products, 0.0)
    for rows, inputs, outputs in shapes:
        x = torch.randn(rows, inputs, device=device, dtype=dtype)
        weight = torch.randn(outputs, inputs, device=device, dtype=dtype)
        for name, product in 5 * list(products.items()):
            started = time.perf_counter()
            product(x, weight)[0, 0].item()  # reading a value waits for a GPU
            rates[name] = max(rates[name], 2 * rows * inputs * outputs / (time.perf_counter() - started))
    return {name: rate * devices for name, rate in rates.items()}
