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

PLAIN_LINES = 100  # about how many steps are shown where there is no progress bar


class Recorder:
    """Writes metrics to metrics.jsonl and the terminal. Every process may call it; only the `active` one writes."""

    def __init__(self, folder: RunFolder, total_steps: int, *, active: bool) -> None:
        self.folder = folder
        self.total_steps = total_steps
        self.active = active
        self.listeners: list[Callable[[dict[str, Any]], None]] = []
        self._recent: deque[tuple[float, float]] = deque(maxlen=20)  # the tokens and seconds of the last steps
        self._bar: Progress | None = None

    @contextmanager
    def progress(self) -> Iterator[None]:
        """Show a progress bar for the duration of the block, if the output is a terminal."""
        if not (self.active and console.is_terminal):
            yield
            return
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=console) as self._bar:
            self._bar.add_task("starting", total=self.total_steps)
            yield
        self._bar = None

    def step(self, step: int, values: Mapping[str, float]) -> None:
        """Record a training step. `values` has at least `rows`, `loss`, `grad_norm`, `lr`, `seconds` and `tokens`."""
        if not self.active:
            return
        self._write(step, values)

        self._recent.append((values["tokens"], values["seconds"]))
        tokens, seconds = (sum(column) for column in zip(*self._recent, strict=True))
        left = timedelta(seconds=round(seconds / len(self._recent) * (self.total_steps - step)))
        status = f"loss {values['loss']:.4f}"
        if "reward" in values:
            status += f"  reward {values['reward']:.3f}"
        status += f"  {tokens / seconds:,.0f} tokens/s  {left} left"

        level = logging.DEBUG
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step, description=status)
        elif step in (1, self.total_steps) or step % math.ceil(self.total_steps / PLAIN_LINES) == 0:
            level = logging.INFO
        log.log(level, "step %d/%d  %s", step, self.total_steps, status)

    def evaluation(self, step: int, values: Mapping[str, float]) -> None:
        """Record an evaluation, with `eval/` before each name."""
        if self.active:
            self._write(step, {f"eval/{name}": value for name, value in values.items()})
            headline = "reward" if "reward" in values else "loss"
            log.info("Held-out %s at step %d: %.4f", headline, step, values.get(headline, math.nan))

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        """Append a line to metrics.jsonl, and hand it to the listeners."""
        line: dict[str, Any] = {"step": step}
        for name, value in values.items():
            line[name] = value if math.isfinite(value) else None  # JSON has no NaN
        self.folder.append_metrics(line)
        for listener in self.listeners:
            listener(line)


def show_result(folder: RunFolder, result: dict[str, Any]) -> None:
    """Print the held-out metrics before and after training, and where the model is."""
    if result["eval"]:
        table = Table("held-out", "before", "after", box=None)
        for column in table.columns[1:]:
            column.justify = "right"
        for name, after in result["eval"].items():
            before = result["eval_before"].get(name)
            table.add_row(printable(name.removeprefix("eval/")), _format_cell(before), _format_cell(after))
        console.print(table)
    log.info("Trained %d steps in %.0f s. The model is in %s", result["steps"], result["train_seconds"], folder.final)


def _format_cell(value: float | None) -> str:
    """Return a metric with four decimals, or nothing for a missing one."""
    if value is None:
        return ""
    return f"{value:.4f}"
