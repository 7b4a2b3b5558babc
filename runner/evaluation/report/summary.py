"""Lays the comparison out as a table with a row for each run and each start, for summary.csv and for Python."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from runner.core.console import printable
from runner.evaluation.answers.benchmarks import Benchmarks
from runner.evaluation.entries import Entry, differing_settings, start_label
from runner.evaluation.measures.estimates import MEASURES, Estimate
from runner.evaluation.verdict.contestants import NET_GAIN, RankedModel
from runner.evaluation.verdict.ranking import Ranking

Cells = dict[str, Any]  # a row of the file or a part of one, by column


def summary_csv(rankings: Sequence[Ranking], entries: Sequence[Entry], benchmarks: Benchmarks) -> str:
    """Return the text of summary.csv. docs/evaluation.md describes its columns."""
    setting_keys = list(differing_settings(entries))
    settings = {entry.name: entry.settings for entry in entries}
    text = io.StringIO()
    writer = csv.DictWriter(text, summary_columns(setting_keys, benchmarks), lineterminator="\n")
    writer.writeheader()
    for row in summary_rows(rankings, entries, benchmarks):
        if row["folder"]:  # as the config spells them, so that `null` differs from a key that the run lacks
            row |= {key: settings[row["run"]].get(key) for key in setting_keys}
        writer.writerow({column: _escape_formula(value) for column, value in row.items()})
    return text.getvalue()


def summary_rows(rankings: Sequence[Ranking], entries: Sequence[Entry], benchmarks: Benchmarks) -> list[Cells]:
    """Return the table's rows, each with every column. An empty cell is None, as is the `folder` of a start."""
    setting_keys = list(differing_settings(entries))
    rows = []
    for number, ranking in enumerate(rankings, 1):
        for model in ranking.models:
            if model.entry:
                row = _entry_cells(model.entry, setting_keys)
            else:
                row = {"run": model.name, "status": start_label(model.is_tuned)}
            row |= {"table": number, "rank": model.rank, "ranked_by": ranking.by, "rows": ranking.rows}
            rows.append(row | _measure_cells(model) | _verdict_cells(ranking, model))
    rows += [_entry_cells(entry, setting_keys) for entry in entries if entry.problem]

    listed = {row["run"] for row in rows}
    rows += [{"run": name} for name in benchmarks.models if name not in listed]
    for row in rows:
        for column, (value, error) in benchmarks.models.get(row["run"], {}).items():
            row[column] = value
            row[f"{column}_stderr"] = error

    empty_row = dict.fromkeys(summary_columns(setting_keys, benchmarks))
    return [empty_row | row for row in rows]


def summary_columns(setting_keys: Sequence[str], benchmarks: Benchmarks) -> list[str]:
    """Return the table's columns in order."""
    columns = ["rank", "run", "status", "method", "table", "ranked_by", "rows"]
    for name in (*MEASURES, "gap", "gain", NET_GAIN):
        columns += [name, f"{name}_low", f"{name}_high"]
    columns += ["told_apart", "forgetting", "retain_limit", "steps", "train_seconds", "peak_memory_mib"]
    columns += [*setting_keys, "folder", "problem"]
    columns += ["setting", "flag", "finalist", "winner", "choice"]
    columns += ["choosing", "reported", "reported_low", "reported_high"]
    for name in benchmarks.columns:
        columns += [name, f"{name}_stderr"]
    return columns


def _entry_cells(entry: Entry, setting_keys: Sequence[str]) -> Cells:
    """Return the cells with a run's name, status, training cost and values of `setting_keys`."""
    cells = {
        "run": entry.name,
        "status": entry.status,
        "method": entry.method,
        "steps": entry.steps,
        "train_seconds": entry.result.get("train_seconds"),
        "peak_memory_mib": entry.result.get("peak_memory_mib"),
        "folder": str(entry.path),
        "problem": entry.problem,
    }
    return cells | {key: entry.values.get(key) for key in setting_keys}


def _measure_cells(model: RankedModel) -> Cells:
    """Return the cells with a model's measures on all the prompts."""
    cells: Cells = {"retain_limit": model.retain_limit}
    for name, estimate in model.measures.items():
        cells |= _estimate_cells(name, estimate)
    if model.gap:
        cells |= _estimate_cells("gap", model.gap)
        cells["told_apart"] = model.gap.differs_from_zero
    if gain := model.gain:
        cells |= _estimate_cells("gain", gain)
    if model.forgetting is not None:
        cells["forgetting"] = round(model.forgetting, 6)
    return cells


def _verdict_cells(ranking: Ranking, model: RankedModel) -> Cells:
    """Return a run's cells for the verdict, such as `finalist`, `winner` and `choice`. A start has none."""
    verdict = ranking.verdict
    if verdict is None or ranking.by is None:
        return {}
    for contestant in ranking.contestants:
        if any(model is seed for seed in contestant.models):
            break
    else:
        return {}  # it is a start

    finalists = [finalist.contestant for finalist in verdict.finalists]
    cells: Cells = {
        "setting": contestant.name,
        "flag": model.flag,
        "winner": verdict.is_clear and contestant is finalists[0],
        "choice": model is ranking.choice,
        "choosing": round(contestant.choosing(ranking.by).value, 6),
    }
    if contestant in finalists:
        cells["finalist"] = finalists.index(contestant) + 1
    if verdict.is_reported:
        cells |= _estimate_cells("reported", contestant.reporting(ranking.by).mean)
    return cells


def _estimate_cells(name: str, estimate: Estimate) -> Cells:
    """Return the three cells with an estimate's value and the bounds of its interval."""
    low, high = estimate.interval
    return {name: round(estimate.value, 6), f"{name}_low": round(low, 6), f"{name}_high": round(high, 6)}


def _escape_formula(value: Any) -> Any:
    """Return a cell's value, with a quote in front if a spreadsheet would run it as a formula."""
    if not isinstance(value, str):
        return value
    try:
        float(value)
    except ValueError:
        if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")):
            value = f"'{value}"
    return printable(value)
