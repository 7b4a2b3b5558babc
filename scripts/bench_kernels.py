"""Print each kernel's own gain on this CPU, as the tables of docs/engines.md. It needs no download."""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # on some CPUs, importing bitsandbytes asks the hub for a kernel

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from runner.check.cases import TARGET_SHARE, attention_case, pairs_pack
from runner.config.sections.kernels import KERNELS, KernelsConfig
from runner.models.fusion.applying import apply_kernels
from runner.scoring.scorer import Scorer, scores_by_role
from runner.specs.from_config import kernels_spec
from runner_kernels import native, onednn
from runner_kernels.checks import SMALL, Sizes, make_case, saved_bytes

SMOLLM2_135M = Sizes(2000, hidden=576, intermediate=1536, heads=9, key_heads=3, head_width=64, vocabulary=49152)
SMOLLM2_LAYERS = 30
CPU = torch.device("cpu")


class DPOStep:
    """A Llama with LoRA and random weights. Calling it scores one pack with the reference and the policy."""

    def __init__(
        self, sizes: Sizes, layers: int, kernels: KernelsConfig, device: torch.device, dtype: torch.dtype, backend: str
    ) -> None:
        torch.manual_seed(0)
        config = LlamaConfig(
            hidden_size=sizes.hidden,
            intermediate_size=sizes.intermediate,
            num_hidden_layers=layers,
            num_attention_heads=sizes.heads,
            num_key_value_heads=sizes.key_heads,
            head_dim=sizes.head_width,
            vocab_size=sizes.vocabulary,
            tie_word_embeddings=True,
        )
        with device:
            base = LlamaForCausalLM(config).to(dtype)
        self.model = get_peft_model(base, LoraConfig(r=sizes.rank, target_modules="all-linear")).train()
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        for parameter in self.trained:  # half of them start at zero, which would hide the gradients of the rest
            torch.nn.init.normal_(parameter, std=0.01)
        self.applied = apply_kernels(self.model, kernels_spec(kernels), device=device, dtype=dtype)
        self.scorer = Scorer(self.model, device, dtype, backend=backend, fused_head=self.applied.fused_head)
        self.pack = pairs_pack(sizes)

    def margins(self) -> Tensor:
        scores = scores_by_role(self.pack, self.scorer(self.pack)[0])
        return scores["chosen"].total - scores["rejected"].total

    def __call__(self) -> Tensor:
        use_libraries(self.applied.on)
        with torch.no_grad(), self.model.disable_adapter():
            reference = self.margins()
        return -F.logsigmoid(0.1 * (self.margins() - reference)).mean()


def best_milliseconds(
    runs: Sequence[Callable[[], Tensor]], inputs: Sequence[Sequence[Tensor]], rounds: int
) -> list[float]:
    """Forward and backward of each run. They take turns, so that a busy moment does not fall on one alone."""
    best = [float("inf")] * len(runs)
    upstream: dict[int, Tensor] = {}
    # One thread's CPU time is its wall time on a quiet machine, and stays near that on a busy one.
    clock = time.process_time if inputs[0][0].is_cpu and torch.get_num_threads() == 1 else time.perf_counter
    for _ in range(rounds + 1):
        for index, (run, leaves) in enumerate(zip(runs, inputs, strict=True)):
            wait = torch.cuda.synchronize if leaves[0].is_cuda else lambda: None
            wait()
            start = clock()
            result = run()
            if index not in upstream:
                upstream[index] = torch.randn_like(result)
            torch.autograd.grad(result, leaves, upstream[index])
            wait()
            best[index] = min(best[index], 1000 * (clock() - start))
    return best


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def use_libraries(names: Sequence[str]) -> None:
    onednn.set_enabled("onednn" in names and onednn.is_available())
    native.set_enabled("native" in names)


def on_libraries(run: Callable[[], Tensor], *names: str) -> Tensor:
    use_libraries(names)
    return run()


def kernel_table(sizes: Sizes, rounds: int) -> None:
    head_sizes = replace(sizes, tokens=round(sizes.tokens * TARGET_SHARE))
    cases = {
        "head, frozen": make_case("head", head_sizes, CPU, torch.float32, train_weights=False),
        "head, trained": make_case("head", head_sizes, CPU, torch.float32, train_weights=True),
        **{name: make_case(name, sizes, CPU, torch.float32, False) for name in ("lora", "swiglu", "rms_norm", "rope")},
        "attention": attention_case(sizes, CPU, torch.float32, "sdpa"),
    }
    serves = {"onednn": ("head", "lora"), "native": ("swiglu", "rms_norm", "attention")}
    print_header("kernel", "plain, ms", "kernel, ms", "with oneDNN, ms", "in C, ms")
    for name, case in cases.items():
        runs = {"plain": partial(on_libraries, case.plain), "kernel": partial(on_libraries, case.fused)}
        runs |= {one: partial(on_libraries, case.fused, one) for one, own in serves.items() if name.startswith(own)}
        times = best_milliseconds([*runs.values()], [case.inputs] * len(runs), rounds * (1 if "head" in name else 5))
        cells = {key: f"{time:.1f}" for key, time in zip(runs, times, strict=True)}
        print_row(name, *(cells.get(key, "") for key in ("plain", "kernel", *serves)))


def step_table(sizes: Sizes, layers: int, rounds: int) -> None:
    configs = {"none": KernelsConfig(all="off")}
    configs |= {
        f"{kernel} alone": KernelsConfig(**{"all": "off", kernel: "on"}) for kernel in KERNELS if kernel != "onednn"
    }
    configs["all but onednn"] = KernelsConfig(onednn="off")
    if onednn.is_available():
        configs |= {"onednn alone": KernelsConfig(all="off", onednn="on"), "all": KernelsConfig(all="on")}
    # The vocabulary shrinks with the depth, so that the head keeps its share of the work.
    sizes = replace(sizes, vocabulary=sizes.vocabulary * layers // SMOLLM2_LAYERS)
    steps = [DPOStep(sizes, layers, config, CPU, torch.float32, "sdpa") for config in configs.values()]
    times = best_milliseconds(steps, [step.trained for step in steps], rounds)
    print_header("kernels on", "step, ms", "gain", "kept for backward, MiB")
    for name, step, milliseconds in zip(configs, steps, times, strict=True):
        kept = saved_bytes(step, step.model.parameters()) / 2**20
        print_row(name, f"{milliseconds:.0f}", f"{times[0] / milliseconds:.2f}x", f"{kept:.0f}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that the script works")
    sizes = SMALL if parser.parse_args(arguments).smoke else SMOLLM2_135M
    print(f"{torch.cpu.get_capabilities().get('cpu_name')}, threads={torch.get_num_threads()}, fp32, {sizes}")
    kernel_table(sizes, rounds=2)
    step_table(sizes, layers=3, rounds=2)


if __name__ == "__main__":
    main()
