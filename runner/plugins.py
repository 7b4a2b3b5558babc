"""Users' classes that extend a run."""

from pathlib import Path
from typing import Any

from runner.config.schema import RunConfig


class Hooks:
    """Calls each of a run's plugins in turn. Both engines use it."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    def model_loaded(self, model: Any) -> None:
        """On every process, with the base model before its adapter; also for a frozen reference copy."""

    def step_finished(self, line: dict[str, Any]) -> None:
        """On the first process, with each line of metrics.jsonl."""

    def saved(self, path: Path) -> None:
        """On the first process, once a checkpoint or final/ is whole."""

    def training_finished(self, result: dict[str, Any]) -> None:
        """On the first process."""
