"""How a sweep or a race has ended, as a table with a row for each job."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.composition.compose import parse
from runner.config.credentials import without_secrets
from runner.evaluation.answers.benchmarks import Benchmarks
from runner.evaluation.comparison import Comparison
from runner.evaluation.entries import setting_cell
from runner.evaluation.report.summary import Cells, summary_columns
from runner.sweep.executor import SweepJob
from runner.sweep.setup import Sweep


@dataclass
class SweepOutcome:
    """A sweep or race that has ended: its jobs, and their comparison if there is one."""

    sweep: Sweep
    jobs: Sequence[SweepJob]
    refused: Mapping[Path, Sequence[str]] = field(default_factory=dict)  # the overrides of a search's refused trials
    comparison: Comparison | None = None
    metrics: dict[Path, float] = field(default_factory=dict)  # each finished job's `sweep_metric`, by its folder
    notes: list[str] = field(default_factory=list)  # what a race has cost, or why there is no comparison

    def rows(self) -> list[Cells]:
        """Return the comparison's rows, and after them one for each job that it lacks.

        Every row has the same columns: those of summary.csv, the swept keys, and `sweep_metric` if that is set.
        """
        rows = []
        uncompared = {job.folder.path: self._uncompared_row(job) for job in self.jobs}
        uncompared |= {folder: self._job_cells(folder, "failed") for folder in self.refused}
        if self.comparison:
            # A race's unfinished leader takes part with a checkpoint, whose folder is not the job's own.
            entries = {str(entry.path): entry for entry in self.comparison.entries}
            for row in self.comparison.rows:
                if entry := entries.get(row["folder"]):
                    uncompared.pop(entry.folder.path, None)
                    row = row | self._swept_cells(entry.folder.path, entry.values)
                rows.append(row)
        rows += [row | self._swept_cells(folder, {}) for folder, row in uncompared.items()]

        columns = [column for row in rows for column in row]
        if not self.comparison:
            columns = [*summary_columns([], Benchmarks()), *columns]
        empty_row = dict.fromkeys(columns)
        return [empty_row | row for row in rows]

    def _uncompared_row(self, job: SweepJob) -> Cells:
        """Return what is known of a job without a comparison."""
        folder = job.folder.path
        if folder in self.sweep.executor.failed:
            status = "failed"
        elif job.is_finished:
            status = "finished"
        else:
            status = "not started"
        return self._job_cells(folder, status) | {"method": job.config.rl_method.name}

    def _job_cells(self, folder: Path, status: str) -> Cells:
        """Return the cells with a job's name, status and folder, and why it failed if it did."""
        problem = without_secrets(self.sweep.executor.causes.get(folder))
        return {"run": folder.name, "status": status, "folder": str(folder), "problem": problem}

    def _swept_cells(self, folder: Path, trained_with: Mapping[str, Any]) -> Cells:
        """Return the value of each swept key for the job in this folder, and its `sweep_metric`.

        `trained_with` are the run's stored values, in which `auto` is resolved. A preset's name is not among them.
        """
        overrides = self.refused.get(folder) or next(job.overrides for job in self.jobs if job.folder.path == folder)
        cells = {}
        for override in parse(overrides):
            key = override.key_or_group
            if key in self.sweep.factory.grid.swept:
                cells[key] = trained_with.get(key, setting_cell(key, override.value()))
        if self.sweep.metric:
            value = self.metrics.get(folder, math.nan)
            cells["sweep_metric"] = None if math.isnan(value) else value
        return cells
