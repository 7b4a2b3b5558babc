"""How good a race's choice truly is, on tiny models and on tasks whose checkers the race never sees.

    python scripts/study_race.py FOLDER [--seeds 0 1 2] [--tasks one-answer no-signal]

A repeated command goes on where it stopped, and two with different seeds can share a folder. docs/sweeps.md has the
figures.
"""

import argparse
import gc
import json
import random
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from transformers import AutoModelForCausalLM

from runner.core.console import logging_to, quiet_libraries
from runner.evaluation.measures.grader_fit import TextRow, fit_grader
from runner.evaluation.record import BEST
from runner.launch.job import JobSpec
from runner.runs.race_record import read_race
from runner.sweep.race.budget import count_trained_tokens
from runner.sweep.race.run import prepare_race
from scripts.study import tasks
from scripts.study.model import answers_of, pretrain, quality_of
from scripts.study.tasks import TASKS, Task
from tests.support.tiny import write_jsonl
from tests.sweep.support import InProcess

GRID = ["rl_method=sft,dpo,simpo,kto", "train.lr=3e-5,1e-4,3e-4,1e-3,3e-3", "train.batch_size=32"]
TRAIN_ROWS, HELD_ROWS = 800, 160
SKILL_TOLERANCE = 0.05
SMALLEST_GAIN = 0.03  # a grid that offers less has nothing to gain
# The candidates for the default score, as the weight of the reward model beside the match. None lets the data set it.
CANDIDATES = {"match alone": 0.0, "reward model alone": 1.0, "both": None}


@dataclass(frozen=True)
class Truth:
    """What the checkers say of a model."""

    name: str
    quality: float
    skill: float


@dataclass(frozen=True)
class Trial:
    start: Truth
    choice: Truth  # the start's, where the race chose none of its runs
    best: Truth  # of the start and of the grid's jobs that keep the second skill
    cost: float  # of choosing, as a share of the grid's training tokens
    repeats: float
    candidates: dict[str, float]  # the true quality of the job that each scores highest, of those that keep the skill

    @property
    def share_of_gain(self) -> float | None:
        possible = self.best.quality - self.start.quality
        return (self.choice.quality - self.start.quality) / possible if possible >= SMALLEST_GAIN else None


def make_rows(task: Task, seed: int) -> list[dict[str, str]]:
    rng, rows = random.Random(seed), dict[str, dict[str, str]]()
    while len(rows) < TRAIN_ROWS + HELD_ROWS:
        prompt = task.prompt(rng)
        chosen, rejected = (" " + " ".join(answer) for answer in task.pair(prompt, rng))
        if chosen != rejected:
            rows[" ".join(prompt)] = {"prompt": " ".join(prompt), "chosen": chosen, "rejected": rejected}
    return list(rows.values())


def truth_of(name: str, model: Any, task: Task) -> Truth:
    skill = quality_of(model, tasks.flip_prompt, tasks.is_flipped)
    return Truth(name, quality_of(model, task.prompt, task.quality), skill)


def choices_of_candidates(rows: list[dict[str, str]], models: dict[Truth, Any]) -> dict[str, float]:
    """Return the true quality of the model that each candidate for the default score rates highest."""
    fitted = fit_grader([TextRow(row["prompt"], [row["chosen"]], [row["rejected"]]) for row in rows[:TRAIN_ROWS]])
    held = rows[TRAIN_ROWS:]
    written = {truth: answers_of(model, [row["prompt"].split() for row in held]) for truth, model in models.items()}
    found = {}
    for name, weight in CANDIDATES.items():
        grader = fitted if weight is None else replace(fitted, preference_weight=weight)
        scores = {
            truth: fmean(
                grader.grade(row["prompt"], " ".join(answer), [row["chosen"]]).score
                for row, answer in zip(held, answers, strict=True)
            )
            for truth, answers in written.items()
        }
        found[name] = max(scores, key=lambda truth: scores[truth]).quality
    return found


def run_trial(folder: Path, start: Path, task: Task, seed: int) -> Trial:
    """Run the race, and then the rest of the grid: a stopped job that is continued equals one that never stopped."""
    rows = make_rows(task, seed)
    data = write_jsonl(folder / "pairs.jsonl", rows)
    places = [f"model.path={start}", f"data.path={data}", f"cache_dir={folder}/cache", f"hydra.sweep.dir={folder}/race"]
    settings = ["adapter=none", "hardware=cpu", "train.save_every=0", f"train.seed={seed}"]
    race = prepare_race([*places, *settings, f"data.eval_fraction={HELD_ROWS / len(rows)}", *GRID])
    race.sweep.executor = executor = InProcess()
    if not ((record := read_race(race.sweep.folder)) and record.summary):
        race.run()
        record = race.record
    executor.start([replace(job, spec=JobSpec()) for job in race.sweep.jobs])

    paths = {"start": start} | {job.folder.path.name: job.folder.final for job in race.sweep.jobs}
    models = {name: AutoModelForCausalLM.from_pretrained(path) for name, path in paths.items()}
    truths = {name: truth_of(name, model, task) for name, model in models.items()}
    (folder / "grid.json").write_text(json.dumps([asdict(truth) for truth in truths.values()], indent=1))
    choice = before = truths["start"]
    if (link := race.sweep.folder / BEST).exists():
        choice = truth_of(link.resolve().name, AutoModelForCausalLM.from_pretrained(link / "final"), task)
    keeping = {truth: models[name] for name, truth in truths.items() if truth.skill >= before.skill - SKILL_TOLERANCE}
    grid_tokens = count_trained_tokens(race.sweep.jobs)
    return Trial(
        start=before,
        choice=choice,
        best=max(keeping, key=lambda truth: truth.quality),
        cost=(record.tokens + record.scoring_tokens) / grid_tokens,
        repeats=record.repeat_tokens / grid_tokens,
        candidates=choices_of_candidates(rows, keeping),
    )


def stored_trial(root: Path, name: str, seed: int) -> Trial:
    """Return the trial of a task, running it if the folder does not hold it. The seed decides model, rows and order."""
    folder, start = root / f"{name}-{seed}", root / f"start-{seed}"
    if not (file := folder / "trial.json").exists():
        if not (start / "tokenizer.json").exists():
            pretrain(start, seed)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "log.txt").open("a") as log, redirect_stdout(log), logging_to():
            file.write_text(json.dumps(asdict(run_trial(folder, start, TASKS[name], seed))))
    stored = json.loads(file.read_text())
    return Trial(**stored | {key: Truth(**stored[key]) for key in ("start", "choice", "best")})


def print_tables(results: dict[str, list[Trial]]) -> None:
    columns = ["start", "choice", "grid's best", "share of the gain", "worst quality", "worst skill", "cost"]
    print(f"\n| task | {' | '.join(columns)} | further seeds |")
    for name, trials in results.items():
        means = [fmean(getattr(trial, key).quality for trial in trials) for key in ("start", "choice", "best")]
        shares = [share for trial in trials if (share := trial.share_of_gain) is not None]
        cells = [
            *(f"{mean:.1%}" for mean in means),
            f"{fmean(shares):.0%} in {len(shares)}" if shares else "none to gain",
            f"{100 * min(trial.choice.quality - trial.start.quality for trial in trials):+.1f}",
            f"{100 * min(trial.choice.skill - trial.start.skill for trial in trials):+.1f}",
            f"{min(trial.cost for trial in trials):.0%} to {max(trial.cost for trial in trials):.0%}",
            f"up to {max(trial.repeats for trial in trials):.0%}",
        ]
        print(f"| `{name}` | {' | '.join(cells)} |")
    shares = [share for trials in results.values() for trial in trials if (share := trial.share_of_gain) is not None]
    print(
        f"\nWhere there was something to gain ({len(shares)} trials), the choice got {fmean(shares or [0]):.0%} of it."
    )
    print(f"\n| task | {' | '.join(CANDIDATES)} |")
    for name, trials in results.items():
        cells = [f"{fmean(trial.candidates[candidate] for trial in trials):.1%}" for candidate in CANDIDATES]
        print(f"| `{name}` | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", choices=TASKS, nargs="+", default=list(TASKS))
    options = parser.parse_args()
    quiet_libraries()
    gc.freeze()  # each job ends with a collection, which would walk all the libraries
    results: dict[str, list[Trial]] = {name: [] for name in options.tasks}
    for seed in options.seeds:
        for name in options.tasks:
            results[name].append(trial := stored_trial(options.folder.resolve(), name, seed))
            print(f"{name}, seed {seed}: {trial}", flush=True)
    print_tables(results)


if __name__ == "__main__":
    main()
