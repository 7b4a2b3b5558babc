"""Checks of the experts' grouped products at the presets' sizes: their results, their repeatability and their waits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from runner_kernels.checks import SMALL, Case, Sizes, make_case
from runner_kernels.dispatch import has_triton
from runner_kernels.grouped_products import suits_triton
from scripts.gpu.check import Check, Outcome, Setting
from scripts.gpu.kernels import check_case, host_waits

# The first stack of each, on the rows of a pack of 2,000 tokens.
QWEN3_30B = replace(SMALL, tokens=8 * 2001, hidden=2048, intermediate=1536, experts=128)
GPT_OSS_20B = replace(SMALL, tokens=4 * 2001, hidden=2880, intermediate=5760, experts=32, rank=100)
DECODING = replace(QWEN3_30B, tokens=8 * 3)  # most experts get no row


def checks(setting: Setting) -> Iterator[Check]:
    """Yield this group's checks. Those in fp16 and fp32 reach Triton also on a GPU that has PyTorch's kernel."""
    cases = [
        ("experts with LoRA", "experts", QWEN3_30B, setting.dtype, False),
        ("experts, trained", "experts", QWEN3_30B, setting.dtype, True),
        ("experts, trained in fp16", "experts", QWEN3_30B, torch.float16, True),
        ("experts, trained in fp32", "experts", replace(QWEN3_30B, experts=32, tokens=2001), torch.float32, True),
        ("4-bit experts", "experts_4bit", GPT_OSS_20B, setting.dtype, False),
        ("4-bit experts, decoding", "experts_4bit", DECODING, setting.dtype, False),
    ]
    for name, kernel, sizes, dtype, train_weights in cases:
        needs: tuple[str, ...] = ()
        if kernel == "experts_4bit":
            needs = ("bitsandbytes",)
        if setting.is_small:
            sizes = SMALL
        yield Check(name, partial(check_experts, kernel, sizes, replace(setting, dtype=dtype), train_weights), needs)


def check_experts(kernel: str, sizes: Sizes, setting: Setting, train_weights: bool) -> Outcome:
    """Check that the products agree with a loop over the experts, repeat to the bit, and never make the host wait."""
    case = make_case(kernel, sizes, setting.device, setting.dtype, train_weights)
    agrees, figures = check_case(kernel, lambda: case, setting)
    figures["repeats"] = _repeats(case)
    passed = agrees and figures["repeats"]
    if setting.device.type == "cuda" and has_triton() and suits_triton(setting.device):
        figures["host_waits"] = host_waits(lambda: case.fused().sum())
        passed = passed and not figures["host_waits"]
    return passed, figures


def _repeats(case: Case) -> bool:
    """True if two passes give exactly the same result and gradients."""
    first, second = (case.with_gradients(case.fused()) for _ in range(2))
    return all(map(torch.equal, first, second))
