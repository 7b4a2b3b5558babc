"""The comparison's tables, and how the terminal shows them."""

from collections.abc import Callable, Sequence
from typing import Any

from rich.cells import cell_len

from runner.core.console import console, printable
from runner.evaluation.answers.benchmarks import Benchmarks
from runner.evaluation.entries import Entry
from runner.evaluation.measures.estimates import HABITS, MEASURES, OF_ANSWERS, OF_LOG_PROBS, Estimate
from runner.evaluation.verdict.contestants import NET_GAIN, Line
from runner.evaluation.verdict.decision import Finalist
from runner.evaluation.verdict.ranking import Ranking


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


def with_interval(show: Callable[[float, str], str], gap: Estimate) -> str:
    value, low, high = (show(number, "+") for number in (gap.value, *gap.interval))
    return f"{value} [{low}, {high}]"


def gap_text(ranking: Ranking, gap: Estimate | None) -> str:
    return "" if gap is None or ranking.by is None else with_interval(MEASURES[ranking.by].show, gap)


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

    def row(finalist: Finalist) -> dict[str, str]:
        own, show = finalist.contestant, MEASURES[by].show
        low, high = own.reporting(by).range
        has_net_gain = by == own.lines[0].answer_measure and NET_GAIN in own.lines[0].reporting
        return {
            "method": own.method,
            "setting": finalist.setting if finalist.name != own.name or verdict.kind == "method" else own.name,
            MEASURES[by].title: show(own.reporting(by).value),
            "seeds": f"{len(own.lines)}: {show(low)} to {show(high)}" if len(own.lines) > 1 else "",
            "gain over start [95%]": gap_text(ranking, finalist.gain),
            "net of length": show(own.reporting(NET_GAIN).value, "+") if has_net_gain else "",
            "gap to first [95%]": gap_text(ranking, finalist.gap),
            "forgetting": forgetting_text(own.forgetting),
            "steps": str(own.entries[0].steps or ""),
            "flag": "flagged" if own.flags else "",
        }

    return _without_empty_columns([row(finalist) for finalist in verdict.finalists])


def _without_empty_columns(rows: Sequence[dict[str, str]]) -> list[list[str]]:
    header = [name for name in rows[0] if any(cells[name] for cells in rows)]
    return [header, *([cells[name] for name in header] for cells in rows)]


def forgetting_text(kl: float | None) -> str:
    return "" if kl is None else f"{kl:.3f}"


def _values(line: Line, names: Sequence[str]) -> dict[str, str]:
    measures = line.measures
    return {
        MEASURES[name].title: MEASURES[name].show(measures[name].value) if name in measures else "" for name in names
    }


def answers_table(ranking: Ranking) -> list[list[str]]:
    """Return a header and a row for each line, with what its answers are like and what it has forgotten."""

    def row(line: Line) -> dict[str, str]:
        show = MEASURES[line.answer_measure or "score"].show
        gain, net_gain = line.gain, line.measures.get(NET_GAIN)
        return {
            **_values(line, OF_ANSWERS),
            "gain [95%]": with_interval(show, gain) if gain else "",
            "net of length": show(net_gain.value, "+") if net_gain else "",
            "forgetting": forgetting_text(line.forgetting),
            **_values(line, HABITS),
        }

    table = _without_empty_columns([row(line) for line in ranking.lines])
    return table if table[0] else []


def log_probs_table(ranking: Ranking) -> list[list[str]]:
    """Return a header and a row for each line, with its measures of the given answers and its cost."""

    def row(line: Line) -> dict[str, str]:
        gap = "" if ranking.by in OF_ANSWERS else gap_text(ranking, line.gap)
        time, memory = costs(line)
        return {**_values(line, OF_LOG_PROBS), "gap to first [95%]": gap, "time": time, "memory": memory}

    table = _without_empty_columns([row(line) for line in ranking.lines])
    return table if table[0] else []


def run_tables(ranking: Ranking) -> list[tuple[str, list[list[str]]]]:
    """Return both tables of all the runs with their titles, and first the one that ranks them."""
    own = "Their own answers" if ranking.questions else "Outside the task"
    tables = [(own, answers_table(ranking)), ("On the data's answers", log_probs_table(ranking))]
    if ranking.by not in OF_ANSWERS:
        tables.reverse()
    tables = [(title, table) for title, table in tables if table]
    return [(title if number else ranking.title, table) for number, (title, table) in enumerate(tables)]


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
        labels = [["", "run"]]
        labels += [[str(line.rank or ""), line.name + " (flagged)" * bool(line.flags)] for line in ranking.lines]
        for title, table in run_tables(ranking):
            print_table(title, [label + row for label, row in zip(labels, table, strict=True)], left=(1,))
        console.print()
        if verdict := ranking.verdict:
            for sentence in verdict.sentences:
                console.print(_one_line(sentence), style="bold")
            for sentence in [*verdict.evidence, *verdict.caveats]:
                console.print(_one_line(sentence))
        for sentence in ranking.notes:
            console.print(_one_line(sentence))
    if columns := benchmarks.columns:
        cells = ([name, *(benchmarks.cell(name, column) for column in columns)] for name in benchmarks.models)
        print_table("Benchmarks, with their standard errors", [["run", *columns], *cells], left=(0,))
    for entry in entries:
        if entry.problem and entry.status != "stopped":  # the race has said why
            console.print(_one_line(f"Not ranked: {entry.name} ({entry.status}). {' '.join(entry.problem.split())}"))
    for note in notes:
        console.print(_one_line(note))
