"""Time the native generator beside transformers' `generate` and beside its matrix products alone.

    python scripts/bench_sampling.py [--prompts 2 --group 8 --prompt-tokens 90 --new-tokens 64] [KEY=VALUE ...]

The model is loaded as a GRPO run loads it. Prompts are random, and no sequence stops early.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from runner.check.resolve import resolve
from runner.config.composition.compose import compose
from runner.engines.job import open_job
from runner.engines.packed.setup import load_model, make_scorer
from runner.engines.packed.strategies import DdpStrategy
from runner.engines.parallel.world import World
from runner.rollout.generator import Request, Sampling
from runner.rollout.native.generator import NativeGenerator
from runner.runs.folder import RunFolder


def main() -> None:
    """Load the model, time the three ways, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("prompts", 2), ("group", 8), ("prompt-tokens", 90), ("new-tokens", 64), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    overrides = ["rl_method=grpo", "rl_method.rewards=[length:32]", "hardware.processes=1", *options.overrides]
    with tempfile.TemporaryDirectory() as scratch:
        run = resolve(compose([*overrides, f"output_dir={scratch}"]), launching=True).run
        device = torch.device(run.hardware.device)
        job = open_job(run, RunFolder(Path(scratch)), World(device))
        strategy = DdpStrategy(job.run.strategy, job.world)
        scorer = make_scorer(job, strategy, load_model(job, strategy, trainable=True), trainable=False)
        plain = job.policy.load(device, "sdpa").eval()

    prompts = np.random.default_rng(0).integers(10, len(job.tokenizer), (options.prompts, options.prompt_tokens))
    requests = [Request(prompt.tolist(), options.group, [row]) for row, prompt in enumerate(prompts)]
    generator = NativeGenerator(scorer, 2048)
    ids = torch.tensor(prompts.repeat(options.group, 0), device=device)
    lengths = {"min_new_tokens": options.new_tokens, "max_new_tokens": options.new_tokens}
    # As many operations as the weights take, at the rate of large products.
    weights = sum(p.numel() for name, p in plain.named_parameters() if p.ndim == 2 and "lora_" not in name)
    square = torch.randn(1024, 1024, device=device, dtype=scorer.dtype)
    count = round(weights * (prompts.size + len(ids) * (options.new_tokens - 1)) / 1024**3)

    def products() -> None:
        """Do the sampling's arithmetic as a few large matrix products."""
        for _ in range(count):
            square @ square

    def transformers() -> None:
        """Sample with transformers' own `generate`."""
        with scorer.autocast():
            plain.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **lengths)

    work: dict[str, Callable[[], object]] = {
        "native generator": lambda: generator.generate(requests, Sampling((), options.new_tokens)),
        "transformers' generate": transformers,
        "the same arithmetic in large products": products,
    }
    print(f"{run.policy.source.path}, {run.policy.adapter.name}, {device.type}, {torch.get_num_threads()} threads\n")
    print("| | seconds | CPU seconds |\n| --- | --- | --- |")
    for name, function in work.items():
        wall, cpu = min(timed(function, device) for _ in range(options.rounds))
        print(f"| {name} | {wall:.2f} | {cpu:.2f} |", flush=True)


def timed(function: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Return the wall and CPU seconds of one call."""
    wall = time.perf_counter()
    cpu = time.process_time()
    function()
    torch.ones(1, device=device).item()  # waits for a GPU
    return time.perf_counter() - wall, time.process_time() - cpu


if __name__ == "__main__":
    main()
