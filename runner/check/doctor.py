"""`doctor`: checks this machine's devices, kernels and attention against plain PyTorch."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Literal

import torch

from runner.check.cases import attention_case
from runner.check.duration import matmul_rate
from runner.check.validate import validate
from runner.config.rule import Facts
from runner.config.schema import RunConfig
from runner.core.machine import detect_machine
from runner.models.base.loading import DTYPES
from runner.models.shape import UnknownShape, preset_shape, read_shape
from runner.models.start import find_start
from runner.specs.from_config import policy_spec
from runner_kernels.attention.flex import MAX_HEAD_WIDTH, prefers_flex
from runner_kernels.checks import SMALL, Case, Sizes, make_case
from runner_kernels.tolerance import rounding_tolerance

log = logging.getLogger(__name__)

KERNELS = ("head", "lora", "swiglu", "rms_norm", "rope")
ATTENTION_TOKENS = 500  # several of FlexAttention's blocks, within its shortest compiled length


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


def examine_machine(config: RunConfig) -> Iterator[Finding]:
    """In the run's dtype, and with its model's heads. Refuses hardware that the run cannot use at all."""
    machine = detect_machine()
    config = replace(config, hardware=config.hardware.resolved_on(machine))
    validate(config, Facts(machine=machine))
    on_gpu, dtype, sizes = config.hardware.device == "cuda", DTYPES[config.hardware.compute_dtype], _sizes(config)
    yield Finding("machine", "ok", f"{machine}; torch {torch.__version__}; {config.hardware.compute_dtype}")
    devices = (
        [torch.device("cuda", index) for index in range(config.hardware.processes or 1)]
        if on_gpu
        else [torch.device("cpu")]
    )
    for device in devices:
        yield _attempt(f"products on {device}", partial(_products, device, dtype))
    device = devices[0]

    def compared(name: str, build: Callable[[], Case], *needs: str) -> Finding:
        return _attempt(name, lambda: _judged(build().error(), device, dtype), *needs)

    triton = ["triton"] if on_gpu else []
    for kernel in KERNELS:
        yield compared(f"kernel {kernel}", partial(make_case, kernel, SMALL, device, dtype, True), *triton)
    heads = f"{sizes.heads} heads of {sizes.head_width}"
    yield compared(f"attention sdpa, {heads}", partial(attention_case, sizes, device, dtype, "sdpa"))
    if on_gpu and prefers_flex(torch.cuda.get_device_capability(device)) and sizes.head_width <= MAX_HEAD_WIDTH:
        yield compared(f"attention flex, {heads}", partial(attention_case, sizes, device, dtype, "flex"), *triton)
    else:
        yield Finding("attention flex", "skipped", "runs use it on Ampere GPUs and later, for heads up to 256 wide")
    yield _attempt("4-bit weights", partial(_four_bit, device, dtype), "bitsandbytes")


def _sizes(config: RunConfig) -> Sizes:
    start, sizes = find_start(policy_spec(config)), replace(SMALL, tokens=ATTENTION_TOKENS)
    try:
        shape = preset_shape(start.path) or read_shape(start, config.model.trust_remote_code)
    except UnknownShape:
        log.warning("The sizes of %s are not known here, so attention is checked with other heads.", start.path)
        return sizes
    width = shape.query // shape.heads
    return replace(sizes, heads=shape.heads, key_heads=max(shape.key // width, 1), head_width=width)


def _attempt(name: str, check: Callable[[], tuple[bool, str]], *needs: str) -> Finding:
    if missing := [package for package in needs if find_spec(package) is None]:
        return Finding(name, "skipped", f"pip install {' '.join(missing)}")
    try:
        passed, detail = check()
    except Exception as error:  # compilers and drivers raise many kinds, and the other checks are still worth having
        passed, detail = False, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return Finding(name, "ok" if passed else "failed", detail)


def _judged(error: float, device: torch.device, dtype: torch.dtype) -> tuple[bool, str]:
    return error <= rounding_tolerance("kernel", device, dtype), f"off by {error:.1e}"


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.detach().float().cpu() - expected).norm() / expected.norm())


def _products(device: torch.device, dtype: torch.dtype) -> tuple[bool, str]:
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    passed, detail = _judged(_error((own := x.to(device, dtype)) @ own, x @ x), device, dtype)
    rate = matmul_rate(device, dtype, 768)
    if rate > 1e12:  # so fast a device needs a larger product to show its rate
        rate = matmul_rate(device, dtype, 8192)
    return passed, f"{detail}, {rate / 1e9:,.0f} GFLOP/s"


def _four_bit(device: torch.device, dtype: torch.dtype) -> tuple[bool, str]:
    """NF4 itself rounds a normal weight by about 9%."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    error = _error(dequantize_4bit(*quantize_4bit(weight.to(device, dtype), quant_type="nf4")), weight)
    return error < 0.12, f"rounds by {error:.0%}"
