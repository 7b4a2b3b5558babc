"""Time both engines alternately on one file, and print a Markdown table.

    make bench ARGS="rows.jsonl --methods dpo kto --batch-size 4 adapter=qlora"

On a file of lists, such as scripts/make_bench_lists.py writes, TRL gets each pair as a row of its own.
Every run is `python -m runner` in a process of its own, with this script's environment and an empty cache.
Each run's first step warms up, and counts only towards the time of the whole command.
"""

import argparse
import json
import math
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

from runner.check.resolve import resolve
from runner.config.composition.compose import compose
from runner.config.schema import RunConfig
from runner.core.errors import Refusal, RunFailed
from runner.core.machine import detect_machine
from runner.core.pack import Pack, build_pack, leaf_paths
from runner.data.prepare import prepare
from runner.engines.trl.rounds import local_batch_size
from runner.methods.lists import build_rows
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
    """The config and the measurements of one finished run."""

    config: RunConfig
    steps: list[dict[str, Any]]
    peak_memory_mib: float
    command_seconds: float = 0.0

    @property
    def timed(self) -> list[dict[str, Any]]:
        """Return the metrics of the steps after the first, which warms up."""
        return self.steps[1:]


def by_key(overrides: Sequence[str]) -> dict[str, str]:
    """Return the last override of each key."""
    return {text.partition("=")[0]: text for text in overrides}


def run_once(overrides: Sequence[str], scratch: Path, cache_dir: str | None = None) -> Run:
    """Train in a process of its own, with an empty cache unless `cache_dir` is given, and return the measurements."""
    place = Path(tempfile.mkdtemp(dir=scratch))
    folder = RunFolder(place / "run")
    cache = cache_dir or place / "cache"
    settings = by_key(overrides)
    command = [sys.executable, "-m", "runner", *settings.values()]
    command += [f"output_dir='{folder.path}'", f"cache_dir='{cache}'"]

    started = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    command_seconds = time.perf_counter() - started
    if process.returncode:
        message = process.stderr.strip().removeprefix("Error: ") or f"It ended with status {process.returncode}."
        if process.returncode == 2:
            raise Refusal(message)
        raise RunFailed(message)

    steps = [line for line in folder.read_metrics() if "loss" in line]
    seconds = ", ".join(f"{line['seconds']:.2f}" for line in steps)
    shown = [settings[key] for key in ("rl_method", "engine", "engine.micro_batch") if key in settings]
    print(f"{' '.join(shown)}: {seconds} s", file=sys.stderr)
    result = folder.read_result() or {}
    return Run(folder.read_config(), steps, result["peak_memory_mib"], command_seconds)


def fastest_micro_batch(trl: list[str], candidates: Sequence[int], scratch: Path) -> tuple[int, dict[int, Any]]:
    """Return the size whose second step is fastest, and the seconds or the failure of each candidate.

    A candidate that fails, as when it runs out of memory, is passed over.
    """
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

    timed = [size for size, seconds in tried.items() if isinstance(seconds, float)]
    if not timed:
        raise RunFailed("TRL failed with every micro-batch.")
    return min(timed, key=tried.__getitem__), tried


def micro_batch_candidates(config: RunConfig, named: Sequence[int] | None, pairs: int = 0) -> list[int]:
    """Return the sizes of TRL's micro-batch to try: those `named` or else powers of 2, within what a step allows.

    `pairs` is the number of pairs in a step of lists.
    """
    config.hardware = config.hardware.resolved_on(detect_machine())
    spec = micro_batch_spec(config)
    share = max(local_batch_size(spec), math.ceil(pairs / spec.processes))
    sizes = named or [2**power for power in range(share.bit_length() + 1)]
    return sorted({max(min(size, share), spec.min_rows) for size in sizes})


def pairs_in_second_step(packed: Sequence[str], scratch: Path) -> int:
    """Return the pairs in the step on which TRL's micro-batches are timed, or 0 if the method has no pairs."""
    config = compose([*by_key(packed).values(), f"cache_dir='{scratch / 'cache'}'"])
    if config.rl_method.row_kind != "pairs":
        return 0
    data = resolve(config, launching=False).data
    if data is None:  # the model is out of reach, which the first run will report
        return 0
    return sum(len(group.preference_pairs) for group in next(data.batches(1)))


class Arithmetic:
    """A lower bound on a step's FLOPs, so that the share of the matmul rate is never flattered.

    It counts the base's matrix products and visible attention scores, once for each distinct token. It leaves out
    adapters, recomputation, everything elementwise, and for a method that samples, attention.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        model = config.model
        text = AutoConfig.from_pretrained(
            model.path, revision=model.revision, trust_remote_code=model.trust_remote_code
        ).get_text_config()
        with torch.device("meta"):
            backbone = AutoModel.from_config(text, trust_remote_code=model.trust_remote_code)
        layers = [module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer)]
        active_experts = getattr(text, "num_experts_per_tok", 1)

        def count_weights(module: torch.nn.Module) -> int:
            """Count the matrix weights that one token meets. Of a stack of experts, that is the active ones."""
            total = 0
            for parameter in module.parameters():
                if parameter.ndim == 2:
                    total += parameter.numel()
                elif parameter.ndim > 2:
                    total += parameter[0].numel() * active_experts
            return total

        def count_named_weights(layer: torch.nn.Module, *names: str) -> int:
            """Count the weights of the named parts of a layer."""
            return sum(count_weights(module) for name, module in layer.named_modules() if name in names)

        # FLOPs of a forward pass. These parts of the last layer, and the head, run only where a token is predicted.
        last = count_named_weights(layers[-1], "mlp", "self_attn.q_proj", "self_attn.o_proj")
        head_outputs = 1 if config.rl_method.scalar_head else text.vocab_size
        head_width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self.per_token = 2 * (sum(map(count_weights, layers)) - last)
        self.per_target = 2 * (last + text.hidden_size * head_outputs)
        self.per_score = 4 * head_width * text.num_attention_heads * len(layers)
        self.layers = len(layers)
        self.window = getattr(text, "sliding_window", None) or sys.maxsize

        # The backward pass costs this many forward passes, less the FLOPs a token that it can skip.
        if config.adapter.trains_base:
            self.backward = 2
            self.without_gradient = 0
        else:
            self.backward = 1
            first = count_named_weights(layers[0], "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
            self.without_gradient = 2 * first  # the frozen embeddings need no gradient

    def of_run(self, run: Run) -> float:
        """Return the FLOPs of a run's timed steps."""
        method = self.config.rl_method
        if isinstance(method, OnlineMethod):
            return sum(self._sampled_step(line, method) for line in run.timed)
        batches = prepare(data_spec(run.config), load_tokenizer(tokenizer_spec(run.config.model))).batches(1)
        total = 0.0
        for line, groups in zip(run.timed, batches, strict=False):
            rows = build_rows(method, groups, self.config.data.max_length)
            everything = build_pack(rows)
            products, scores = self._forward(everything)
            reference_share = min(line.get("reference_tokens", 0) / len(everything), 1)
            total += (products + scores) * (1 + reference_share)

            live = build_pack([row.filter_branches(lambda branch: not branch.detached) for row in rows])
            products, scores = self._forward(live)
            total += self.backward * products - len(live) * self.without_gradient + 2 * scores
        return total

    def _forward(self, pack: Pack) -> tuple[float, float]:
        """Return the FLOPs of a forward pass over a pack: in products with weights, and in attention."""
        visible_keys = (pack.positions + 1).clip(max=self.window)  # for each token
        if self.config.rl_method.scalar_head:
            targets = len(leaf_paths(pack.end))
            scores_in_last_layer = 0
        else:
            predicting = list(set(pack.sources.tolist()))
            targets = len(predicting)
            scores_in_last_layer = int(visible_keys[predicting].sum())
        scores_per_layer = (int(visible_keys.sum()) * (self.layers - 1) + scores_in_last_layer) / self.layers
        return len(pack) * self.per_token + targets * self.per_target, scores_per_layer * self.per_score

    def _sampled_step(self, line: dict[str, Any], method: OnlineMethod) -> float:
        """Return the FLOPs of a step that samples its completions, from its line of metrics."""
        passes = 1 + self.backward
        tokens = passes * line["tokens"] + line.get("sampling_tokens", 0) + line.get("reference_tokens", 0)
        # A completion's first token is read off its prompt, once for the whole group.
        targets = line["rows"] * method.num_generations * max(line.get("completions/mean_length", 0) - 1, 0)
        head_passes = 1  # for sampling
        if not method.mask_truncated_completions:
            head_passes += passes + bool(line.get("reference_tokens"))
        return tokens * self.per_token + head_passes * targets * self.per_target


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


def summary(runs: Sequence[Run]) -> dict[str, Any]:
    """Return the figures of several runs of one engine."""
    seconds = [line["seconds"] for run in runs for line in run.timed]
    length = "completions/mean_length"
    return {
        "seconds": seconds,
        "median_seconds": median(seconds),
        "command_seconds": median(run.command_seconds for run in runs),
        "tokens_per_step": round(sum(line["tokens"] for line in runs[0].timed) / len(runs[0].timed)),
        "peak_memory_mib": max(run.peak_memory_mib for run in runs),
        "losses": [line["loss"] for line in runs[0].steps],
        "completion_lengths": [line[length] for line in runs[0].timed if length in line],
    }


def engine_overrides(method: str, options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """Return the overrides of the packed engine's runs, and those of TRL's."""
    common = [f"rl_method={method}", f"data.path='{options.file}'", *MEASURING]
    if issubclass(METHODS[method], OnlineMethod):
        common += SAMPLING
    if getattr(METHODS[method], "learns_from_rewards", False):
        common.append(REWARD)
    common += [f"train.batch_size={options.batch_size}", f"train.max_steps={options.steps + 1}", *options.overrides]
    packed = [text for text in common if not text.startswith("engine.")] + ["engine=packed"]
    trl = [text for text in common if not text.startswith(PACKED_ONLY)] + ["engine=trl"]
    return packed, trl


def measure(method: str, options: argparse.Namespace, scratch: Path) -> tuple[RunConfig, dict[str, Any]]:
    """Run both engines in turn on one method. Return the packed engine's config, and all the figures."""
    is_online = issubclass(METHODS[method], OnlineMethod)
    packed, trl = engine_overrides(method, options)
    config = compose(list(by_key(trl).values()))
    candidates = micro_batch_candidates(config, options.micro_batches, pairs_in_second_step(packed, scratch))
    micro_batch, tried = fastest_micro_batch(trl, candidates, scratch)

    runs: dict[str, list[Run]] = {"packed": [], "trl": [], "warm": []}
    rates = []
    for _ in range(options.rounds):
        runs["packed"].append(run_once(packed, scratch))
        rates.append(matmul_rates(runs["packed"][0].config))
        if options.warm and config.rl_method.uses_reference and not is_online:
            runs["warm"].append(run_once(packed, scratch, runs["packed"][-1].config.cache_dir))
            rates.append(matmul_rates(runs["packed"][0].config))
        runs["trl"].append(run_once([*trl, f"engine.micro_batch={micro_batch}"], scratch))

    result: dict[str, Any] = {name: summary(done) for name, done in runs.items() if done}
    packed_config = runs["packed"][0].config
    arithmetic = Arithmetic(packed_config)
    best_rate = max(max(by_library.values()) for by_library in rates)
    trl_seconds = result["trl"]["seconds"]
    for name in result.keys() - {"trl"}:
        side = result[name]
        side["ratio"] = sum(trl_seconds) / sum(side["seconds"])
        # A step has the same rows on both sides, so these differ by noise and by how much the rows share.
        side["step_ratios"] = [a / b for a, b in zip(trl_seconds, side["seconds"], strict=True)]
        side["share_of_matmul_rate"] = sum(map(arithmetic.of_run, runs[name])) / sum(side["seconds"]) / best_rate

    differences = [abs(a - b) for a, b in zip(result["packed"]["losses"], result["trl"]["losses"], strict=True)]
    return packed_config, result | {
        "method": method,
        "trl_micro_batch": micro_batch,
        "trl_step_by_micro_batch": tried,
        "ratio": result["packed"]["ratio"],
        "largest_loss_difference": None if is_online else max(differences),  # each engine samples its own completions
        "packed_flops_per_second": result["packed"]["share_of_matmul_rate"] * best_rate,
        "matmul_rates": rates,
    }


def format_timing(side: dict[str, Any]) -> str:
    """Return the median seconds of a step, with their range."""
    return f"{side['median_seconds']:.3g} ({min(side['seconds']):.3g} to {max(side['seconds']):.3g})"


def table_row(result: dict[str, Any], name: str) -> dict[str, str]:
    """Return the cells that compare the runs `name`, which is packed or warm, with TRL's."""
    packed = result[name]
    trl = result["trl"]
    method = result["method"]
    if name == "warm":
        method += ", cache filled"
    difference = "other samples"
    if result["largest_loss_difference"] is not None:
        difference = f"{result['largest_loss_difference']:.1e}"
    return {
        "method": method,
        "packed, s/step": format_timing(packed),
        "TRL, s/step": format_timing(trl),
        "TRL's micro-batch": str(result["trl_micro_batch"]),
        "ratio": f"{packed['ratio']:.2f} ({min(packed['step_ratios']):.2f} to {max(packed['step_ratios']):.2f})",
        "whole command, s, packed / TRL": f"{packed['command_seconds']:.0f} / {trl['command_seconds']:.0f}",
        "tokens/step, packed / TRL": f"{packed['tokens_per_step']:,} / {trl['tokens_per_step']:,}",
        "peak MiB, packed / TRL": f"{packed['peak_memory_mib']:,.0f} / {trl['peak_memory_mib']:,.0f}",
        "largest loss difference": difference,
        "share of matmul rate": f"{packed['share_of_matmul_rate']:.0%}",
    }


def table(results: Sequence[dict[str, Any]]) -> str:
    """Return the results of all the methods as a Markdown table."""
    rows = []
    for result in results:
        rows += [table_row(result, name) for name in ("packed", "warm") if name in result]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def describe_hardware(config: RunConfig) -> str:
    """Return a description of the devices and the precision that a run used."""
    hardware = config.hardware
    if hardware.device == "cuda":
        return f"{hardware.world_size} x {torch.cuda.get_device_name()}, {hardware.compute_dtype}"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"CPU only: {name}, {torch.get_num_threads()} threads, {hardware.compute_dtype}"


def positive(text: str) -> int:
    """Parse a whole number of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse the flags, and collect the KEY=VALUE arguments as `overrides`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", default="builtin:demo", help="the data; KEY=VALUE overrides go anywhere")
    parser.add_argument("--methods", nargs="+", default=["dpo"], choices=list(METHODS))
    parser.add_argument("--batch-size", type=positive, default=4, help="rows a step; a list of answers is one row")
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
    """Measure each method and print the report. The exit status is 1 if any of them failed."""
    options = parse(arguments)
    results = []
    with tempfile.TemporaryDirectory(prefix="espalier-bench-") as scratch:
        for method in options.methods:
            try:
                config, result = measure(method, options, Path(scratch))
                results.append(result)
            except (Refusal, RunFailed) as error:
                print(f"Error: rl_method={method}: {error}", file=sys.stderr)
    if not results:
        return 1

    rates: dict[str, list[float]] = {}  # all that were measured, by library
    for result in results:
        for by_library in result["matmul_rates"]:
            for library, rate in by_library.items():
                rates.setdefault(library, []).append(rate)
    ranges = [f"{library} {min(values) / 1e9:,.0f} to {max(values) / 1e9:,.0f}" for library, values in rates.items()]
    command = f"make bench ARGS={shlex.quote(shlex.join(arguments))}"
    print(f"`{command}`\n\n{config.model.path}, adapter {config.adapter.name}. {describe_hardware(config)}.")
    print(f"Matmul rate in GFLOP/s: {', '.join(ranges)}.\n\n{table(results)}")

    if options.json:
        allocator = {name: value for name, value in os.environ.items() if name.startswith(("MALLOC_", "LD_PRELOAD"))}
        report = {
            "command": command,
            "hardware": describe_hardware(config),
            "allocator": allocator,
            "matmul_rates": {library: max(values) for library, values in rates.items()},
            "results": results,
        }
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(len(results) < len(options.methods))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
