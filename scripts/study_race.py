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
from scripts.study.model import greedy_answers, mean_quality, pretrain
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
    """The outcome of one race, beside what its whole grid could have given."""

    start: Truth
    choice: Truth  # the start's, where the race chose none of its runs
    best: Truth  # of the start and of the grid's jobs that keep the second skill
    cost: float  # of choosing, as a share of the grid's training tokens
    repeats: float
    candidates: dict[str, float]  # the true quality of the job that each scores highest, of those that keep the skill

    @property
    def share_of_gain(self) -> float | None:
        """Return the share of the possible gain that the choice got, or None if there was next to none."""
        possible = self.best.quality - self.start.quality
        if possible < SMALLEST_GAIN:
            return None
        return (self.choice.quality - self.start.quality) / possible


def make_rows(task: Task, seed: int) -> list[dict[str, str]]:
    """Return a task's pairs, each with a prompt of its own."""
    rng = random.Random(seed)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < TRAIN_ROWS + HELD_ROWS:
        prompt = task.prompt(rng)
        chosen, rejected = (" " + " ".join(answer) for answer in task.pair(prompt, rng))
        if chosen != rejected:
            rows[" ".join(prompt)] = {"prompt": " ".join(prompt), "chosen": chosen, "rejected": rejected}
    return list(rows.values())


def check_model(name: str, model: Any, task: Task) -> Truth:
    """Check a model on the task, and on the second skill."""
    skill = mean_quality(model, tasks.flip_prompt, tasks.is_flipped)
    return Truth(name, mean_quality(model, task.prompt, task.quality), skill)


def choices_of_candidates(rows: list[dict[str, str]], models: dict[Truth, Any]) -> dict[str, float]:
    """Return the true quality of the model that each candidate for the default score rates highest."""
    fitted = fit_grader([TextRow(row["prompt"], [row["chosen"]], [row["rejected"]]) for row in rows[:TRAIN_ROWS]])
    held = rows[TRAIN_ROWS:]
    written = {truth: greedy_answers(model, [row["prompt"].split() for row in held]) for truth, model in models.items()}
    found = {}
    for name, weight in CANDIDATES.items():
        grader = fitted
        if weight is not None:
            grader = replace(fitted, preference_weight=weight)
        scores = {}
        for truth, answers in written.items():
            scores[truth] = fmean(
                grader.grade(row["prompt"], " ".join(answer), [row["chosen"]]).score
                for row, answer in zip(held, answers, strict=True)
            )
        found[name] = max(scores, key=lambda truth: scores[truth]).quality
    return found


def run_trial(folder: Path, start: Path, task: Task, seed: int) -> Trial:
    """Run the race, and then the rest of the grid: a stopped job that is continued equals one that never stopped."""
    rows = make_rows(task, seed)
    data = write_jsonl(folder / "pairs.jsonl", rows)
    places = [f"model.path={start}", f"data.path={data}", f"cache_dir={folder}/cache", f"hydra.sweep.dir={folder}/race"]
    settings = ["adapter=none", "hardware=cpu", "train.save_every=0", f"train.seed={seed}"]
    race = prepare_race([*places, *settings, f"data.eval_fraction={HELD_ROWS / len(rows)}", *GRID])
    executor = InProcess()
    race.sweep.executor = executor
    record = read_race(race.sweep.folder)
    if not (record and record.summary):
        race.run()
        record = race.record
    executor.start([replace(job, spec=JobSpec()) for job in race.sweep.jobs])

    paths = {"start": start} | {job.folder.path.name: job.folder.final for job in race.sweep.jobs}
    models = {name: AutoModelForCausalLM.from_pretrained(path) for name, path in paths.items()}
    truths = {name: check_model(name, model, task) for name, model in models.items()}
    (folder / "grid.json").write_text(json.dumps([asdict(truth) for truth in truths.values()], indent=1))
    before = truths["start"]
    choice = before
    link = race.sweep.folder / BEST
    if link.exists():
        choice = check_model(link.resolve().name, AutoModelForCausalLM.from_pretrained(link / "final"), task)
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
    folder = root / f"{name}-{seed}"
    start = root / f"start-{seed}"
    file = folder / "trial.json"
    if not file.exists():
        if not (start / "tokenizer.json").exists():
            pretrain(start, seed)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "log.txt").open("a") as log, redirect_stdout(log), logging_to():
            file.write_text(json.dumps(asdict(run_trial(folder, start, TASKS[name], seed))))
    stored = json.loads(file.read_text())
    return Trial(**stored | {key: Truth(**stored[key]) for key in ("start", "choice", "best")})


def print_tables(results: dict[str, list[Trial]]) -> None:
    """Print the tables of docs/sweeps.md and runner/evaluation/measures/grader.py."""
    columns = ["start", "choice", "grid's best", "share of the gain", "worst quality", "worst skill", "cost"]
    print(f"\n| task | {' | '.join(columns)} | further seeds |")
    all_shares = []
    for name, trials in results.items():
        means = [fmean(getattr(trial, key).quality for trial in trials) for key in ("start", "choice", "best")]
        shares = [trial.share_of_gain for trial in trials if trial.share_of_gain is not None]
        all_shares += shares
        cells = [
            *(f"{mean:.1%}" for mean in means),
            f"{fmean(shares):.0%} in {len(shares)}" if shares else "none to gain",
            f"{100 * min(trial.choice.quality - trial.start.quality for trial in trials):+.1f}",
            f"{100 * min(trial.choice.skill - trial.start.skill for trial in trials):+.1f}",
            f"{min(trial.cost for trial in trials):.0%} to {max(trial.cost for trial in trials):.0%}",
            f"up to {max(trial.repeats for trial in trials):.0%}",
        ]
        print(f"| `{name}` | {' | '.join(cells)} |")

    mean_share = fmean(all_shares or [0])
    print(f"\nWhere there was something to gain ({len(all_shares)} trials), the choice got {mean_share:.0%} of it.")

    print(f"\n| task | {' | '.join(CANDIDATES)} |")
    for name, trials in results.items():
        cells = [f"{fmean(trial.candidates[candidate] for trial in trials):.1%}" for candidate in CANDIDATES]
        print(f"| `{name}` | {' | '.join(cells)} |")


def main() -> None:
    """Run or read the trial of each task and seed, and print the tables."""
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
            trial = stored_trial(options.folder.resolve(), name, seed)
            results[name].append(trial)
            print(f"{name}, seed {seed}: {trial}", flush=True)
    print_tables(results)


if __name__ == "__main__":
    main()
