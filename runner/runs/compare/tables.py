"""The comparison as a terminal table and as summary.csv."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from runner.runs.compare.entries import Entry, differing_settings
from runner.runs.compare.measures import MEASURES
from runner.runs.compare.ranking import Line, Ranking
from runner.runs.console import console, printable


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


def gap_text(ranking: Ranking, line: Line) -> str:
    if line.gap is None or ranking.by is None:
        return ""
    value, low, high = (MEASURES[ranking.by].show(number, "+") for number in (line.gap.value, *line.gap.interval))
    return f"{value} [{low}, {high}]"


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def print_tables(rankings: Sequence[Ranking], entries: Sequence[Entry], notes: Sequence[str]) -> None:
    for ranking in rankings:
        names = ranking.measures
        table = [["", "run", *(MEASURES[name].title for name in names), "gap to first [95%]", "time", "memory"]]
        for line in ranking.lines:
            values = [MEASURES[name].show(line.measures[name].value) for name in names]
            table.append([str(line.rank or ""), _one_line(line.name), *values, gap_text(ranking, line), *costs(line)])
        console.print(f"\n{ranking.title}", style="bold")
        # Padded here: a table fitted to a narrow terminal or a log file would cut the names and numbers.
        widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
        for number, row in enumerate(table):
            padding = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            cells = [
                cell + pad if i == 1 else pad + cell for i, (cell, pad) in enumerate(zip(row, padding, strict=True))
            ]
            console.print("  ".join(cells).rstrip(), style=None if number else "bold")
        for sentence in [*ranking.verdict, *ranking.notes]:
            console.print(_one_line(sentence))
    for entry in entries:
        if entry.problem:
            console.print(_one_line(f"Not ranked: {entry.name} ({entry.status}). {' '.join(entry.problem.split())}"))
    for note in notes:
        console.print(_one_line(note))


def _as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula."""
    if not isinstance(value, str):
        return value
    try:
        float(value)
    except ValueError:
        if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")):
            value = f"'{value}"
    return printable(value)


def summary_csv(rankings: Sequence[Ranking], entries: Sequence[Entry]) -> str:
    settings = differing_settings(entries)

    def about(entry: Entry) -> dict[str, Any]:
        place = next(index for index, other in enumerate(entries) if other is entry)
        return {
            "run": entry.name,
            "status": entry.status,
            "method": entry.config.rl_method.name if entry.config else None,
            **{key: entry.result.get(key) for key in ("steps", "train_seconds", "peak_memory_mib")},
            "folder": str(entry.folder.path),
            "problem": entry.problem,
            **{key: values[place] for key, values in settings.items()},
        }

    records = []
    for number, ranking in enumerate(rankings, 1):
        for line in ranking.lines:
            record = about(line.entry) if line.entry else {"run": line.name, "status": "untrained"}
            record |= {"table": number, "rank": line.rank, "ranked_by": ranking.by, "rows": ranking.rows}
            for name, estimate in (line.measures | ({"gap": line.gap} if line.gap else {})).items():
                numbers = (round(value, 6) for value in (estimate.value, *estimate.interval))
                record |= dict(zip((name, f"{name}_low", f"{name}_high"), numbers, strict=True))
            record["told_apart"] = line.gap.differs_from_zero if line.gap else None
            records.append(record)
    records += [about(entry) for entry in entries if entry.problem]

    estimates = [name + end for name in (*MEASURES, "gap") for end in ("", "_low", "_high")]
    columns = ["rank", "run", "status", "method", "table", "ranked_by", "rows", *estimates, "told_apart"]
    columns += ["steps", "train_seconds", "peak_memory_mib", *settings, "folder", "problem"]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _as_text(value) for key, value in record.items()} for record in records)
    return text.getvalue()
