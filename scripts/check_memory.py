"""Compares the memory that `plan` estimates with the peak that real runs record. Exits 1 if one is off by over 15%.

python scripts/check_memory.py [KEY=VALUE ...]     for example hardware=1xa100 model=qwen2.5-0.5b
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from runner.check.resolve import resolve
from runner.config.composition.compose import compose
from runner.core.console import logging_to

TOLERANCE = 0.15
WORDS = ["the", "tree", "grows", "along", "a", "wall", "and", "its", "fruit", "is", "sweet", "in", "late", "summer"]
ROW_TOKENS = 128  # a little more than a row below has


def write_pairs(path: Path, rows: int) -> None:
    """Write pairs of random words, each a little shorter than `ROW_TOKENS`."""
    generator = random.Random(0)

    def text(words: int) -> str:
        """Return about this many random words."""
        return "".join(f" {word}" for word in generator.choices(WORDS, k=words - generator.randint(0, 2)))

    lines = (json.dumps({"prompt": text(60), "chosen": text(32), "rejected": text(32)}) for _ in range(rows))
    path.write_text("\n".join(lines) + "\n")


def check(overrides: list[str], folder: Path) -> tuple[float, float]:
    """Return the estimate and the measurement, in MiB. Each run has a process and a reference cache of its own."""
    overrides = [*overrides, f"output_dir={folder / 'run'}", f"cache_dir={folder / 'cache'}"]
    with logging_to():
        memory = resolve(compose(overrides), launching=False).memory
    if memory is None:
        sys.exit("There is no estimate for this model.")
    subprocess.run([sys.executable, "-m", "runner", *overrides], check=True, stdout=subprocess.DEVNULL)
    return memory.estimate.recorded / 2**20, json.loads((folder / "run/result.json").read_text())["peak_memory_mib"]


def main() -> int:
    """Check every combination of the options, print a Markdown table, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--adapters", default="none,lora,qlora")
    parser.add_argument("--pack-tokens", default="256,1024")
    parser.add_argument("--checkpointing", default="false,true")
    parser.add_argument("--packs", type=int, default=1, help="in each step")
    options = parser.parse_intermixed_args()

    print("| adapter | pack | checkpointing | plan, MiB | measured, MiB | error |\n" + "| --- " * 6 + "|")
    worst = 0.0
    axes = (text.split(",") for text in (options.adapters, options.pack_tokens, options.checkpointing))
    for adapter, pack, checkpointing in itertools.product(*axes):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            rows = options.packs * max(int(pack) // ROW_TOKENS, 1)
            write_pairs(folder / "pairs.jsonl", 2 * rows)
            settings = {
                "adapter": adapter,
                "hardware": "cpu",
                "data.path": folder / "pairs.jsonl",
                "data.eval_fraction": 0,
                "train.pack_tokens": pack,
                "train.gradient_checkpointing": checkpointing,
                "train.batch_size": rows,
                "train.max_steps": 2,
            }
            if checkpointing == "true":
                settings["train.recomputed_layers"] = "all"
            settings |= dict(text.split("=", 1) for text in options.overrides)
            estimated, measured = check([f"{key}={value}" for key, value in settings.items()], folder)
        error = estimated / measured - 1
        worst = max(worst, abs(error))
        print(f"| {adapter} | {pack} | {checkpointing} | {estimated:.0f} | {measured:.0f} | {error:+.1%} |", flush=True)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
