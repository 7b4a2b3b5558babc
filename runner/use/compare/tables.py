"""The comparison's tables, and how the terminal shows them."""

from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from runner.core.console import console, printable
from runner.use.compare.benchmarks import Benchmarks
from runner.use.compare.contestants import Line
from runner.use.compare.entries import Entry
from runner.use.compare.measures import MEASURES, Estimate
from runner.use.compare.ranking import Ranking
from runner.use.compare.verdict import Finalist

BESIDE = ("logp", "drift")  # the measures that show what a gain has cost


def duration(seconds: Any) -> str:
    if not isinstance(seconds, int | float):
        return ""
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def costs(line: Line) -> list[str]:
    """Training time and peak memory."""
    result = line.entry.result if line.entry else {}
    memory = result.get("peak_memory_mib")
    return [
        duration(result.get("train_seconds")),
        f"{memory / 1024:.1f} GiB" if isinstance(memory, int | float) else "",
    ]


def gap_text(ranking: Ranking, gap: Estimate | None) -> str:
    if gap is None or ranking.by is None:
        return ""
    value, low, high = (MEASURES[ranking.by].show(number, "+") for number in (gap.value, *gap.interval))
    return f"{value} [{low}, {high}]"


def finalists_title(ranking: Ranking) -> str:
    assert ranking.verdict is not None
    methods = {finalist.contestant.method for finalist in ranking.verdict.finalists}
    subject = "Each setting" if len(methods) < len(ranking.verdict.finalists) else "Each method at its best"
    return f"{subject}: chosen on {ranking.halves[0]} held-out prompts, and reported on {ranking.halves[1]} others"


def finalists_table(ranking: Ranking) -> list[list[str]]:
    """A header, and a row for each finalist. Empty if there is nothing to report or to choose between."""
    verdict, by = ranking.verdict, ranking.by
    if not (verdict and by and verdict.is_reported) or (verdict.kind == "run" and len(verdict.finalists) == 1):
        return []
    lines = [line for finalist in verdict.finalists for line in finalist.contestant.lines]
    beside = [name for name in BESIDE if name != by and all(name in line.reporting for line in lines)]

    def row(finalist: Finalist) -> dict[str, str]:
        own, show = finalist.contestant, MEASURES[by].show
        low, high = own.reporting(by).range
        return {
            "method": own.method,
            "setting": finalist.setting if finalist.name != own.name or verdict.kind == "method" else own.name,
            MEASURES[by].title: show(own.reporting(by).value),
            "seeds": f"{len(own.lines)}: {show(low)} to {show(high)}" if len(own.lines) > 1 else "",
            "gain over start [95%]": gap_text(ranking, finalist.gain),
            "gap to first [95%]": gap_text(ranking, finalist.gap),
            **{MEASURES[name].title: MEASURES[name].show(own.reporting(name).value) for name in beside},
            "steps": str(own.entries[0].steps or ""),
            "flag": "flagged" if own.flag else "",
        }

    rows = [row(finalist) for finalist in verdict.finalists]
    header = [name for name in rows[0] if any(cells[name] for cells in rows)]
    return [header, *([cells[name] for name in header] for cells in rows)]


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def print_table(title: str, table: Sequence[Sequence[str]], left: Sequence[int]) -> None:
    """Padded here: a table fitted to a narrow terminal or a log file would cut the names and numbers."""
    console.print(f"\n{_one_line(title)}", style="bold")
    table = [list(map(_one_line, row)) for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        padding = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [
            cell + pad if i in left else pad + cell for i, (cell, pad) in enumerate(zip(row, padding, strict=True))
        ]
        console.print("  ".join(cells).rstrip(), style=None if number else "bold")


def print_tables(
    rankings: Sequence[Ranking], entries: Sequence[Entry], benchmarks: Benchmarks, notes: Sequence[str]
) -> None:
    for ranking in rankings:
        if finalists := finalists_table(ranking):
            print_table(finalists_title(ranking), finalists, left=(0, 1))
        names = ranking.measures
        table = [["", "run", *(MEASURES[name].title for name in names), "gap to first [95%]", "time", "memory"]]
        for line in ranking.lines:
            values = [MEASURES[name].show(line.measures[name].value) if name in line.measures else "" for name in names]
            name = line.name + " (flagged)" * bool(line.flag)
            table.append([str(line.rank or ""), name, *values, gap_text(ranking, line.gap), *costs(line)])
        print_table(ranking.title, table, left=(1,))
        console.print()
        for sentence in ranking.verdict.sentences if ranking.verdict else ():
            console.print(_one_line(sentence), style="bold")
        for sentence in [*(ranking.verdict.caveats if ranking.verdict else ()), *ranking.notes]:
            console.print(_one_line(sentence))
    if columns := benchmarks.columns:
        cells = ([name, *(benchmarks.cell(name, column) for column in columns)] for name in benchmarks.models)
        print_table("Benchmarks, with their standard errors", [["run", *columns], *cells], left=(0,))
    for entry in entries:
        if entry.problem and entry.status != "stopped":  # the race has said why
            console.print(_one_line(f"Not ranked: {entry.name} ({entry.status}). {' '.join(entry.problem.split())}"))
    for note in notes:
        console.print(_one_line(note))
