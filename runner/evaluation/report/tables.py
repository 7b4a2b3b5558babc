"""Builds the comparison's tables, which the report shows too, and prints them on the terminal."""

from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from runner.core.console import console, printable
from runner.core.errors import counted
from runner.evaluation.answers.benchmarks import Benchmarks
from runner.evaluation.entries import Entry
from runner.evaluation.measures.estimates import ANSWER_MEASURES, HABIT_MEASURES, LOG_PROB_MEASURES, MEASURES, Estimate
from runner.evaluation.verdict.contestants import NET_GAIN, RankedModel
from runner.evaluation.verdict.decision import Finalist
from runner.evaluation.verdict.ranking import Ranking

Table = list[list[str]]  # a header, and then the rows; empty if there is nothing to show


def print_tables(
    rankings: Sequence[Ranking], entries: Sequence[Entry], benchmarks: Benchmarks, notes: Sequence[str]
) -> None:
    """Print the whole comparison: each ranking, the benchmarks, the runs that were not ranked, and the notes."""
    for ranking in rankings:
        _print_ranking(ranking)

    if columns := benchmarks.columns:
        table = [["run", *columns]]
        for name in benchmarks.models:
            table.append([name, *(benchmarks.cell(name, column) for column in columns)])
        print_table("Benchmarks, with their standard errors", table, left=(0,))

    for entry in entries:
        if entry.problem and entry.status != "stopped":  # the race has said why
            problem = " ".join(entry.problem.split())
            console.print(_one_line(f"Not ranked: {entry.name} ({entry.status}). {problem}"))
    for note in notes:
        console.print(_one_line(note))


def _print_ranking(ranking: Ranking) -> None:
    """Print one ranking's tables, its verdict and its notes."""
    if finalists := finalists_table(ranking):
        print_table(finalists_title(ranking), finalists, left=(0, 1))

    labels = [["", "run"]]
    for model in ranking.models:
        name = model.name
        if model.flags:
            name += " (flagged)"
        labels.append([str(model.rank or ""), name])
    for title, table in run_tables(ranking):
        print_table(title, [label + row for label, row in zip(labels, table, strict=True)], left=(1,))

    console.print()
    if verdict := ranking.verdict:
        for sentence in verdict.sentences:
            console.print(_one_line(sentence), style="bold")
        for sentence in verdict.evidence + verdict.caveats:
            console.print(_one_line(sentence))
    for sentence in ranking.notes:
        console.print(_one_line(sentence))


def print_table(title: str, table: Sequence[Sequence[str]], left: Sequence[int]) -> None:
    """Print a table whose first row is its header. The columns in `left` are aligned left, and the others right.

    It is padded here, because a table that rich fits to a narrow terminal or a log file would cut names and numbers.
    """
    console.print(f"\n{_one_line(title)}", style="bold")
    table = [list(map(_one_line, row)) for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        cells = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            if column in left:
                cells.append(cell + padding)
            else:
                cells.append(padding + cell)
        style = "bold" if number == 0 else None
        console.print("  ".join(cells).rstrip(), style=style)


def finalists_title(ranking: Ranking) -> str:
    """Return the title of `finalists_table`."""
    assert ranking.verdict is not None
    finalists = ranking.verdict.finalists
    subject = "Each method at its best"
    if len({finalist.contestant.method for finalist in finalists}) < len(finalists):
        subject = "Each setting"
    return (
        f"{subject}: chosen on {counted(ranking.choosing_prompts, 'held-out prompt')}, "
        f"and reported on {counted(ranking.reporting_prompts, 'other')}"
    )


def finalists_table(ranking: Ranking) -> Table:
    """Return the table of the finalists' results on the reporting prompts.

    It is empty if there are no reporting prompts, or only one run.
    """
    verdict = ranking.verdict
    if not (verdict and ranking.by and verdict.is_reported):
        return []
    if verdict.kind == "run" and len(verdict.finalists) == 1:
        return []
    return _to_table([_finalist_cells(finalist, ranking.by, verdict.kind) for finalist in verdict.finalists])


def _finalist_cells(finalist: Finalist, by: str, kind: str) -> dict[str, str]:
    """Return a finalist's row, by the title of each column."""
    contestant = finalist.contestant
    measure = MEASURES[by]
    reported = contestant.reporting(by)

    setting = finalist.setting
    if finalist.name == contestant.name and kind != "method":
        setting = contestant.name
    seeds = ""
    if len(contestant.models) > 1:
        low, high = reported.range
        seeds = f"{len(contestant.models)}: {measure.format_value(low)} to {measure.format_value(high)}"
    net_gain = ""
    if contestant.has_net_gain(by):
        net_gain = measure.format_value(contestant.reporting(NET_GAIN).value, "+")

    return {
        "method": contestant.method,
        "setting": setting,
        measure.title: measure.format_value(reported.value),
        "seeds": seeds,
        "gain over start [95%]": _format_difference(finalist.gain, by),
        "net of length": net_gain,
        "gap to first [95%]": _format_difference(finalist.gap, by),
        "forgetting": format_forgetting(contestant.forgetting),
        "steps": str(contestant.entries[0].steps or ""),
        "flag": "flagged" if contestant.flags else "",
    }


def run_tables(ranking: Ranking) -> list[tuple[str, Table]]:
    """Return (title, table) for the answer measures and for the log-prob measures, with the ranking one first.

    An empty table is left out.
    """
    answers_title = "Their own answers" if ranking.questions else "Outside the task"
    tables = [
        (answers_title, _to_table([_answer_cells(model) for model in ranking.models])),
        ("On the data's answers", _to_table([_log_prob_cells(model, ranking.by) for model in ranking.models])),
    ]
    if ranking.by not in ANSWER_MEASURES:
        tables.reverse()

    tables = [(title, table) for title, table in tables if table]
    if tables:
        _, first_table = tables[0]
        tables[0] = (ranking.title, first_table)
    return tables


def _answer_cells(model: RankedModel) -> dict[str, str]:
    """Return a model's cells in the table of answer measures and forgetting, by column title."""
    measure = model.answer_measure or "score"
    net_gain = ""
    if NET_GAIN in model.measures:
        net_gain = MEASURES[measure].format_value(model.measures[NET_GAIN].value, "+")
    return {
        **_measure_cells(model, ANSWER_MEASURES),
        "gain [95%]": _format_difference(model.gain, measure),
        "net of length": net_gain,
        "forgetting": format_forgetting(model.forgetting),
        **_measure_cells(model, HABIT_MEASURES),
    }


def _log_prob_cells(model: RankedModel, by: str | None) -> dict[str, str]:
    """Return a model's cells in the table of log-prob measures and training cost, by column title."""
    gap = ""
    if by and by not in ANSWER_MEASURES:
        gap = _format_difference(model.gap, by)
    result = model.entry.result if model.entry else {}
    return {
        **_measure_cells(model, LOG_PROB_MEASURES),
        "gap to first [95%]": gap,
        "time": format_duration(result.get("train_seconds")),
        "memory": _format_memory(result.get("peak_memory_mib")),
    }


def _measure_cells(model: RankedModel, names: Sequence[str]) -> dict[str, str]:
    """Return the model's value of each named measure by its title, with an empty cell for one that it lacks."""
    cells = {}
    for name in names:
        measure = MEASURES[name]
        if name in model.measures:
            cells[measure.title] = measure.format_value(model.measures[name].value)
        else:
            cells[measure.title] = ""
    return cells


def _to_table(rows: Sequence[dict[str, str]]) -> Table:
    """Convert rows that map column titles to cells into a `Table`, dropping the columns that are all empty."""
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    if not header:
        return []
    table = [header]
    for row in rows:
        table.append([row[title] for title in header])
    return table


def format_duration(seconds: Any) -> str:
    """Return a time in seconds, minutes or hours, or an empty text for anything but a number."""
    if not isinstance(seconds, int | float):
        return ""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def format_forgetting(kl: float | None) -> str:
    """Return the forgetting as a table shows it, or an empty text if it was not measured."""
    if kl is None:
        return ""
    return f"{kl:.3f}"


def _format_memory(mebibytes: Any) -> str:
    """Return an amount of memory in GiB, or an empty text for anything but a number."""
    if not isinstance(mebibytes, int | float):
        return ""
    return f"{mebibytes / 1024:.1f} GiB"


def _format_difference(difference: Estimate | None, measure: str) -> str:
    """Return a difference in the named measure with its interval, or an empty text if there is none."""
    if difference is None:
        return ""
    formatted = MEASURES[measure].format_value
    low, high = difference.interval
    return f"{formatted(difference.value, '+')} [{formatted(low, '+')}, {formatted(high, '+')}]"


def _one_line(text: str) -> str:
    """Return the text with its line breaks, tabs and control characters escaped."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
