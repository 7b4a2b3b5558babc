"""Reads from a run's metrics which evaluation was its best, whether it should go on, and what result.json says."""

from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from runner.core.installation import DISTRIBUTION
from runner.runs.folder import RunFolder
from runner.specs.training import StoppingSpec

LIBRARIES = (DISTRIBUTION, "torch", "transformers", "peft", "trl", "bitsandbytes", "accelerate", "datasets")


def evaluation_score(line: dict[str, Any]) -> float | None:
    """Return an evaluation's score, higher being better: its reward, or else its negated loss, or else None."""
    if "eval/reward" in line:
        return line["eval/reward"]
    if line.get("eval/loss") is None:
        return None
    return -line["eval/loss"]


class History:
    """Tracks the best evaluation and the conditions for stopping early.

    It depends on metrics.jsonl alone, so a resumed run decides as an uninterrupted one does.
    """

    def __init__(self, stopping: StoppingSpec, lines: Iterable[dict[str, Any]] = ()) -> None:
        self.stopping = stopping
        self.best_step: int | None = None  # the evaluation before training does not compete
        self.evaluated_step: int | None = None
        self._best_value = 0.0
        self._evaluations_since_best = 0
        self._steps_above_max_loss = 0  # in a row
        for line in lines:
            self.add(line)

    def add(self, line: dict[str, Any]) -> None:
        """Update the state with the next line of metrics.jsonl, which is a training step's or an evaluation's."""
        if "loss" in line:
            max_loss = self.stopping.max_loss
            if max_loss is not None and (line["loss"] or 0) > max_loss:
                self._steps_above_max_loss += 1
            else:
                self._steps_above_max_loss = 0
            return

        self.evaluated_step = line["step"]
        if line["step"] > 0:
            value = evaluation_score(line)
            self._evaluations_since_best += 1
            if value is not None and (self.best_step is None or value > self._best_value):
                self.best_step = line["step"]
                self._best_value = value
                self._evaluations_since_best = 0

    @property
    def kept_step(self) -> int | None:
        """Return the step whose weights final/ gets, or None if they are simply the last step's."""
        if self.stopping.keep_best:
            return self.best_step
        return None

    @property
    def is_out_of_patience(self) -> bool:
        """True if `patience` evaluations in a row have brought no new best."""
        return self.stopping.patience is not None and self._evaluations_since_best >= self.stopping.patience

    @property
    def loss_diverged(self) -> bool:
        """True if the loss has been above `max_loss` for `max_loss_patience` steps in a row."""
        return self._steps_above_max_loss >= self.stopping.max_loss_patience


def summarize(
    folder: RunFolder, status: str, *, stopping: StoppingSpec, world_size: int, **details: Any
) -> dict[str, Any]:
    """Return the contents of result.json. They come from metrics.jsonl, so they hold for a resumed or killed run."""
    lines = folder.read_metrics()
    steps = [line for line in lines if "loss" in line]
    kept = History(stopping, lines).kept_step
    evaluations = {line.pop("step"): line for line in lines if "loss" not in line}
    before = evaluations.pop(0, {})
    after = {}
    if evaluations:
        after = evaluations[kept or max(evaluations)]
    last_step = 0
    if steps:
        last_step = steps[-1]["step"]

    result: dict[str, Any] = {
        "status": status,
        "steps": last_step,
        "world_size": world_size,
        "train_seconds": sum(line["seconds"] + line.get("precompute_seconds", 0) for line in steps),
        "peak_memory_mib": None,
        "eval": after,
    }
    if kept:
        result["best_step"] = kept
    result["eval_before"] = before
    return result | details | {"versions": {name: installed_version(name) for name in LIBRARIES}}


def installed_version(name: str) -> str | None:
    """Return a package's version, or None if it is not installed, as when Espalier runs from a bare checkout."""
    try:
        return version(name)
    except PackageNotFoundError:
        return None
