"""`compare`: scores runs on the same held-out rows, ranks them, and writes report.html and summary.csv."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.credentials import url_variables, without_secrets
from runner.core.console import console, logging_to, printable
from runner.core.environment import temporary_environment
from runner.core.errors import Refusal, RunInterrupted
from runner.core.files import atomic_write_if_ours, is_foreign
from runner.core.rankings import DEFAULT_ROWS, RANKINGS
from runner.core.signals import stop
from runner.evaluation.options import DEFAULT_ANSWERS, RankingOptions, ScoringOptions

if TYPE_CHECKING:
    from runner.evaluation.entries import Entry
    from runner.evaluation.verdict.ranking import Ranking

# The files that a comparison writes, and how each has begun in every release.
OUTPUTS = {
    "summary.csv": r"rank,run,status,method,table,ranked_by,rows,",
    "report.html": r"\s*<!doctype html>[\s\S]{0,500}<title>Espalier: (comparison|race) of ",
}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What a comparison has found, and where it wrote its report."""

    out: Path
    entries: list["Entry"]
    rankings: list["Ranking"]  # one for each group of runs that can be compared with each other
    rows: list[dict[str, Any]]  # those of summary.csv, with numbers as numbers
    notes: list[str]  # those that belong to no ranking


def compare_folders(folders: Sequence[str | Path], out: str | Path | None = None, **options: Any) -> Comparison:
    """Compare the folders that a user has named, with the options of `compare`. A signal raises `RunInterrupted`.

    By default the report goes into the only folder, or if there are several into the working folder.
    """
    paths = [Path(folder).expanduser() for folder in folders]
    if out:
        destination = Path(out).expanduser()
    elif len(paths) == 1:
        destination = paths[0]
    else:
        destination = Path()

    try:
        with stop.listening():
            return compare(paths, destination, **options)
    except KeyboardInterrupt as error:
        raise RunInterrupted("The comparison was stopped. Repeat it to go on: the scores so far are kept.") from error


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
) -> Comparison:
    """Score and rank the runs, print the tables, write the report into `out`, and return what was found.

    Each folder is a run, holds runs, or is a saved model. Code that a run's config names is imported only with
    `trust_code`. `urls` are the runs' data URLs in full, since run folders store them without login or signature.
    Unless `data` is given, each finished run's evaluation is also written into its folder and its model card.
    docs/evaluation.md describes the other options, as flags of the command.
    """
    # The command line reads this package's options, and must start quickly.
    from runner.evaluation.answers.benchmarks import Benchmarks, Harness, run_benchmarks
    from runner.evaluation.answers.collect import collect_scores
    from runner.evaluation.entries import find_entries, find_race
    from runner.evaluation.record import record_evaluation, stale_link_notes
    from runner.evaluation.report.page import report_html
    from runner.evaluation.report.summary import summary_csv, summary_rows
    from runner.evaluation.report.tables import print_tables
    from runner.evaluation.verdict.ranking import rank

    # Refuse whatever can be refused before a model is loaded.
    if rows < 1 or answers < 0:
        raise Refusal("--rows must be at least 1, and --answers at least 0.")
    if by not in (None, *RANKINGS):
        raise Refusal(f"--by is one of {', '.join(RANKINGS)}, not {by}.")
    if task_limit is not None and (task_limit < 1 or not tasks):
        raise Refusal("--task-limit must be at least 1, and needs --tasks.")
    _check_retain_options(retain, retain_limit)
    _check_outputs_are_ours(out)
    credentials = url_variables(_as_list(urls))
    with temporary_environment(credentials):
        entries = find_entries(folders)
    with _refusing_write_errors(out):
        out.mkdir(parents=True, exist_ok=True)

    # Score the models.
    with logging_to(), temporary_environment(credentials):
        harness = None
        if tasks:
            harness = Harness(_as_list(tasks), task_limit)
        options = ScoringOptions(rows=rows, data=data, trust_code=trust_code, retain=retain)
        task, notes = collect_scores(entries, options, rewards)
        benchmarks = Benchmarks()
        if harness:
            benchmarks = run_benchmarks(harness, entries, trust_code=trust_code)
    notes = without_secrets(notes + benchmarks.notes)
    for entry in entries:
        entry.problem = without_secrets(entry.problem)

    # Rank them.
    race = find_race(entries)
    rankings = rank(entries, RankingOptions(by=by, allow_flagged=allow_flagged, retain_limit=retain_limit), task)
    if not data:
        for entry in entries:
            record_evaluation(entry, retain_limit)
    if race and rankings:
        notes += stale_link_notes(entries[0].folder.path.parent, rankings[0].choice)

    # Report.
    print_tables(rankings, entries, benchmarks, notes)
    files = {
        "summary.csv": summary_csv(rankings, entries, benchmarks),
        "report.html": report_html(rankings, entries, benchmarks, race, notes, answers),
    }
    with _refusing_write_errors(out):
        for name, text in files.items():
            atomic_write_if_ours(out / name, printable(text), OUTPUTS[name])
    console.print(printable(f"Report: {out / 'report.html'}  Table: {out / 'summary.csv'}"))
    table = summary_rows(rankings, entries, benchmarks)
    return Comparison(out=out.resolve(), entries=entries, rankings=rankings, rows=table, notes=notes)


def _check_retain_options(path: str | None, limit: float | None) -> None:
    """Refuse a `--retain-limit` that is not positive, and a `--retain` file that holds no prompts."""
    from runner.data.readers.paths import absolute_data_path
    from runner.data.retain import retain_source
    from runner.specs.data import SourceSpec, TextSpec

    if limit is not None and not limit > 0:
        raise Refusal("--retain-limit must be above 0.")
    if path:
        retain_source(SourceSpec(path=absolute_data_path(path), text=TextSpec(encoding_key=None)))


def _check_outputs_are_ours(out: Path) -> None:
    """Refuse if the comparison would overwrite a file in `out` that no earlier comparison wrote."""
    foreign = [name for name, opening in OUTPUTS.items() if is_foreign(out / name, opening)]
    if foreign:
        raise Refusal(
            f"Espalier did not write the {' and the '.join(foreign)} in {out.resolve()}, and would have to overwrite "
            "that. Move it away, or name another folder with --out."
        )


@contextmanager
def _refusing_write_errors(out: Path) -> Iterator[None]:
    """Turn a failure to write into `out` into a refusal that names the fix."""
    try:
        yield
    except OSError as error:
        raise Refusal(f"Cannot write to {out}: {error.strerror}. Name another folder with --out.") from error


def _as_list(values: Sequence[str] | str | None) -> list[str]:
    """Return an option's value, which may be one string, several or None, as a list of strings."""
    if isinstance(values, str):
        return [values]
    return list(values or [])
