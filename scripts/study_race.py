"""How often a race finds the best job of the full grid, and for how many of its tokens, on tiny models.

    python scripts/study_race.py FOLDER [--seeds 10] [--task style]

A repeated command goes on where it stopped. docs/sweeps.md has the figures.
"""

import argparse
import gc
import json
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from runner.core.console import logging_to
from runner.launch.run import run
from runner.runs.folder import RunFolder
from runner.sweep.finish import BEST, count_tokens
from runner.sweep.race import prepare_race
from runner.use.compare import compare
from tests.support.tiny import WORDS, final_weights, make_model, make_tokenizer, write_jsonl
from tests.sweep.support import InProcess

GRID = ["rl_method=dpo,ipo,orpo,simpo,kto", "train.lr=0.001,0.003,0.01,0.03,0.1", "train.batch_size=32"]
TRAIN_ROWS, HELD_ROWS = 640, 128


def style(rng: random.Random) -> tuple[list[str], ...]:
    """Better answers lean to one half of the words, whatever the prompt."""
    better, worse = (rng.choices(WORDS[:48], [a] * 24 + [b] * 24, k=3) for a, b in ((3, 1), (1, 3)))
    return rng.choices(WORDS, k=4), better, worse


def topic(rng: random.Random) -> tuple[list[str], ...]:
    """Better answers lean to the words of the prompt's topic, and worse ones take any topic's."""
    words = WORDS[:24]
    own = rng.choice([words[start : start + 6] for start in range(0, 24, 6)])
    return rng.choices(own, k=5), rng.choices(words + 4 * own, k=3), rng.choices(words, k=3)


def write_task(folder: Path, task: Callable[[random.Random], Sequence[list[str]]], seed: int) -> list[str]:
    """The seed decides the model, the rows and their order."""
    rng, rows = random.Random(seed), dict[str, dict[str, str]]()
    while len(rows) < TRAIN_ROWS + HELD_ROWS:
        prompt, chosen, rejected = map(" ".join, task(rng))
        if chosen != rejected:
            rows[prompt] = {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"}
    if not (folder / "pairs.jsonl").exists():
        make_model(seed=seed, num_hidden_layers=1).save_pretrained(folder / "model")
        make_tokenizer().save_pretrained(folder / "model")
        write_jsonl(folder / "pairs.jsonl", rows.values())
    held = f"data.eval_fraction={HELD_ROWS / len(rows)}"
    places = [f"model.path={folder}/model", f"data.path={folder}/pairs.jsonl", f"cache_dir={folder}/cache"]
    return [*places, held, "adapter=none", "hardware=cpu", "train.save_every=0", f"train.seed={seed}"]


def trial(folder: Path, overrides: list[str]) -> dict[str, Any]:
    """The race, then the rest of the grid: a stopped job that is continued equals one that never stopped."""
    race = prepare_race([*overrides, *GRID, f"hydra.sweep.dir={folder}/race"])
    race.sweep.launcher = launcher = InProcess()
    if not (spent := folder / "spent.json").exists():
        race.run()
        spent.write_text(json.dumps([race.record.tokens, (race.sweep.folder / BEST).resolve().name]))
    tokens, name = json.loads(spent.read_text())
    launcher.start(race.sweep.jobs)
    (ranking,) = compare([race.sweep.folder], folder)
    runs = [line for line in ranking.lines if line.entry]
    winner, best = next(line for line in runs if line.name == name), runs[0]
    gap = winner.measures["accuracy"] - best.measures["accuracy"]

    job = next(job for job in race.sweep.jobs if job.folder.path.name == name)
    run(replace(job.config, output_dir=str(folder / "alone")))
    raced, alone = final_weights(job.folder), final_weights(RunFolder(folder / "alone"))
    assert winner.start is not None
    return {
        "winner": name,
        "best": best.name,
        "accuracy": [line.measures["accuracy"].value for line in (winner.start, winner, best)],
        "highest": max(line.measures["accuracy"].value for line in runs),  # flagged runs too
        "within": gap.interval[1] >= 0,
        "share": tokens / count_tokens(race.sweep.jobs)[0],
        "weights": max(float((raced[key] - alone[key]).abs().max()) for key in alone),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--task", choices=("style", "topic"), help="one only, to give each task a core")
    options = parser.parse_args()
    gc.freeze()  # each job ends with a collection, which would walk all the libraries
    results: dict[str, list[dict[str, Any]]] = {}
    for seed in range(options.seeds):
        for task in (task for task in (style, topic) if options.task in (None, task.__name__)):
            folder = options.folder.resolve() / f"{task.__name__}-{seed}"
            folder.mkdir(parents=True, exist_ok=True)
            if not (file := folder / "trial.json").exists():
                with (folder / "log.txt").open("a") as log, redirect_stdout(log), logging_to():
                    file.write_text(json.dumps(trial(folder, write_task(folder, task, seed))))
            results.setdefault(task.__name__, []).append(json.loads(file.read_text()))
            print(folder.name, file.read_text(), flush=True)
    print("| task | seeds | start | race's winner | grid's best | within the interval | tokens | weights differ by |")
    for name, trials in results.items():
        accuracies = " | ".join(f"{fmean(values):.1%}" for values in zip(*(t["accuracy"] for t in trials), strict=True))
        shares = [t["share"] for t in trials]
        print(
            f"| `{name}` | {len(trials)} | {accuracies} | {sum(t['within'] for t in trials)} | "
            f"{min(shares):.0%} to {max(shares):.0%} | {max(t['weights'] for t in trials):g} |"
        )


if __name__ == "__main__":
    main()
