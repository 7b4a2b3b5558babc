"""Kills a run with SIGKILL at random moments, half of them during saves, and checks how it ends.

    python scripts/kill_and_resume.py [--kills 20] [--seed 0] [OVERRIDES]

It passes if the weights and metrics.jsonl equal an uninterrupted run's. The model is tiny and random.
"""

import argparse
import importlib
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

from runner.config.composition.compose import compose
from runner.config.schema import RunConfig
from runner.launch.run import run
from runner.runs.folder import RunFolder

STEPS_PER_KILL = 6
# Each attempt is a new process, forked from one that has only imported these.
PRELOADED = ["runner.launch.run", "runner.engines.packed.loop", "transformers.models.llama.modeling_llama"]


def train_quietly(config: RunConfig) -> None:
    """Train without printing to standard output."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    run(config)


def start(config: RunConfig) -> BaseProcess:
    """Start or resume the run in a new process."""
    process = multiprocessing.get_context("forkserver").Process(target=train_quietly, args=(config,))
    process.start()
    return process


def finish(config: RunConfig) -> RunFolder:
    """Let the run train to its end, and return its folder."""
    process = start(config)
    process.join()
    if process.exitcode:
        sys.exit(f"The run in {config.output_dir} failed.")
    return RunFolder(Path(str(config.output_dir)))


def wait_until(condition: Callable[[], object], process: BaseProcess) -> None:
    """Wait for the condition, and exit if the process ends first."""
    while not condition():
        if not process.is_alive():
            sys.exit(f"The run ended before it could be killed, with status {process.exitcode}.")
        time.sleep(0.0005)


def last_saved(folder: RunFolder) -> int:
    """Return the step of the newest checkpoint, or 0."""
    return max(folder.checkpoint_steps(), default=0)


def unfinished_saves(folder: RunFolder) -> set[Path]:
    """Return the checkpoints that are only partly written."""
    return set(folder.checkpoints.glob(".*.partial"))


def kill_once(config: RunConfig, moment: str, rng: random.Random, step_seconds: float) -> bool:
    """Start the run and kill it at about this `moment`: start, step or save. Return whether a save was cut short."""
    folder = RunFolder(Path(str(config.output_dir)))
    saved = last_saved(folder)
    left_over = unfinished_saves(folder)
    log_size = folder.log_file.stat().st_size if folder.log_file.exists() else 0
    process = start(config)
    try:
        if moment == "start":
            wait_until(lambda: folder.log_file.exists() and folder.log_file.stat().st_size > log_size, process)
        else:
            wait_until(lambda: last_saved(folder) > saved, process)
        if moment == "save":
            wait_until(lambda: unfinished_saves(folder), process)
            time.sleep(rng.uniform(0, 0.003))
        else:
            time.sleep(rng.uniform(0, 3 * step_seconds))
    finally:
        process.kill()
        process.join()
    return bool(unfinished_saves(folder) - left_over)


def learned(folder: RunFolder) -> tuple[list[bytes], list[dict[str, object]]]:
    """Return a run's weights and metrics, without the times and token counts, which depend on what was cached."""
    lines = folder.read_metrics()
    metrics = [{key: value for key, value in line.items() if not key.endswith(("seconds", "tokens"))} for line in lines]
    return [path.read_bytes() for path in sorted(folder.final.glob("*.safetensors"))], metrics


def main() -> int:
    """Train once undisturbed and once with kills, and return 0 if both end the same."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    multiprocessing.set_forkserver_preload(PRELOADED)
    rng = random.Random(options.seed)
    steps = STEPS_PER_KILL * options.kills + 10

    with tempfile.TemporaryDirectory() as root:
        sys.path.insert(0, str(Path(__file__).parent.parent))
        tiny = importlib.import_module("tests.support.tiny").Tiny(Path(root))
        shared = [f"train.max_steps={steps}", "train.save_every=2", "train.eval_every=7", "data.eval_fraction=0.15"]
        shared += ["adapter.dropout=0.1", *options.overrides]
        expected = finish(compose(tiny.overrides(*shared)))
        step_seconds = min(line["seconds"] for line in expected.read_metrics() if "seconds" in line)

        config = compose(tiny.overrides(*shared))
        during_saves = 0
        for number in range(options.kills):
            moment = ("save", "step", "save", "start")[number % 4]
            cut_short = kill_once(config, moment, rng, step_seconds)
            saved = last_saved(RunFolder(Path(str(config.output_dir))))
            message = f"kill {number + 1}: step {saved} of {steps} is saved"
            if cut_short:
                during_saves += 1
                message += ", and a save was cut short"
            print(message)
        weights, metrics = learned(finish(config))
        expected_weights, expected_metrics = learned(expected)

    print(f"{options.kills} kills, {during_saves} of them during a save.")
    print(f"Same weights: {weights == expected_weights}. Same metrics: {metrics == expected_metrics}.")
    if weights and weights == expected_weights and metrics == expected_metrics:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
