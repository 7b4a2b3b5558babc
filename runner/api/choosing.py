"""Chooses among runs from Python: trains a sweep or a race, or compares runs that exist."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.api.caller import restoring_process
from runner.api.inputs.staging import Callables, staging, stored_entries
from runner.api.overrides import Overrides, read_overrides
from runner.api.results import ComparisonResult, comparison_result
from runner.core.errors import Refusal, excerpt
from runner.core.rankings import DEFAULT_ROWS
from runner.evaluation.options import DEFAULT_ANSWERS

if TYPE_CHECKING:
    from runner.sweep.outcome import SweepOutcome


def multirun(
    overrides: Overrides,
    *,
    train_data: Any = None,
    eval_data: Any = None,
    rewards: Callables | None = None,
    tools: Callables | None = None,
) -> ComparisonResult:
    """Train every combination of the overrides as `espalier -m` does, compare the runs, and return the result.

    A job that fails is a row with the status `failed`, and raises nothing. A repeated call with the same `output_dir`
    trains only what is missing. The keywords are those of `run`.
    """
    words = read_overrides(overrides, "train", sweeps=True)
    from runner.sweep.run import run_sweep

    return _train_jobs(
        run_sweep, words, train_data=train_data, eval_data=eval_data, rewards=rewards, tools=tools, racing=False
    )


def race(
    overrides: Overrides,
    *,
    train_data: Any = None,
    eval_data: Any = None,
    rewards: Callables | None = None,
    tools: Callables | None = None,
) -> ComparisonResult:
    """Find the best method and learning rate as `espalier race` does, and return the result.

    Raise `RunFailed` if no job can be scored. A repeated call with the same `output_dir` trains only what is missing.
    The keywords are those of `run`. If the methods do not sample, `rewards` score the jobs' answers.
    """
    words = read_overrides(overrides, "race", sweeps=True)
    from runner.sweep.race.run import run_race

    return _train_jobs(
        run_race, words, train_data=train_data, eval_data=eval_data, rewards=rewards, tools=tools, racing=True
    )


def _train_jobs(train: Callable[[list[str]], "SweepOutcome"], words: list[str], **inputs: Any) -> ComparisonResult:
    """Train a sweep or a race on the caller's rows and functions. `inputs` are the keywords of `with_inputs`."""
    from runner.api.inputs.sweeps import with_inputs

    with restoring_process(), staging() as staged:
        outcome = train(with_inputs(words, staged, **inputs))
        return comparison_result(outcome.comparison, outcome.rows(), outcome.sweep.folder, outcome.notes)


def compare(
    folders: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    by: str | None = None,
    rows: int = DEFAULT_ROWS,
    answers: int = DEFAULT_ANSWERS,
    data: str | Path | None = None,
    rewards: Callables | None = None,
    tasks: str | Sequence[str] | None = None,
    task_limit: int | None = None,
    allow_flagged: bool = False,
    retain: str | Path | None = None,
    retain_limit: float | None = None,
    urls: str | Sequence[str] | None = None,
    trust_code: bool = False,
) -> ComparisonResult:
    """Score and rank runs as `espalier compare` does, and return the result. The keywords are that verb's flags.

    report.html and summary.csv go into `out`. That is by default the only folder, or else the working folder.
    """
    from runner.evaluation.comparison import compare_folders

    if isinstance(folders, str | Path):
        folders = [folders]
    named = list(folders or ())
    if not named or not all(isinstance(folder, str | Path) for folder in named):
        raise Refusal(f"Name the folders to compare, such as each run's output_dir, and not {excerpt(folders)}.")

    with restoring_process(), stored_entries(rewards, "reward") as entries:
        comparison = compare_folders(
            named,
            out,
            by=by,
            rows=rows,
            answers=answers,
            data=data and str(data),
            rewards=entries or None,
            tasks=tasks,
            task_limit=task_limit,
            allow_flagged=allow_flagged,
            retain=retain and str(retain),
            retain_limit=retain_limit,
            urls=urls,
            trust_code=trust_code,
        )
        return comparison_result(comparison, comparison.rows, comparison.out)
