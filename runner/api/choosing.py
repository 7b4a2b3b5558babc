"""Compares runs from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any


def compare(folders: Sequence[str | Path], out: str | Path, **options: Any) -> None:
    """Score and rank runs, and write report.html and summary.csv into `out`. The options are the verb's flags."""
    from runner.evaluation import comparison

    if isinstance(folders, str | Path):
        folders = [folders]
    comparison.compare([Path(folder) for folder in folders], Path(out), **options)
