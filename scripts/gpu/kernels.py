"""The kernels, both attention backends and a packed DPO step, beside plain PyTorch."""

import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.check.cases import attention_case
from runner.config.sections.kernels import KernelsConfig
from runner_kernels.checks import SMALL, Case, Sizes, make_case
from runner_kernels.tolerance import rounding_tolerance
from scripts.bench_kernels import DPOStep, best_milliseconds
from scripts.gpu.check import Check, Outcome, Setting

LLAMA_8B = Sizes(4001, hidden=4096, intermediate=14336, heads=32, key_heads=8, head_width=128, vocabulary=128256)
STEP_LAYERS = 2
STEP_TOLERANCE = 4  # times a single kernel's, since rounding adds up over a model
ROUNDS = 5


def checks(setting: Setting) -> Iterator[Check]:
    sizes, device, dtype = SMALL if setting.is_small else LLAMA_8B, setting.device, setting.dtype
    backends = ["sdpa", "flex"] if device.type == "cuda" else ["sdpa"]
    cases = {
        name: partial(make_case, name, sizes, device, dtype, False)
        for name in ("head", "lora", "swiglu", "rms_norm", "rope")
    }
    cases |= {f"{name}, trained": partial(make_case, name, sizes, device, dtype, True) for name in ("head", "rms_norm")}
    cases |= {f"attention, {name}": partial(attention_case, sizes, device, dtype, name) for name in backends}
    for name, build in cases.items():
        yield Check(name, partial(check_case, name, build, setting))
    yield Check("DPO step", partial(check_step, sizes, setting, backends[-1]), ("peft",))


def liger_version(kernel: str, case: Any) -> Callable[[], Tensor] | None:
    """For timing only. Liger overwrites some of its inputs, so it must run after the check."""
    if not case.inputs[0].is_cuda or importlib.util.find_spec("liger_kernel") is None:
        return None
    from liger_kernel.transformers import functional as liger

    versions: dict[str, Callable[..., Tensor]] = {
        "head": lambda x, weight, _, targets: liger.liger_fused_linear_cross_entropy(x, weight, targets),
        "rms_norm": liger.liger_rms_norm,
        "swiglu": lambda gate, up, _: liger.liger_swiglu(gate, up),
        "rope": lambda q, cos, sin: liger.liger_rope(q, q[:, :1].detach().clone(), cos, sin)[0],
    }
    return partial(versions[kernel], *case.fused.args) if kernel in versions else None


def peak_mib(run: Callable[[], Tensor], inputs: Sequence[Tensor]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(run().sum(), inputs)
    return round((torch.cuda.max_memory_allocated() - before) / 2**20)


def costs(runs: Sequence[Callable[[], Tensor]], inputs: Sequence[Sequence[Tensor]], setting: Setting) -> dict[str, Any]:
    """`runs` are the plain version, ours and perhaps Liger's."""
    times = best_milliseconds(runs, inputs, 0 if setting.is_small else ROUNDS)
    figures: dict[str, Any] = {
        f"{name}_ms": round(ms, 2) for name, ms in zip(("plain", "ours", "liger"), times, strict=False)
    }
    if setting.device.type == "cuda":
        figures |= {"plain_mib": peak_mib(runs[0], inputs[0]), "ours_mib": peak_mib(runs[1], inputs[1])}
    return figures


def check_case(name: str, build: Callable[[], Case], setting: Setting) -> Outcome:
    case = build()
    runs, error = [case.plain, case.fused, *filter(None, [liger_version(name.split(",")[0], case)])], case.error()
    return error <= rounding_tolerance("kernel", setting.device, setting.dtype), {
        "error": error,
        **costs(runs, [case.inputs] * len(runs), setting),
    }


def check_step(sizes: Sizes, setting: Setting, backend: str) -> Outcome:
    device, dtype = setting.device, setting.dtype
    rope = (
        "on"
        if importlib.util.find_spec("kernels") and hasattr(importlib.import_module("kernels"), "kernelize")
        else "off"
    )
    plain = DPOStep(sizes, STEP_LAYERS, KernelsConfig(all="off"), device, dtype, "sdpa")
    fused = DPOStep(sizes, STEP_LAYERS, KernelsConfig(all="on", onednn="off", rope=rope), device, dtype, backend)
    # The margin's gradient is the loss's up to a factor, which in bf16 is too noisy to compare.
    expected, actual = (
        torch.cat([grad.flatten() for grad in torch.autograd.grad(step.margins().sum(), step.trained)])
        for step in (plain, fused)
    )
    error = float((actual - expected).norm() / expected.norm())
    figures = {"error": error, "rope_kernel": rope, **costs([plain, fused], [plain.trained, fused.trained], setting)}
    if device.type == "cuda":
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            fused().backward()
            torch.cuda.set_sync_debug_mode("default")
        figures["host_waits"] = [
            f"{one.filename}:{one.lineno}" for one in caught if "synchronizing" in str(one.message)
        ]
    return error <= STEP_TOLERANCE * rounding_tolerance("kernel", device, dtype), figures
