"""The comparison as summary.csv."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from runner.core.console import printable
from runner.evaluation.answers.benchmarks import Benchmarks
from runner.evaluation.entries import Entry, differing_settings
from runner.evaluation.measures.estimates import MEASURES, Estimate
from runner.evaluation.verdict.contestants import NET_GAIN, Line
from runner.evaluation.verdict.ranking import Ranking

VERDICT_COLUMNS = (
    *("setting", "flag", "finalist", "winner", "choice"),
    *("choosing", "reported", "reported_low", "reported_high"),
)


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


def summary_csv(rankings: Sequence[Ranking], entries: Sequence[Entry], benchmarks: Benchmarks) -> str:
    settings = differing_settings(entries)

    def about(entry: Entry) -> dict[str, Any]:
        place = next(index for index, other in enumerate(entries) if other is entry)
        return {
            "run": entry.name,
            "status": entry.status,
            "method": entry.run.method.name if entry.run else None,
            "steps": entry.steps,
            **{key: entry.result.get(key) for key in ("train_seconds", "peak_memory_mib")},
            "folder": str(entry.path),
            "problem": entry.problem,
            **{key: values[place] for key, values in settings.items()},
        }

    records = []
    for number, ranking in enumerate(rankings, 1):
        for line in ranking.lines:
            start = {"run": line.name, "status": "start" if line.is_tuned else "untrained"}
            record = (about(line.entry) if line.entry else start) | _in_verdict(ranking, line)
            record |= {"table": number, "rank": line.rank, "ranked_by": ranking.by, "rows": ranking.rows}
            for name, estimate in (line.measures | ({"gap": line.gap} if line.gap else {})).items():
                record |= _with_interval(name, estimate)
            if gain := line.gain:
                record |= _with_interval("gain", gain)
            record |= {"forgetting": line.forgetting and round(line.forgetting, 6), "retain_limit": line.retain_limit}
            record["told_apart"] = line.gap.differs_from_zero if line.gap else None
            records.append(record)
    records += [about(entry) for entry in entries if entry.problem]
    records += [{"run": name} for name in benchmarks.models if all(record["run"] != name for record in records)]
    for record in records:
        for column, (value, error) in benchmarks.models.get(record["run"], {}).items():
            record |= {column: value, f"{column}_stderr": error}

    estimates = [name + end for name in (*MEASURES, "gap", "gain", NET_GAIN) for end in ("", "_low", "_high")]
    columns = ["rank", "run", "status", "method", "table", "ranked_by", "rows", *estimates, "told_apart"]
    columns += [
        "forgetting",
        "retain_limit",
        "steps",
        "train_seconds",
        "peak_memory_mib",
        *settings,
        "folder",
        "problem",
        *VERDICT_COLUMNS,
    ]
    columns += [column + end for column in benchmarks.columns for end in ("", "_stderr")]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _as_text(value) for key, value in record.items()} for record in records)
    return text.getvalue()


def _with_interval(name: str, estimate: Estimate) -> dict[str, float]:
    numbers = (round(value, 6) for value in (estimate.value, *estimate.interval))
    return dict(zip((name, f"{name}_low", f"{name}_high"), numbers, strict=True))


def _in_verdict(ranking: Ranking, line: Line) -> dict[str, Any]:
    """The seeds of one setting have the same values here, but for the flag and the choice."""
    own = next((each for each in ranking.contestants if any(line is other for other in each.lines)), None)
    if own is None or ranking.verdict is None or ranking.by is None:
        return {}
    finalists = [finalist.contestant for finalist in ranking.verdict.finalists]
    return {
        "setting": own.name,
        "flag": line.flag,
        "finalist": finalists.index(own) + 1 if own in finalists else None,
        "winner": ranking.verdict.is_clear and own is finalists[0],
        "choice": line is ranking.choice,
        "choosing": round(own.choosing(ranking.by).value, 6),
        **(_with_interval("reported", own.reporting(ranking.by).mean) if ranking.verdict.is_reported else {}),
    }
