"""`compare`: scores runs on the same held-out rows, ranks them, and writes report.html and summary.csv."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.credentials import url_variables, without_secrets
from runner.core.console import console, logging_to, printable
from runner.core.environment import environment
from runner.core.errors import Refusal
from runner.core.files import atomic_write_if_ours, is_foreign
from runner.core.rankings import DEFAULT_ROWS, RANKINGS
from runner.evaluation.options import DEFAULT_ANSWERS, Options, Rules

if TYPE_CHECKING:
    from runner.evaluation.verdict.ranking import Ranking

# The files that a comparison writes, and how each has begun in every release.
OUTPUTS = {
    "summary.csv": r"rank,run,status,method,table,ranked_by,rows,",
    "report.html": r"\s*<!doctype html>[\s\S]{0,500}<title>Espalier: (comparison|race) of ",
}


def compare(
    folders: Sequence[Path],
    out: Path,
    *,
    by: str | None = None,
    rows: int = DEFAULT_ROWS,
    answers: int = DEFAULT_ANSWERS,
    data: str | None = None,
    rewards: Sequence[str] | None = None,
    trust_code: bool = False,
    tasks: Sequence[str] | str | None = None,
    task_limit: int | None = None,
    allow_flagged: bool = False,
    retain: str | None = None,
    retain_limit: float | None = None,
    urls: Sequence[str] | None = None,
) -> list["Ranking"]:
    """Each folder is a run, holds runs, or is a saved model. Only with `trust_code` is code that runs name imported.

    `urls` are addresses that the runs read their data from, with the login or signature that their folders lack.
    """
    # The command line reads this package's options, and must start quickly.
    from runner.data.readers.paths import absolute_data
    from runner.data.retain import retain_source
    from runner.evaluation.answers.benchmarks import Benchmarks, Harness, run_benchmarks
    from runner.evaluation.best import stale_link
    from runner.evaluation.collect import collect_scores
    from runner.evaluation.entries import find_entries, race_of
    from runner.evaluation.record import record_evaluation
    from runner.evaluation.report.page import report_html
    from runner.evaluation.report.summary import summary_csv
    from runner.evaluation.report.tables import print_tables
    from runner.evaluation.verdict.ranking import rank
    from runner.specs.data import SourceSpec, TextSpec

    if rows < 1 or answers < 0:
        raise Refusal("--rows must be at least 1, and --answers at least 0.")
    if by not in (None, *RANKINGS):
        raise Refusal(f"--by is one of {', '.join(RANKINGS)}, not {by}.")
    if task_limit is not None and (task_limit < 1 or not tasks):
        raise Refusal("--task-limit must be at least 1, and needs --tasks.")
    if retain_limit is not None and not retain_limit > 0:
        raise Refusal("--retain-limit must be above 0.")
    if retain:
        retain_source(SourceSpec(path=absolute_data(retain), text=TextSpec(encoding_key=None)))
    if foreign := [name for name, opening in OUTPUTS.items() if is_foreign(out / name, opening)]:
        raise Refusal(
            f"Espalier did not write the {' and the '.join(foreign)} in {out.resolve()}, and would have to overwrite "
            "that. Move it away, or name another folder with --out."
        )
    credentials = url_variables([urls] if isinstance(urls, str) else urls or [])
    with environment(credentials):
        entries = find_entries(folders)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"Cannot write to {out}: {error.strerror}. Name another folder with --out.") from error
    with logging_to(), environment(credentials):
        harness = Harness([tasks] if isinstance(tasks, str) else tasks, task_limit) if tasks else None
        options = Options(rows=rows, data=data, trust_code=trust_code, retain=retain)
        task, notes = collect_scores(entries, options, rewards)
        benchmarks = run_benchmarks(harness, entries, trust_code=trust_code) if harness else Benchmarks()
    race = race_of(entries)
    notes = without_secrets(notes + benchmarks.notes)
    for entry in entries:
        entry.problem = without_secrets(entry.problem)
    rankings = rank(entries, Rules(by=by, allow_flagged=allow_flagged, retain_limit=retain_limit), task)
    if not data:
        for entry in entries:
            record_evaluation(entry, retain_limit)
    if race and rankings:
        notes += stale_link(entries[0].folder.path.parent, rankings[0].choice)
    print_tables(rankings, entries, benchmarks, notes)
    files = {
        "summary.csv": summary_csv(rankings, entries, benchmarks),
        "report.html": report_html(rankings, entries, benchmarks, race, notes, answers),
    }
    try:
        for name, text in files.items():
            atomic_write_if_ours(out / name, printable(text), OUTPUTS[name])
    except OSError as error:
        raise Refusal(f"Cannot write to {out}: {error.strerror}. Name another folder with --out.") from error
    console.print(printable(f"Report: {out / 'report.html'}  Table: {out / 'summary.csv'}"))
    return rankings
