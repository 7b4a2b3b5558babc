"""Takes each step's and evaluation's numbers from an engine to metrics.jsonl and the terminal."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from runner.core.console import console, printable
from runner.runs.folder import RunFolder

log = logging.getLogger(__name__)

PLAIN_LINES = 100


class Recorder:
    """Every process may call it; only the first one writes."""

    def __init__(self, folder: RunFolder, total_steps: int, *, active: bool) -> None:
        self.folder, self.total_steps, self.active = folder, total_steps, active
        self.listeners: list[Callable[[dict[str, Any]], None]] = []
        self._recent: deque[tuple[float, float]] = deque(maxlen=20)
        self._bar: Progress | None = None

    @contextmanager
    def progress(self) -> Iterator[None]:
        if not (self.active and console.is_terminal):
            yield
            return
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=console) as self._bar:
            self._bar.add_task("starting", total=self.total_steps)
            yield
        self._bar = None

    def step(self, step: int, values: Mapping[str, float]) -> None:
        """`values` has at least `rows`, `loss`, `grad_norm`, `lr`, `seconds` and `tokens`."""
        if not self.active:
            return
        self._write(step, values)
        self._recent.append((values["tokens"], values["seconds"]))
        tokens, seconds = (sum(column) for column in zip(*self._recent, strict=True))
        left = timedelta(seconds=round(seconds / len(self._recent) * (self.total_steps - step)))
        reward = f"  reward {values['reward']:.3f}" if "reward" in values else ""
        status = f"loss {values['loss']:.4f}{reward}  {tokens / seconds:,.0f} tokens/s  {left} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step, description=status)
        shown = not self._bar and (
            step in (1, self.total_steps) or step % math.ceil(self.total_steps / PLAIN_LINES) == 0
        )
        log.log(logging.INFO if shown else logging.DEBUG, "step %d/%d  %s", step, self.total_steps, status)

    def evaluation(self, step: int, values: Mapping[str, float]) -> None:
        if self.active:
            self._write(step, {f"eval/{name}": value for name, value in values.items()})
            headline = "reward" if "reward" in values else "loss"
            log.info("Held-out %s at step %d: %.4f", headline, step, values.get(headline, math.nan))

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        # JSON has no NaN.
        line = {"step": step, **{name: value if math.isfinite(value) else None for name, value in values.items()}}
        self.folder.append_metrics(line)
        for listener in self.listeners:
            listener(line)


def show_result(folder: RunFolder, result: dict[str, Any]) -> None:
    if result["eval"]:
        table = Table("held-out", "before", "after", box=None)
        for column in table.columns[1:]:
            column.justify = "right"
        for name, after in result["eval"].items():
            cells = ("" if value is None else f"{value:.4f}" for value in (result["eval_before"].get(name), after))
            table.add_row(printable(name.removeprefix("eval/")), *cells)
        console.print(table)
    log.info("Trained %d steps in %.0f s. The model is in %s", result["steps"], result["train_seconds"], folder.final)
