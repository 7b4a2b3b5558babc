"""Prove the GPU path on one GPU in eight minutes, most important first. It downloads nothing.

It runs from a bare checkout, and skips by name what lacks a package; scripts/make_gpu_bundle.py supplies those.
The exit status is 1 if anything disagrees or fails, and 2 without a GPU.
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # on some CPUs, importing bitsandbytes asks the hub for a kernel
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))

import torch

from scripts.gpu import kernels, runs, speed
from scripts.gpu.check import Check, Setting

GROUPS = {"kernels": kernels.checks, "runs": runs.checks, "speed": speed.checks}


def is_installed(module: str) -> bool:
    return (
        importlib.util.find_spec(module.partition(".")[0]) is not None and importlib.util.find_spec(module) is not None
    )


def outcome_of(check: Check, skipped: Sequence[str], is_late: bool) -> dict[str, Any]:
    if missing := [module.partition(".")[0] for module in check.needs if not is_installed(module)]:
        return {"status": "skipped", "reason": f"needs {', '.join(missing)}"}
    if is_late or check.name.startswith(tuple(skipped)):
        return {"status": "skipped", "reason": "out of time" if is_late else "--skip"}
    started = time.monotonic()
    try:
        with redirect_stdout(sys.stderr):  # the runs' own output
            passed, figures = check.run()
    except Exception as error:  # the remaining checks are still worth having
        traceback.print_exc()
        passed, figures = False, {"error": f"{type(error).__name__}: {error}"}
    return {"status": "ok" if passed else "FAILED", **figures, "took_s": round(time.monotonic() - started, 1)}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, at which times and memory mean nothing")
    parser.add_argument("--smoke", action="store_true", help="the same on the CPU, without FlexAttention")
    parser.add_argument("--json", type=Path, default=Path("outputs/gpu-check.json"), help="rewritten after each check")
    parser.add_argument("--minutes", type=float, default=7, help="no check starts after this (%(default)s)")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="checks whose names start so")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    if options.smoke:
        name, device, dtype = "CPU", torch.device("cpu"), torch.float32
    elif torch.cuda.is_available():
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        name, device = torch.cuda.get_device_name(), torch.device("cuda", 0)
    else:
        print("PyTorch sees no CUDA GPU. Install a CUDA build of torch, or pass --smoke.", file=sys.stderr)
        return 2

    report: dict[str, Any] = {"device": name, "torch": torch.__version__, "dtype": str(dtype), "checks": []}
    print(f"{name}, torch {torch.__version__}, {dtype}\n\n| check | result | figures |\n| --- | --- | --- |")
    options.json.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * options.minutes
    with tempfile.TemporaryDirectory(prefix="espalier-gpu-") as scratch:
        setting = Setting(device, dtype, options.small or options.smoke, Path(scratch))
        for check in (check for group in options.only for check in GROUPS[group](setting)):
            outcome = outcome_of(check, options.skip, not setting.is_small and time.monotonic() > deadline)
            report["checks"].append({"name": check.name, **outcome})
            options.json.write_text(json.dumps(report, indent=2) + "\n")
            figures = [
                f"{key} {f'{value:.3g}' if isinstance(value, float) else value}" for key, value in outcome.items()
            ]
            print(f"| {check.name} | {outcome['status']} | {', '.join(figures[1:])} |", flush=True)
    failed, skipped = (
        [check["name"] for check in report["checks"] if check["status"] == status] for status in ("FAILED", "skipped")
    )
    print(f"\nFailed: {'; '.join(failed)}" if failed else "\nAll that ran agree.")
    if skipped:
        print(f"Skipped: {'; '.join(skipped)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
