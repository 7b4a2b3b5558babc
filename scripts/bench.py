"""Time both engines alternately on one file, and print a Markdown table.

    make bench ARGS="rows.jsonl --methods dpo kto --batch-size 4 adapter=qlora"

Every run is `python -m runner` in a process of its own, with this script's environment and an empty cache.
Each run's first step warms up, and counts only towards the time of the whole command.
"""

import argparse
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel
from transformers.modeling_layers import GradientCheckpointingLayer

from runner.config.composition.compose import compose
from runner.config.schema import RunConfig
from runner.core.errors import Refusal, RunFailed
from runner.core.machine import detect_machine
from runner.core.pack import Pack, build_pack
from runner.data.prepare import prepare
from runner.engines.trl.rounds import share_of_step
from runner.methods.online import OnlineMethod
from runner.methods.registry import METHODS
from runner.models.base.loading import DTYPES
from runner.rendering.tokenizer import load_tokenizer
from runner.runs.folder import RunFolder
from runner.specs.from_config import data_spec, micro_batch_spec, tokenizer_spec
from runner_kernels import onednn

REWARD = f"rl_method.rewards=['{Path(__file__).resolve().with_name('bench_reward.py')}:alternating']"
SAMPLING = ["rl_method.num_generations=8", "rl_method.max_completion_length=64"]
# With each step's rate the same, a short trial is the start of the real run.
MEASURING = ["data.eval_fraction=0", "train.schedule=constant", "train.save_every=0"]
PACKED_ONLY = ("kernels.", "train.pack_tokens", "train.held_tokens", "train.recomputed_layers")


@dataclass(frozen=True)
class Run:
    config: RunConfig
    steps: list[dict[str, Any]]
    peak_memory_mib: float
    command_seconds: float = 0.0

    @property
    def timed(self) -> list[dict[str, Any]]:
        return self.steps[1:]


def run_once(overrides: Sequence[str], scratch: Path, cache_dir: str | None = None) -> Run:
    place = Path(tempfile.mkdtemp(dir=scratch))
    folder, cache = RunFolder(place / "run"), cache_dir or place / "cache"
    by_key = {text.partition("=")[0]: text for text in overrides}  # a later one wins
    command = [sys.executable, "-m", "runner", *by_key.values(), f"output_dir='{folder.path}'", f"cache_dir='{cache}'"]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    whole = time.perf_counter() - started
    if done.returncode:
        message = done.stderr.strip().removeprefix("Error: ") or f"It ended with status {done.returncode}."
        raise (Refusal if done.returncode == 2 else RunFailed)(message)
    steps = [line for line in folder.read_metrics() if "loss" in line]
    seconds = ", ".join(f"{line['seconds']:.2f}" for line in steps)
    shown = [by_key[key] for key in ("rl_method", "engine", "engine.micro_batch") if key in by_key]
    print(f"{' '.join(shown)}: {seconds} s", file=sys.stderr)
    return Run(folder.read_config(), steps, (folder.read_result() or {})["peak_memory_mib"], whole)


def fastest_micro_batch(trl: list[str], candidates: Sequence[int], scratch: Path) -> tuple[int, dict[int, Any]]:
    """By the second step of each. A candidate that fails, as when it runs out of memory, is noted and passed over."""
    if len(candidates) == 1:
        return candidates[0], {}
    tried: dict[int, Any] = {}
    for size in candidates:
        try:
            run = run_once([*trl, f"engine.micro_batch={size}", "train.max_steps=2"], scratch)
            tried[size] = run.steps[-1]["seconds"]
        except (Refusal, RunFailed) as error:
            tried[size] = f"failed: {error}"
            print(f"engine.micro_batch={size} {tried[size]}", file=sys.stderr)
    if not (timed := [size for size, seconds in tried.items() if isinstance(seconds, float)]):
        raise RunFailed("TRL failed with every micro-batch.")
    return min(timed, key=tried.__getitem__), tried


def candidates_for(config: RunConfig, named: Sequence[int] | None) -> list[int]:
    config.hardware = config.hardware.resolved_on(detect_machine())
    spec = micro_batch_spec(config)
    share = share_of_step(spec)
    sizes = named or [2**power for power in range(share.bit_length() + 1)]
    return sorted({max(min(size, share), spec.min_rows) for size in sizes})


class Arithmetic:
    """A lower bound on a step's FLOPs, so that the share of the matmul rate is never flattered.

    It counts the base's matrix products and visible attention scores, once for each distinct token. It leaves out
    adapters, recomputation, everything elementwise, and for a method that samples, attention.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config, model = config, config.model
        settings = AutoConfig.from_pretrained(
            model.path, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
        text = settings.get_text_config()
        with torch.device("meta"):
            backbone = AutoModel.from_config(text, trust_remote_code=model.trust_remote_code)
        layers = [module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer)]

        def weights(module: torch.nn.Module) -> int:
            active = getattr(text, "num_experts_per_tok", 1)
            return sum(p.numel() if p.ndim == 2 else p[0].numel() * active for p in module.parameters() if p.ndim > 1)

        def named(layer: torch.nn.Module, *names: str) -> int:
            return sum(weights(module) for name, module in layer.named_modules() if name in names)

        # These of the last layer, its attention and the head run only where a token is predicted.
        last = named(layers[-1], "mlp", "self_attn.q_proj", "self_attn.o_proj")
        self.per_token = 2 * (sum(map(weights, layers)) - last)
        self.per_target = 2 * (last + text.hidden_size * (1 if config.rl_method.scalar_head else text.vocab_size))
        head_width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self.per_score = 4 * head_width * text.num_attention_heads * len(layers)
        self.layers = len(layers)
        first = named(layers[0], "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.without_gradient = 0 if config.adapter.trains_base else 2 * first  # for the frozen embeddings
        self.window = getattr(text, "sliding_window", None) or sys.maxsize
        self.backward = 2 if config.adapter.trains_base else 1  # times the forward pass

    def of_run(self, run: Run) -> float:
        method = self.config.rl_method
        if isinstance(method, OnlineMethod):
            return sum(self._sampled_step(line, method) for line in run.timed)
        batches = prepare(data_spec(run.config), load_tokenizer(tokenizer_spec(run.config.model))).batches(1)
        total = 0.0
        for line, groups in zip(run.timed, batches, strict=False):
            rows = method.rows(groups, self.config.data.max_length)
            everything = build_pack(rows)
            products, scores = self._forward(everything)
            total += (products + scores) * (1 + min(line.get("reference_tokens", 0) / len(everything), 1))
            products, scores = self._forward(
                live := build_pack([row.filter_branches(lambda b: not b.detached) for row in rows])
            )
            total += self.backward * products - len(live) * self.without_gradient + 2 * scores
        return total

    def _forward(self, pack: Pack) -> tuple[float, float]:
        method = self.config.rl_method
        read = 2 * pack.rows if method.scalar_head else len(set(pack.sources.tolist()))
        seen = (pack.positions + 1).clip(max=self.window)
        in_last_layer = 0 if method.scalar_head else int(seen[list(set(pack.sources.tolist()))].sum())
        visible = (int(seen.sum()) * (self.layers - 1) + in_last_layer) / self.layers
        return len(pack) * self.per_token + read * self.per_target, visible * self.per_score

    def _sampled_step(self, line: dict[str, Any], method: OnlineMethod) -> float:
        passes = 1 + self.backward
        tokens = passes * line["tokens"] + line.get("sampling_tokens", 0) + line.get("reference_tokens", 0)
        # A completion's first token is read off its prompt, once for the whole group.
        read = line["rows"] * method.num_generations * max(line.get("completions/mean_length", 0) - 1, 0)
        scoring = 0 if method.mask_truncated_completions else passes + bool(line.get("reference_tokens"))
        return tokens * self.per_token + (1 + scoring) * read * self.per_target


def matmul_rates(config: RunConfig) -> dict[str, float]:
    """FLOP/s of each library that the packed engine can use, at its best over a few shapes."""
    device, dtype = config.hardware.device, DTYPES[config.hardware.compute_dtype]
    products: dict[str, Callable[..., torch.Tensor]] = {"cuBLAS" if device == "cuda" else "BLAS": F.linear}
    if device == "cpu" and dtype == torch.float32 and onednn.is_available():
        products["oneDNN"] = onednn.linear
    shapes = [(8192, 8192, 8192)] if device == "cuda" else [(1024, 576, 1536), (2048, 1536, 576), (2048, 2048, 2048)]
    rates = dict.fromkeys(products, 0.0)
    for rows, inputs, outputs in shapes:
        x, weight = (torch.randn(size, inputs, device=device, dtype=dtype) for size in (rows, outputs))
        for name, product in 5 * list(products.items()):
            started = time.perf_counter()
            product(x, weight)[0, 0].item()  # reading a value waits for a GPU
            rates[name] = max(rates[name], 2 * rows * inputs * outputs / (time.perf_counter() - started))
    devices = config.hardware.world_size if device == "cuda" else 1
    return {name: rate * devices for name, rate in rates.items()}


def summary(runs: Sequence[Run]) -> dict[str, Any]:
    seconds = [line["seconds"] for run in runs for line in run.timed]
    return {
        "seconds": seconds,
        "median_seconds": median(seconds),
        "command_seconds": median(run.command_seconds for run in runs),
        "tokens_per_step": round(sum(line["tokens"] for line in runs[0].timed) / len(runs[0].timed)),
        "peak_memory_mib": max(run.peak_memory_mib for run in runs),
        "losses": [line["loss"] for line in runs[0].steps],
        "completion_lengths": [line[key] for line in runs[0].timed if (key := "completions/mean_length") in line],
    }


def measure(method: str, options: argparse.Namespace, scratch: Path) -> tuple[RunConfig, dict[str, Any]]:
    samples = issubclass(METHODS[method], OnlineMethod)
    common = [f"rl_method={method}", f"data.path='{options.file}'", *MEASURING, *(SAMPLING if samples else [])]
    common += [REWARD] if getattr(METHODS[method], "learns_from_rewards", False) else []
    common += [f"train.batch_size={options.batch_size}", f"train.max_steps={options.steps + 1}", *options.overrides]
    packed = [text for text in common if not text.startswith("engine.")] + ["engine=packed"]
    trl = [text for text in common if not text.startswith(PACKED_ONLY)] + ["engine=trl"]
    config = compose(list({text.partition("=")[0]: text for text in trl}.values()))
    micro_batch, tried = fastest_micro_batch(trl, candidates_for(config, options.micro_batches), scratch)
    runs: dict[str, list[Run]] = {"packed": [], "trl": [], "warm": []}
    rates = []
    for _ in range(options.rounds):
        runs["packed"].append(run_once(packed, scratch))
        rates.append(matmul_rates(runs["packed"][0].config))
        if options.warm and config.rl_method.uses_reference and not samples:
            runs["warm"].append(run_once(packed, scratch, runs["packed"][-1].config.cache_dir))
            rates.append(matmul_rates(runs["packed"][0].config))
        runs["trl"].append(run_once([*trl, f"engine.micro_batch={micro_batch}"], scratch))
    result: dict[str, Any] = {name: summary(done) for name, done in runs.items() if done}
    ours, theirs, first = result["packed"], result["trl"], runs["packed"][0]
    arithmetic, best_rate = Arithmetic(first.config), max(rate for each in rates for rate in each.values())
    for name in result.keys() - {"trl"}:
        side = result[name]
        side["ratio"] = sum(theirs["seconds"]) / sum(side["seconds"])
        # A step has the same rows on both sides, so these differ by noise and by how much the rows share.
        side["step_ratios"] = [a / b for a, b in zip(theirs["seconds"], side["seconds"], strict=True)]
        side["share_of_matmul_rate"] = sum(map(arithmetic.of_run, runs[name])) / sum(side["seconds"]) / best_rate
    differences = [abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True)]
    return first.config, result | {
        "method": method,
        "trl_micro_batch": micro_batch,
        "trl_step_by_micro_batch": tried,
        "ratio": ours["ratio"],
        "largest_loss_difference": None if samples else max(differences),  # each engine samples its own completions
        "packed_flops_per_second": ours["share_of_matmul_rate"] * best_rate,
        "matmul_rates": rates,
    }


def table(results: Sequence[dict[str, Any]]) -> str:
    def timing(side: dict[str, Any]) -> str:
        return f"{side['median_seconds']:.3g} ({min(side['seconds']):.3g} to {max(side['seconds']):.3g})"

    def cells(result: dict[str, Any], name: str) -> dict[str, str]:
        ours, theirs, difference = result[name], result["trl"], result["largest_loss_difference"]
        return {
            "method": result["method"] + (", cache filled" if name == "warm" else ""),
            "packed, s/step": timing(ours),
            "TRL, s/step": timing(theirs),
            "TRL's micro-batch": str(result["trl_micro_batch"]),
            "ratio": f"{ours['ratio']:.2f} ({min(ours['step_ratios']):.2f} to {max(ours['step_ratios']):.2f})",
            "whole command, s, packed / TRL": f"{ours['command_seconds']:.0f} / {theirs['command_seconds']:.0f}",
            "tokens/step, packed / TRL": f"{ours['tokens_per_step']:,} / {theirs['tokens_per_step']:,}",
            "peak MiB, packed / TRL": f"{ours['peak_memory_mib']:,.0f} / {theirs['peak_memory_mib']:,.0f}",
            "largest loss difference": "other samples" if difference is None else f"{difference:.1e}",
            "share of matmul rate": f"{ours['share_of_matmul_rate']:.0%}",
        }

    rows = [cells(result, name) for result in results for name in ("packed", "warm") if name in result]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def hardware_of(config: RunConfig) -> str:
    hardware = config.hardware
    if hardware.device == "cuda":
        return f"{hardware.world_size} x {torch.cuda.get_device_name()}, {hardware.compute_dtype}"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"CPU only: {name}, {torch.get_num_threads()} threads, {hardware.compute_dtype}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", default="builtin:demo", help="the data; KEY=VALUE overrides go anywhere")
    parser.add_argument("--methods", nargs="+", default=["dpo"], choices=list(METHODS))
    parser.add_argument("--batch-size", type=positive, default=4, help="rows a step; prompts for a method that samples")
    parser.add_argument("--steps", type=positive, default=4, help="timed in each run, after one that is not")
    parser.add_argument("--rounds", type=positive, default=2, help="runs of each engine")
    parser.add_argument("--micro-batches", type=positive, nargs="+", help="TRL's to try (default: powers of 2)")
    parser.add_argument("--warm", action="store_true", help="also time a filled reference cache, as later in a sweep")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    overrides = [text for text in arguments if "=" in text and not text.startswith("-")]
    options = parser.parse_args([text for text in arguments if text not in overrides])
    for key in (text.partition("=")[0] for text in overrides):
        if key in ("rl_method", "engine", "engine.micro_batch", "output_dir", "cache_dir"):
            parser.error(f"{key} is the benchmark's to set; see --methods, --micro-batches and --warm")
    options.overrides = overrides
    return options


def main(arguments: Sequence[str]) -> int:
    options, results = parse(arguments), []
    with tempfile.TemporaryDirectory(prefix="espalier-bench-") as scratch:
        for method in options.methods:
            try:
                config, result = measure(method, options, Path(scratch))
                results.append(result)
            except (Refusal, RunFailed) as error:
                print(f"Error: rl_method={method}: {error}", file=sys.stderr)
    if not results:
        return 1
    command, each = f"make bench ARGS={shlex.quote(shlex.join(arguments))}", [r["matmul_rates"] for r in results]
    measured = {name: [rates[name] for own in each for rates in own] for name in each[0][0]}
    shown = ", ".join(f"{name} {min(own) / 1e9:,.0f} to {max(own) / 1e9:,.0f}" for name, own in measured.items())
    rates = {name: max(own) for name, own in measured.items()}
    print(f"`{command}`\n\n{config.model.path}, adapter {config.adapter.name}. {hardware_of(config)}.")
    print(f"Matmul rate in GFLOP/s: {shown}.\n\n{table(results)}")
    if options.json:
        allocator = {name: value for name, value in os.environ.items() if name.startswith(("MALLOC_", "LD_PRELOAD"))}
        report = {"command": command, "hardware": hardware_of(config), "allocator": allocator, "matmul_rates": rates}
        options.json.write_text(json.dumps(report | {"results": results}, indent=2) + "\n")
    return int(len(results) < len(options.methods))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
