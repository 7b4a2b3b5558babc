"""Measure how preparing data scales: python scripts/bench_data.py WEB_TEXT.jsonl

Each case runs in a new process. The heap is its resident memory less mapped files, at its peak, without that of
the processes that it forks to tokenize.
"""

import argparse
import json
import multiprocessing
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
class TextMethod(Method):
    """A method that only says that its rows are raw text."""

    row_kind: ClassVar[RowKind] = "text"


def heap_mib() -> float:
    """Return this process's resident memory less its mapped files."""
    memory = psutil.Process().memory_info()
    return float(memory.rss - getattr(memory, "shared", 0)) / 2**20


@contextmanager
def measured() -> Iterator[dict[str, float]]:
    """Yield a mapping that holds the block's peak heap and wall time once it has ended."""
    figures = {"heap": heap_mib()}
    done = threading.Event()

    def watch() -> None:
        """Sample the heap until the block ends."""
        while not done.wait(0.02):
            figures["heap"] = max(figures["heap"], heap_mib())

    threading.Thread(target=watch, daemon=True).start()
    wall = time.perf_counter()
    try:
        yield figures
    finally:
        done.set()
    figures["wall"] = time.perf_counter() - wall


def measure_pairs(folder: Path, model: str, count: int) -> dict[str, float]:
    """Measure preparing the demo's chat pairs, numbered so that every prompt and answer differs, and then again."""
    demo = [json.loads(line) for line in DEMO.read_text().splitlines()]
    path = folder / f"pairs-{count}.jsonl"
    with path.open("w") as file:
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


def measure_stream(folder: Path, model: str, text: Path, steps: int) -> list[dict[str, float]]:
    """Measure one pass over a file that outlasts the run: its first `steps`, and then nine times as many more."""
    documents = [json.loads(line)["text"] for line in text.read_text().splitlines()]
    path = folder / "stream.jsonl"
    with path.open("w") as file:
        index = 0
        while file.tell() < 6 * BIN_TOKENS * (2000 + 160 * steps):
            print(json.dumps({"text": f"{index}. {documents[index % len(documents)]}"}), file=file)
            index += 1
    data = DataConfig(path=str(path), max_length=BIN_TOKENS, streaming=True, eval_fraction=0)
    config = RunConfig(rl_method=TextMethod(), data=data)
    tokenizer = load_tokenizer(tokenizer_spec(ModelConfig(path=model)))
    batches = prepare(data_spec(config), tokenizer).batches()

    stages = []
    for count in (steps, 9 * steps):
        with measured() as figures:
            deque(islice(batches, count), maxlen=0)  # read them and keep none
        stages.append(figures)
    return stages


def measure_resume(folder: Path, model: str, steps: int) -> list[float]:
    """Return the seconds to the first batch of the streamed file, after `steps` and after ten times as many."""
    data = DataConfig(path=str(folder / "stream.jsonl"), max_length=BIN_TOKENS, streaming=True, eval_fraction=0)
    config = RunConfig(rl_method=TextMethod(), data=data)
    tokenizer = load_tokenizer(tokenizer_spec(ModelConfig(path=model)))
    running = prepare(data_spec(config), tokenizer)
    batches = running.batches()

    times = []
    for done, more in ((steps, steps), (10 * steps, 9 * steps)):
        deque(islice(batches, more), maxlen=0)  # read them and keep none
        running.save_position(done, folder)
        with measured() as figures:
            resumed = prepare(data_spec(config), tokenizer)
            resumed.load_position(folder)
            next(resumed.batches(done))
        times.append(figures["wall"])
    return times


def in_new_process(case: Callable[..., Any], *arguments: Any) -> Any:
    """Run a case in a new process, and return its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(case, *arguments).result()


def main() -> None:
    """Run every case, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a JSON Lines file with a text column")
    parser.add_argument("--model", default=ModelConfig().path)
    parser.add_argument("--pairs", type=int, default=20_000, help="the smaller count; the larger is ten times it")
    parser.add_argument("--steps", type=int, default=50, help="of 16 bins, in the stream's first stage")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        common = (Path(name), options.model)
        runs = [in_new_process(measure_pairs, *common, count) for count in (options.pairs, 10 * options.pairs)]
        stages = in_new_process(measure_stream, *common, options.text, options.steps)
        resumes = in_new_process(measure_resume, *common, options.steps)

    rows = {
        f"preparing {options.pairs:,} pairs": [
            f"{run['wall']:.1f} s, in {run['heap']:.0f} MiB of heap" for run in runs
        ],
        "opening them from the cache": [f"{run['again']:.2f} s" for run in runs],
        f"a stream's peak heap over {options.steps:,} steps": [f"{stage['heap']:.0f} MiB" for stage in stages],
        f"resuming a stream after step {options.steps:,}": [f"{seconds:.2f} s" for seconds in resumes],
    }
    print("| work | at that size | at ten times that size |\n| --- | --- | --- |")
    for work, (smaller, larger) in rows.items():
        print(f"| {work} | {smaller} | {larger} |")


if __name__ == "__main__":
    main()
