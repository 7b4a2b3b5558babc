"""Check and time the kernels, both attention backends and a packed DPO step on a GPU, beside plain PyTorch.

It runs from a bare checkout with torch, triton, transformers and peft, and downloads nothing.
The exit status is 1 if anything disagrees or fails, and 2 without a GPU.
"""

import argparse
import importlib.util
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # on some CPUs, importing bitsandbytes asks the hub for a kernel
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))

import torch
from torch import Tensor

from runner.config.kernels import KernelsConfig
from runner_kernels.checks import SMALL, TOLERANCE, Case, Sizes, make_case
from scripts.bench_kernels import DPOStep, attention_case, best_milliseconds, print_header, print_row

LLAMA_8B = Sizes(4001, hidden=4096, intermediate=14336, heads=32, key_heads=8, head_width=128, vocabulary=128256)
STEP_LAYERS = 2
STEP_TOLERANCE = 4  # times a single kernel's, since rounding adds up over a model
ROUNDS = 5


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


def peak_mib(run: Callable[[], Tensor], inputs: Sequence[Tensor]) -> str:
    if not inputs[0].is_cuda:
        return ""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(run().sum(), inputs)
    return f"{(torch.cuda.max_memory_allocated() - before) / 2**20:.0f}"


def report(
    name: str,
    error: float,
    tolerance: float,
    runs: Sequence[Callable[[], Tensor]],
    inputs: Sequence[Sequence[Tensor]],
) -> bool:
    """`runs` are the plain version, ours and perhaps Liger's."""
    agrees = error <= tolerance
    plain, ours, *liger = (f"{milliseconds:.2f}" for milliseconds in best_milliseconds(runs, inputs, ROUNDS))
    peaks = map(peak_mib, runs[:2], inputs)
    print_row(name, "ok" if agrees else "DISAGREES", f"{error:.1e}", plain, ours, "".join(liger), *peaks)
    return agrees


def check_case(name: str, build: Callable[[], Case], dtype: torch.dtype) -> bool:
    case = build()
    runs = [case.plain, case.fused, *filter(None, [liger_version(name.split(",")[0], case)])]
    return report(name, case.error(), TOLERANCE[dtype], runs, [case.inputs] * len(runs))


def check_step(name: str, sizes: Sizes, device: torch.device, dtype: torch.dtype, backend: str) -> bool:
    plain = DPOStep(sizes, STEP_LAYERS, KernelsConfig(all="off"), device, dtype, "sdpa")
    fused = DPOStep(sizes, STEP_LAYERS, KernelsConfig(all="on", onednn="off"), device, dtype, backend)
    # The margin's gradient is the loss's up to a factor, which in bf16 is too noisy to compare.
    expected, actual = (
        torch.cat([grad.flatten() for grad in torch.autograd.grad(step.margins().sum(), step.trained)])
        for step in (plain, fused)
    )
    error = float((actual - expected).norm() / expected.norm())
    agrees = report(name, error, STEP_TOLERANCE * TOLERANCE[dtype], [plain, fused], [plain.trained, fused.trained])
    if device.type == "cuda":
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            fused().backward()
            torch.cuda.set_sync_debug_mode("default")
        waits = [f"{one.filename}:{one.lineno}" for one in caught if "called a synchronizing" in str(one.message)]
        print(f"\nThe step waits for the GPU {len(waits)} times.", *sorted(set(waits)), sep="\n")
    return agrees


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes on the CPU, without FlexAttention")
    if parser.parse_args(arguments).smoke:
        sizes, device, dtype, backends = SMALL, torch.device("cpu"), torch.float32, ["sdpa"]
    elif torch.cuda.is_available():
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        sizes, device, backends = LLAMA_8B, torch.device("cuda"), ["sdpa", "flex"]
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {dtype}, {sizes}")
    else:
        print("PyTorch sees no CUDA GPU. Install a CUDA build of torch, or pass --smoke.", file=sys.stderr)
        return 2

    cases = {
        name: partial(make_case, name, sizes, device, dtype, False)
        for name in ("head", "lora", "swiglu", "rms_norm", "rope")
    }
    cases |= {f"{name}, trained": partial(make_case, name, sizes, device, dtype, True) for name in ("head", "rms_norm")}
    cases |= {f"attention, {name}": partial(attention_case, sizes, device, dtype, name) for name in backends}
    checks = {name: partial(check_case, name, build, dtype) for name, build in cases.items()}
    checks["DPO step"] = partial(check_step, "DPO step", sizes, device, dtype, backends[-1])

    print_header("check", "result", "error", "plain, ms", "ours, ms", "Liger, ms", "plain, MiB", "ours, MiB")
    failed = []
    for name, check in checks.items():
        try:
            if not check():
                failed.append(name)
        except Exception:  # the remaining checks are still worth having
            traceback.print_exc()
            failed.append(name)
    print("\nFailed: " + "; ".join(failed) if failed else "\nAll agree.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
