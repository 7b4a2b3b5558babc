"""Measure how preparing data scales: python scripts/bench_data.py WEB_TEXT.jsonl

Each case runs in a new process. The heap is its resident memory less mapped files, at its peak, without that of
the processes that it forks to tokenize.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import psutil

from runner.config.schema import RunConfig
from runner.config.sections.data import DataConfig
from runner.config.sections.model import ModelConfig
from runner.core.group import RowKind
from runner.data.prepare import prepare
from runner.methods.base import Method
from runner.rendering.tokenizer import load_tokenizer
from runner.specs.from_config import data_spec, tokenizer_spec

DEMO = Path(__file__).parents[1] / "runner" / "data" / "demo.jsonl"
BIN_TOKENS = 2048


@dataclass
class OnText(Method):
    row_kind: ClassVar[RowKind] = "text"


def heap_mib() -> float:
    memory = psutil.Process().memory_info()
    return float(memory.rss - getattr(memory, "shared", 0)) / 2**20


def cpu_seconds() -> float:
    """With those of the child processes that have ended."""
    return sum(os.times()[:4])


@contextmanager
def measured() -> Iterator[dict[str, float]]:
    figures, done = {"heap_before": heap_mib(), "heap": heap_mib()}, threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            figures["heap"] = max(figures["heap"], heap_mib())

    threading.Thread(target=watch, daemon=True).start()
    wall, cpu = time.perf_counter(), cpu_seconds()
    try:
        yield figures
    finally:
        done.set()
    figures.update(wall=time.perf_counter() - wall, cpu=cpu_seconds() - cpu)


def pairs(folder: Path, model: str, count: int) -> dict[str, float]:
    """The demo's chat pairs, numbered so that every prompt and answer differs."""
    demo = [json.loads(line) for line in DEMO.read_text().splitlines()]
    with (path := folder / f"pairs-{count}.jsonl").open("w") as file:
        for index in range(count):
            row = demo[index % len(demo)]
            numbered = {key: [{**turn, "content": f"{index}. {turn['content']}"}] for key, (turn,) in row.items()}
            print(json.dumps(numbered), file=file)
    config = RunConfig(data=DataConfig(path=str(path)), cache_dir=str(folder))
    tokenizer = load_tokenizer(tokenizer_spec(ModelConfig(path=model)))
    with measured() as figures:
        prepare(data_spec(config), tokenizer)
    with measured() as again:
        prepare(data_spec(config), tokenizer)
    return {**figures, "again": again["wall"]}


def fill(folder: Path, model: str, text: Path, eval_fraction: float) -> float:
    data = DataConfig(path=str(text), max_length=BIN_TOKENS, eval_fraction=eval_fraction)
    config = RunConfig(rl_method=OnText(), data=data, cache_dir=str(folder))
    prepared = prepare(data_spec(config), load_tokenizer(tokenizer_spec(ModelConfig(path=model))))
    assert prepared.train_tokens and prepared.train_rows
    return prepared.train_tokens / prepared.train_rows / BIN_TOKENS


def stream(folder: Path, model: str, text: Path, steps: int) -> list[dict[str, float]]:
    """One pass over a file that outlasts the run, measured over its first `steps` and over nine times as many more."""
    documents = [json.loads(line)["text"] for line in text.read_text().splitlines()]
    with (path := folder / "stream.jsonl").open("w") as file:
        index = 0
        while file.tell() < 6 * BIN_TOKENS * (2000 + 160 * steps):
            print(json.dumps({"text": f"{index}. {documents[index % len(documents)]}"}), file=file)
            index += 1
    data = DataConfig(path=str(path), max_length=BIN_TOKENS, streaming=True, eval_fraction=0)
    batches = prepare(
        data_spec(RunConfig(rl_method=OnText(), data=data)), load_tokenizer(tokenizer_spec(ModelConfig(path=model)))
    ).batches()
    stages, tokens = [], 0
    for count in (steps, 9 * steps):
        with measured() as figures:
            read = sum(group.tokens for step in islice(batches, count) for group in step)
        tokens += read
        stages.append({**figures, "tokens": tokens, "rate": read / figures["wall"]})
    return stages


def resume(folder: Path, model: str, steps: int) -> list[tuple[int, float]]:
    """Seconds to the first batch of `stream`'s file, after `steps` and after ten times as many."""
    data = DataConfig(path=str(folder / "stream.jsonl"), max_length=BIN_TOKENS, streaming=True, eval_fraction=0)
    config, tokenizer = (
        RunConfig(rl_method=OnText(), data=data),
        load_tokenizer(tokenizer_spec(ModelConfig(path=model))),
    )
    running = prepare(data_spec(config), tokenizer)
    batches, times = running.batches(), []
    for done, more in ((steps, steps), (10 * steps, 9 * steps)):
        deque(islice(batches, more), 0)
        running.save_position(done, folder)
        with measured() as figures:
            (resumed := prepare(data_spec(config), tokenizer)).load_position(folder)
            next(resumed.batches(done))
        times.append((done, figures["wall"]))
    return times


def alone(case: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(case, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a JSON Lines file with a text column")
    parser.add_argument("--model", default=ModelConfig().path)
    parser.add_argument("--pairs", type=int, default=20_000, help="the smaller count; the larger is ten times it")
    parser.add_argument("--steps", type=int, default=50, help="of 16 bins, in the stream's first stage")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        common, runs = (Path(name), options.model), []
        for count in (options.pairs, 10 * options.pairs):
            runs.append(run := alone(pairs, *common, count))
            print(
                f"{count:,} pairs: {run['wall']:.1f} s ({run['cpu']:.1f} s of CPU), heap {run['heap']:.0f} MiB "
                f"({run['heap_before']:.0f} before), {run['again']:.2f} s from the cache",
                flush=True,
            )
        print("Ratios:", ", ".join(f"{key} {runs[1][key] / runs[0][key]:.2f}" for key in ("wall", "cpu", "heap")))
        for fraction in (0, 0.1):
            print(f"Bins with eval_fraction={fraction}: {alone(fill, *common, options.text, fraction):.2%} full")
        stages = alone(stream, *common, options.text, options.steps)
        for stage in stages:
            print(f"Stream up to {stage['tokens']:,} tokens: heap {stage['heap']:.0f} MiB")
        print(f"Stream: {stages[-1]['rate']:,.0f} tokens a second")
        for done, seconds in alone(resume, *common, options.steps):
            print(f"Resuming the stream after step {done:,}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
