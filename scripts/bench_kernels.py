"""Print each kernel's own gain on this CPU, as the tables of docs/benchmarks.md. It needs no download."""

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

from runner.check.doctor import TARGET_SHARE, attention_case, pairs_pack
from runner.config.sections.hardware import KERNELS, KernelsConfig
from runner.models.fusion.applying import apply_kernels
from runner.scoring.scorer import Scorer, scores_by_role
from runner.specs.from_config import kernels_spec
from runner_kernels import native, onednn
from runner_kernels.checks import SMALL, Sizes, make_case, saved_bytes

SMOLLM2_135M = Sizes(2000, hidden=576, intermediate=1536, heads=9, key_heads=3, head_width=64, vocabulary=49152)
SMOLLM2_LAYERS = 30
CPU = torch.device("cpu")
KERNELS_BY_LIBRARY = {"onednn": ("head", "lora"), "native": ("swiglu", "rms_norm", "attention")}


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
        """Return each pair's log-prob of the chosen answer less that of the rejected one."""
        scores = scores_by_role(self.pack, self.scorer(self.pack)[0])
        return scores["chosen"].total - scores["rejected"].total

    def __call__(self) -> Tensor:
        """Return the DPO loss."""
        use_libraries(self.applied.on)
        with torch.no_grad(), self.model.disable_adapter():
            reference = self.margins()
        return -F.logsigmoid(0.1 * (self.margins() - reference)).mean()


def best_milliseconds(
    runs: Sequence[Callable[[], Tensor]], inputs: Sequence[Sequence[Tensor]], rounds: int
) -> list[float]:
    """Return each run's best time for a forward and a backward pass, out of one pass more than `rounds`.

    The runs take turns, so that a busy moment does not fall on one alone.
    """
    on_gpu = inputs[0][0].is_cuda

    def clock() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        elif torch.get_num_threads() == 1:
            # One thread's CPU time is its wall time on a quiet machine, and stays near that on a busy one.
            return time.process_time()
        return time.perf_counter()

    best = [float("inf")] * len(runs)
    upstream_gradients: dict[int, Tensor] = {}
    for _ in range(rounds + 1):
        for index, (run, leaves) in enumerate(zip(runs, inputs, strict=True)):
            start = clock()
            result = run()
            if index not in upstream_gradients:
                upstream_gradients[index] = torch.randn_like(result)
            torch.autograd.grad(result, leaves, upstream_gradients[index])
            best[index] = min(best[index], 1000 * (clock() - start))
    return best


def print_row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def use_libraries(names: Sequence[str]) -> None:
    """Switch oneDNN and the C kernels on if they are named, and off otherwise. Both hold for the whole process."""
    onednn.set_enabled("onednn" in names and onednn.is_available())
    native.set_enabled("native" in names)


def run_with_libraries(run: Callable[[], Tensor], *names: str) -> Tensor:
    """Call `run` with only the named libraries switched on."""
    use_libraries(names)
    return run()


def print_kernel_table(sizes: Sizes, rounds: int) -> None:
    """Print the time of each kernel alone, beside its reference's."""
    head_sizes = replace(sizes, tokens=round(sizes.tokens * TARGET_SHARE))
    cases = {
        "head, frozen": make_case("head", head_sizes, CPU, torch.float32, train_weights=False),
        "head, trained": make_case("head", head_sizes, CPU, torch.float32, train_weights=True),
    }
    for kernel in ("lora", "swiglu", "rms_norm", "rope"):
        cases[kernel] = make_case(kernel, sizes, CPU, torch.float32, train_weights=False)
    cases["attention"] = attention_case(sizes, CPU, torch.float32, "sdpa")

    print_header("kernel", "plain, ms", "kernel, ms", "with oneDNN, ms", "in C, ms")
    for name, case in cases.items():
        runs = {"plain": partial(run_with_libraries, case.plain), "kernel": partial(run_with_libraries, case.fused)}
        for library, kernels in KERNELS_BY_LIBRARY.items():
            if name.startswith(kernels):
                runs[library] = partial(run_with_libraries, case.fused, library)
        own_rounds = rounds if name.startswith("head") else 5 * rounds  # the others take only milliseconds
        times = best_milliseconds(list(runs.values()), [case.inputs] * len(runs), own_rounds)
        cells = {column: f"{milliseconds:.1f}" for column, milliseconds in zip(runs, times, strict=True)}
        print_row(name, *(cells.get(column, "") for column in ("plain", "kernel", *KERNELS_BY_LIBRARY)))


def print_step_table(sizes: Sizes, layers: int, rounds: int) -> None:
    """Print the time and memory of a DPO step with no kernel, with each alone, and with all."""
    configs = {"none": KernelsConfig(all="off")}
    for kernel in KERNELS:
        if kernel != "onednn":
            configs[f"{kernel} alone"] = KernelsConfig(**{"all": "off", kernel: "on"})
    configs["all but onednn"] = KernelsConfig(onednn="off")
    if onednn.is_available():
        configs["all"] = KernelsConfig(all="on")

    # The vocabulary shrinks with the depth, so that the head keeps its share of the work.
    sizes = replace(sizes, vocabulary=sizes.vocabulary * layers // SMOLLM2_LAYERS)
    steps = [DPOStep(sizes, layers, config, CPU, torch.float32, "sdpa") for config in configs.values()]
    times = best_milliseconds(steps, [step.trained for step in steps], rounds)
    print_header("kernels on", "step, ms", "gain", "kept for backward, MiB")
    for name, step, milliseconds in zip(configs, steps, times, strict=True):
        kept_mib = saved_bytes(step, step.model.parameters()) / 2**20
        print_row(name, f"{milliseconds:.0f}", f"{times[0] / milliseconds:.2f}x", f"{kept_mib:.0f}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Print both tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that the script works")
    sizes = SMALL if parser.parse_args(arguments).smoke else SMOLLM2_135M
    print(f"{torch.cpu.get_capabilities().get('cpu_name')}, threads={torch.get_num_threads()}, fp32, {sizes}")
    print_kernel_table(sizes, rounds=2)
    print_step_table(sizes, layers=3, rounds=2)


if __name__ == "__main__":
    main()
