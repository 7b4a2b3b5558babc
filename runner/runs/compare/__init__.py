"""`compare`: scores runs on the same held-out rows, ranks them, and writes report.html and summary.csv."""

from collections.abc import Sequence
from pathlib import Path

from runner.errors import Refusal
from runner.runs.compare.options import DEFAULT_ANSWERS, DEFAULT_ROWS, RANKINGS
from runner.runs.console import console, logging_to, printable
from runner.runs.folder import write_whole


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
) -> None:
    """Each folder is a run, or holds runs. Only with `trust_code` is any code that their configs name imported."""
    # The command line reads this package's options, and must start quickly.
    from runner.runs.compare.collect import collect_scores
    from runner.runs.compare.entries import find_entries
    from runner.runs.compare.ranking import rank
    from runner.runs.compare.report import report_html
    from runner.runs.compare.tables import print_tables, summary_csv

    if rows < 1 or answers < 0:
        raise Refusal("--rows must be at least 1, and --answers at least 0.")
    if by not in (None, *RANKINGS):
        raise Refusal(f"--by is one of {', '.join(RANKINGS)}, not {by}.")
    entries = find_entries(folders)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"Cannot write to {out}: {error.strerror}. Name another folder with --out.") from error
    with logging_to():
        notes = collect_scores(entries, rows, answers, data, rewards, trust_code=trust_code)
    rankings = rank(entries, by)
    print_tables(rankings, entries, notes)
    files = {"summary.csv": summary_csv(rankings, entries), "report.html": report_html(rankings, entries, notes)}
    try:
        for name, text in files.items():
            write_whole(out / name, text.encode(errors="backslashreplace").decode())  # a file name may not be Unicode
    except OSError as error:
        raise Refusal(f"Cannot write to {out}: {error.strerror}. Name another folder with --out.") from error
    console.print(printable(f"Report: {out / 'report.html'}  Table: {out / 'summary.csv'}"))
