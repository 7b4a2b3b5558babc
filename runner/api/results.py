"""What `run`, `multirun`, `race` and `compare` return: plain numbers and text, in lists that a DataFrame takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.core.console import printable

if TYPE_CHECKING:
    from runner.evaluation.comparison import Comparison

Row = dict[str, Any]
SHOWN_ROWS = 20  # in a result's repr


class RunResult(dict[str, Any]):
    """A finished run: a dict with the contents of its result.json, its `output_dir` and its `metrics`."""

    @property
    def output_dir(self) -> str:
        """Return the run's folder, which `generate`, `chat`, `export` and `compare` take."""
        return str(self["output_dir"])

    @property
    def metrics(self) -> list[Row]:
        """Return one flat dict for each logged step, from the run's first step on, also after a resume."""
        return self["metrics"]

    def __repr__(self) -> str:
        """Return the dict as text, with a count in place of the metrics, of which there may be thousands."""
        shown = {key: repr(value) for key, value in self.items()}
        if "metrics" in shown:
            shown["metrics"] = f"<{len(self.metrics)} rows>"
        return f"RunResult({', '.join(f'{key}={text}' for key, text in shown.items())})"


@dataclass(frozen=True, kw_only=True, repr=False)
class ComparisonResult:
    """The runs of a sweep, a race or a comparison, with the verdict on them."""

    rows: list[Row]  # one for each run, best first and with the same keys, those of summary.csv among them
    starts: list[Row]  # likewise, for the models that the runs started from
    verdict: str
    best: str | None  # the folder of the run to use. None: no run beats the model that it started from
    notes: list[str]  # the evidence for the verdict, its limits, and what a race has cost
    folder: str  # which holds report.html and summary.csv

    def __repr__(self) -> str:
        """Return a short table of the runs, the verdict and the best run."""
        lines = _table_lines(self.rows[:SHOWN_ROWS])
        if len(self.rows) > SHOWN_ROWS:
            lines.append(f"... and {len(self.rows) - SHOWN_ROWS} more in .rows")
        lines += ["", f"verdict: {self.verdict}", f"best: {self.best}", f"folder: {self.folder}"]
        return printable("\n".join(lines))


def run_result(result: dict[str, Any], folder: Path) -> RunResult:
    """Return the result of the finished run in `folder`, whose result.json holds `result`."""
    from runner.runs.folder import RunFolder

    by_step: dict[int, Row] = {}
    for line in RunFolder(folder).read_metrics():  # an evaluation has a line of its own
        by_step.setdefault(line["step"], {}).update(line)
    return RunResult(result, output_dir=str(folder), metrics=list(by_step.values()))


def comparison_result(
    comparison: "Comparison | None", rows: Sequence[Row], folder: Path, notes: Sequence[str] = ()
) -> ComparisonResult:
    """Return the result for a comparison's rows. Without a comparison, `notes` say why there is none."""
    sentences = []
    remarks = []
    choices = []
    rankings = comparison.rankings if comparison else []
    for number, ranking in enumerate(rankings, 1):
        if len(rankings) > 1:
            sentences.append(f"Table {number}:")
        if ranking.verdict:
            sentences += ranking.verdict.sentences
            remarks += [*ranking.verdict.evidence, *ranking.verdict.caveats, *ranking.notes]
        else:
            sentences += ranking.notes
        if ranking.choice and ranking.choice.entry:
            choices.append(str(ranking.choice.entry.path))

    if comparison:
        remarks += [*comparison.notes, *notes]
    else:
        sentences += notes
    plain_rows = [{column: _plain(value) for column, value in row.items()} for row in rows]
    return ComparisonResult(
        rows=[row for row in plain_rows if row["folder"]],
        starts=[row for row in plain_rows if not row["folder"]],
        verdict=" ".join(sentences) or "No run could be scored. The `problem` of each row says why.",
        best=next(iter(choices), None),
        notes=remarks,
        folder=str(folder),
    )


def _plain(value: Any) -> Any:
    """Return a NumPy number or boolean as Python's own, so that a row can be written as JSON."""
    import numpy as np

    if isinstance(value, np.generic):
        return value.item()
    return value


def _table_lines(rows: Sequence[Row]) -> list[str]:
    """Return the lines of a table with each run's rank, name, status and the measure that it was ranked by."""
    measures = dict.fromkeys(row["ranked_by"] for row in rows if row["ranked_by"])
    columns = ["rank", "run", "status", *measures, "gain", "forgetting"]
    table = [columns, *([_cell_text(row[column]) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def _cell_text(value: Any) -> str:
    """Return a cell as the table shows it."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)
