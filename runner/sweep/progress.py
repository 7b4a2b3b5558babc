"""How far jobs have come, read from their folders, and the table that shows it while they run."""

import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from rich.live import Live
from rich.table import Table
from rich.text import Text

from runner.core.console import console, printable
from runner.evaluation.report.tables import duration
from runner.runs.folder import RunFolder

log = logging.getLogger(__name__)

TAIL_BYTES = 1 << 15
HEADER = ("job", "state", "step", "loss", "left")
OVER = ("done", "finished", "failed", "stopped")
# Between two updates, on a terminal and in a log.
LIVE_SECONDS, PLAIN_SECONDS = 1.0, 60.0


@dataclass(frozen=True)
class Progress:
    name: str
    state: str
    step: int
    steps: int | None
    loss: float | None
    step_seconds: float | None  # of late

    @property
    def steps_left(self) -> int:
        return 0 if self.state in OVER else max((self.steps or 0) - self.step, 0)

    @property
    def cells(self) -> list[str]:
        left = duration(self.steps_left * self.step_seconds) if self.steps_left and self.step_seconds else ""
        loss = "" if self.loss is None else f"{self.loss:.4f}"
        return [self.name, self.state, f"{self.step}/{self.steps or '?'}", loss, left]


def read_progress(folder: RunFolder, name: str, steps: int | None, state: str) -> Progress:
    lines: list[dict[str, Any]] = []
    with suppress(OSError), folder.metrics_file.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        for text in file:
            with suppress(ValueError, TypeError):  # the first and the last may be cut
                lines += [line] if "loss" in (line := json.loads(text)) else []
    if not lines:
        return Progress(name, state, 0, steps, None, None)
    return Progress(name, state, lines[-1]["step"], steps, lines[-1]["loss"], fmean(line["seconds"] for line in lines))


def seconds_left(jobs: Sequence[Progress], at_a_time: int, later_steps: int = 0) -> float | None:
    """Of training alone. A job that has not begun is taken to be as fast as the others. None before any step."""
    if not (speeds := [job.step_seconds for job in jobs if job.step_seconds]):
        return None
    each = [job.steps_left * (job.step_seconds or fmean(speeds)) for job in jobs]
    return max(sum(each) / at_a_time, *each) + later_steps * fmean(speeds) / at_a_time


class LiveTable:
    """On a terminal, one table that is redrawn. In a log, a line every minute."""

    def __init__(self, read: Callable[[], list[Progress]], at_a_time: int, *, hidden: bool = False) -> None:
        self.read, self.at_a_time, self.hidden = read, at_a_time, hidden
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
        self._shown_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._live and not self.hidden:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def refresh(self) -> None:
        if self.hidden or time.monotonic() - self._shown_at < (LIVE_SECONDS if self._live else PLAIN_SECONDS):
            return
        jobs, self._shown_at = self.read(), time.monotonic()
        left = seconds_left(jobs, self.at_a_time)
        total = f"{sum(job.state in OVER for job in jobs)} of {len(jobs)} jobs are done"
        total += f", and about {duration(left)} of training is left." if left else "."
        if self._live is None:
            log.info("%s", total)
            return
        table = Table(*HEADER, box=None, caption=total, caption_justify="left")
        # Those that run come first, as the terminal may be too short for all.
        for job in sorted(jobs, key=lambda job: (job.state in OVER, job.state == "waiting"))[: console.height - 4]:
            table.add_row(*(Text(printable(cell)) for cell in job.cells))
        self._live.update(table, refresh=True)
