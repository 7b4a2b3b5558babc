"""What a run's metrics so far say of it: its best evaluation, and whether it should go on."""

from collections.abc import Iterable
from typing import Any

from runner.specs.training import StoppingSpec


def headline(line: dict[str, Any]) -> float | None:
    """The number by which evaluations are ranked, higher being better: the reward, or else the negated loss."""
    if "eval/reward" in line:
        return line["eval/reward"]
    return None if line.get("eval/loss") is None else -line["eval/loss"]


class History:
    """A function of metrics.jsonl alone, so a resumed run decides as an uninterrupted one."""

    def __init__(self, stopping: StoppingSpec, lines: Iterable[dict[str, Any]] = ()) -> None:
        self.stopping = stopping
        self.best_step: int | None = None  # the evaluation before training does not compete
        self.evaluated_step: int | None = None
        self._best = 0.0
        self._since_best = self._above_max_loss = 0
        for line in lines:
            self.add(line)

    def add(self, line: dict[str, Any]) -> None:
        if "loss" in line:
            is_above = self.stopping.max_loss is not None and (line["loss"] or 0) > self.stopping.max_loss
            self._above_max_loss = self._above_max_loss + 1 if is_above else 0
            return
        self.evaluated_step = line["step"]
        if line["step"] > 0:
            value = headline(line)
            self._since_best += 1
            if value is not None and (self.best_step is None or value > self._best):
                self.best_step, self._best, self._since_best = line["step"], value, 0

    @property
    def kept_step(self) -> int | None:
        """The step whose weights final/ gets, if that need not be the last."""
        return self.best_step if self.stopping.keep_best else None

    @property
    def is_out_of_patience(self) -> bool:
        return self.stopping.patience is not None and self._since_best >= self.stopping.patience

    @property
    def loss_ran_away(self) -> bool:
        return self._above_max_loss >= self.stopping.max_loss_patience
