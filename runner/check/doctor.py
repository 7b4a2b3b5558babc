"""`doctor`: checks this machine's devices, kernels and attention against plain PyTorch."""

import logging
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.check.duration import matmul_rate
from runner.check.validate import validate
from runner.config.rule import Facts
from runner.config.schema import RunConfig
from runner.core.installation import install_command
from runner.core.machine import detect_machine
from runner.core.pack import Pack, build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.models.base.loading import DTYPES
from runner.models.shape import UnknownShape, preset_shape, read_shape
from runner.models.start import find_start
from runner.specs.from_config import policy_spec
from runner_kernels.attention.backends import tree_attention
from runner_kernels.attention.flex import MAX_HEAD_WIDTH, prefers_flex
from runner_kernels.attention.tree import Tree
from runner_kernels.checks import SMALL, Case, Sizes, make_case
from runner_kernels.tolerance import rounding_tolerance

log = logging.getLogger(__name__)

KERNELS = ("head", "lora", "swiglu", "rms_norm", "rope", "experts")
ATTENTION_TOKENS = 500  # several of FlexAttention's blocks, within its shortest compiled length

TARGET_SHARE = 0.2  # the completions' share of a test pack's tokens, as in question answering over a passage


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, which is one line of `doctor`'s output."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


def examine_machine(config: RunConfig) -> Iterator[Finding]:
    """Check the devices, kernels and attention in the run's dtype and head sizes, and yield each `Finding`.

    Raises a Refusal for hardware that the run cannot use at all.
    """
    machine = detect_machine()
    config = replace(config, hardware=config.hardware.resolved_on(machine))
    validate(config, Facts(machine=machine))
    on_gpu = config.hardware.device == "cuda"
    dtype = DTYPES[config.hardware.compute_dtype]
    sizes = _attention_sizes(config)
    yield Finding("machine", "ok", f"{machine}; torch {torch.__version__}; {config.hardware.compute_dtype}")

    devices = [torch.device("cpu")]
    triton = []  # the packages that the kernels need
    if on_gpu:
        devices = [torch.device("cuda", index) for index in range(config.hardware.processes or 1)]
        triton = ["triton"]
    for device in devices:
        yield _run_check(f"products on {device}", partial(_check_matmul, device, dtype))
    device = devices[0]

    def check_case(name: str, build: Callable[[], Case], *needs: str) -> Finding:
        """Compare the case that `build` makes with plain PyTorch. Skip it if a package in `needs` is missing."""
        return _run_check(name, lambda: _check_tolerance(build().error(), device, dtype), *needs)

    for kernel in KERNELS:
        yield check_case(f"kernel {kernel}", partial(make_case, kernel, SMALL, device, dtype, True), *triton)
    heads = f"{sizes.heads} heads of {sizes.head_width}"
    yield check_case(f"attention sdpa, {heads}", partial(attention_case, sizes, device, dtype, "sdpa"))
    if on_gpu and prefers_flex(torch.cuda.get_device_capability(device)) and sizes.head_width <= MAX_HEAD_WIDTH:
        yield check_case(f"attention flex, {heads}", partial(attention_case, sizes, device, dtype, "flex"), *triton)
    else:
        yield Finding("attention flex", "skipped", "runs use it on Ampere GPUs and later, for heads up to 256 wide")
    yield _run_check("4-bit weights", partial(_check_four_bit, device, dtype), "bitsandbytes")
    build = partial(make_case, "experts_4bit", SMALL, device, dtype, True)
    yield check_case("kernel experts_4bit", build, "bitsandbytes", *triton)


def _attention_sizes(config: RunConfig) -> Sizes:
    """Return the sizes at which attention is checked, with the heads of the run's model if they are known."""
    start = find_start(policy_spec(config))
    sizes = replace(SMALL, tokens=ATTENTION_TOKENS)
    try:
        shape = preset_shape(start.path) or read_shape(start, config.model.trust_remote_code)
    except UnknownShape:
        log.warning("The sizes of %s are not known here, so attention is checked with other heads.", start.path)
        return sizes
    width = shape.query // shape.heads
    return replace(sizes, heads=shape.heads, key_heads=max(shape.key // width, 1), head_width=width)


def _run_check(name: str, check: Callable[[], tuple[bool, str]], *needs: str) -> Finding:
    """Run a check, which returns whether it passed and a description. Skip it if a package in `needs` is missing."""
    missing = [package for package in needs if find_spec(package) is None]
    if missing:
        return Finding(name, "skipped", install_command(*missing))
    try:
        passed, detail = check()
    except Exception as error:  # compilers and drivers raise many kinds, and the other checks are still worth having
        first_line = str(error).strip().partition("\n")[0]
        return Finding(name, "failed", f"{type(error).__name__}: {first_line}")
    if passed:
        return Finding(name, "ok", detail)
    return Finding(name, "failed", detail)


def _check_tolerance(error: float, device: torch.device, dtype: torch.dtype) -> tuple[bool, str]:
    """Return whether a numerical error is within the rounding tolerance, and a description of its size."""
    return error <= rounding_tolerance("kernel", device, dtype), f"off by {error:.1e}"


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the relative error, in the Euclidean norm."""
    return float((actual.detach().float().cpu() - expected).norm() / expected.norm())


def _check_matmul(device: torch.device, dtype: torch.dtype) -> tuple[bool, str]:
    """Return whether a matrix product is right on this device, and a description with its speed."""
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    on_device = x.to(device, dtype)
    passed, detail = _check_tolerance(_relative_error(on_device @ on_device, x @ x), device, dtype)
    rate = matmul_rate(device, dtype, 768)
    if rate > 1e12:  # so fast a device needs a larger product to show its rate
        rate = matmul_rate(device, dtype, 8192)
    return passed, f"{detail}, {rate / 1e9:,.0f} GFLOP/s"


def _check_four_bit(device: torch.device, dtype: torch.dtype) -> tuple[bool, str]:
    """Return whether an NF4 round trip stays near its expected error of 9%, and a description of the error."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    error = _relative_error(dequantize_4bit(*quantize_4bit(weight.to(device, dtype), quant_type="nf4")), weight)
    return error < 0.12, f"rounds by {error:.0%}"


def pairs_pack(sizes: Sizes) -> Pack:
    """Return a pack of two prompts with two completions each, and about `sizes.tokens` in all."""
    rng = random.Random(0)

    def ids(share: float) -> list[int]:
        """Return random ids for this share of the pack's tokens."""
        return [rng.randrange(sizes.vocabulary) for _ in range(round(sizes.tokens * share))]

    def branches() -> list[Branch]:
        """Return a random chosen and rejected completion."""
        return [Branch("chosen", ids(TARGET_SHARE * 0.3)), Branch("rejected", ids(TARGET_SHARE * 0.2))]

    return build_pack([Row(Prompt(ids((1 - TARGET_SHARE) * share)), branches()) for share in (0.4, 0.6)])


def attention_case(sizes: Sizes, device: torch.device, dtype: torch.dtype, backend: str) -> Case:
    """Return a case that compares tree attention with one SDPA call under the full T x T mask."""
    pack = pairs_pack(sizes)
    tree = Tree(torch.from_numpy(pack.end), torch.from_numpy(pack.positions))
    tokens = torch.arange(len(pack))
    q, k, v = (
        torch.randn(1, len(tree), heads, sizes.head_width, device=device, dtype=dtype).transpose(1, 2).requires_grad_()
        for heads in (sizes.heads, sizes.key_heads, sizes.key_heads)
    )
    mask = tree.visible(tokens, tokens, None).to(device)
    scale = sizes.head_width**-0.5

    def masked() -> Tensor:
        """Return the reference output, from SDPA with the full mask."""
        keys, values = (x.repeat_interleave(sizes.heads // sizes.key_heads, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, keys, values, mask).transpose(1, 2)

    return Case(partial(tree_attention, q, k, v, tree, scale=scale, backend=backend), masked, (q, k, v))
