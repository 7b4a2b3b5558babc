"""Times DPO on a random model of Qwen3.5's shape, with shared prompts and one sequence at a time.

    python scripts/bench_hybrid.py pairs.jsonl [--steps 3] [--batch-size 1] [KEY=VALUE ...]

Both take the same steps in turn, with LoRA and an empty reference cache. The first step warms up, and is not timed.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from runner.check.resolve import resolve
from runner.config.composition.compose import compose
from runner.engines.job import open_job
from runner.engines.packed.setup import build_engine
from runner.engines.parallel.world import join_world
from runner.runs.folder import RunFolder
from runner.scoring.layout import Layout

LAYOUTS = {"shared prompts": Layout(), "one sequence at a time": Layout(False, "for comparison", plain_head=False)}


def write_model(folder: Path, tokenizer_path: str, width: int, layers: int) -> int:
    """Save a model with three gated delta layers to one of attention, as Qwen3.5 has. Return its parameter count."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_path)
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=max(width // 128, 1),
        num_key_value_heads=1,
        linear_num_key_heads=width // 64,
        linear_num_value_heads=width // 64,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return sum(parameter.numel() for parameter in model.parameters())


def steps(overrides: list[str], layout: Layout, folder: Path) -> Iterator[dict[str, float]]:
    """Train with this layout, and yield each step's metrics with its wall and CPU time."""
    run = resolve(compose([*overrides, f"output_dir={folder}", f"cache_dir={folder}-cache"]), launching=True).run
    folder.mkdir()
    with join_world(run.hardware) as world:
        engine = build_engine(open_job(run, RunFolder(folder), world), layout)
        plans = engine.feed.steps(0)
        while True:
            started = time.perf_counter()
            cpu = time.process_time()
            metrics = engine.stepper.backward(next(plans)[0])
            engine.strategy.clip()  # which waits for a GPU
            engine.strategy.update(1e-5)
            yield metrics | {"seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu}


def main() -> None:
    """Time both layouts in turn, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=3, help="timed ones")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--width", type=int, default=576)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        count = write_model(Path(scratch, "model"), options.tokenizer, options.width, options.layers)
        overrides = [
            f"model.path={scratch}/model",
            f"data.path={options.data}",
            "rl_method=dpo",
            "data.eval_fraction=0",
        ]
        overrides += [f"train.batch_size={options.batch_size}", *options.overrides]
        runs = [steps(overrides, layout, Path(scratch, str(index))) for index, layout in enumerate(LAYOUTS.values())]
        timed = [[next(run) for run in runs] for _ in range(1 + options.steps)][1:]

    def mean(index: int, key: str) -> float:
        """Return the mean of a metric over the timed steps of the layout with this index."""
        return sum(step[index][key] for step in timed) / len(timed)

    print(f"{count:,} parameters; {options.steps} steps of {options.batch_size} rows.\n")
    print("| layout | seconds a step | CPU seconds | tokens a step | loss |\n| --- | --- | --- | --- | --- |")
    for index, name in enumerate(LAYOUTS):
        seconds, cpu, tokens, loss = (mean(index, key) for key in ("seconds", "cpu", "tokens", "loss"))
        print(f"| {name} | {seconds:.2f} | {cpu:.2f} | {tokens:,.0f} | {loss:.5f} |")
    print(f"\nShared prompts are {mean(1, 'seconds') / mean(0, 'seconds'):.2f} times as fast.")


if __name__ == "__main__":
    main()
