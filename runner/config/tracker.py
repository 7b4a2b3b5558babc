"""What a tracker is, for the built-in ones and for plugins'."""

from pathlib import Path
from typing import Any


class Tracker:
    """Takes a run's metrics elsewhere, on its first process. One that raises is dropped, and training goes on."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def start(self, settings: dict[str, Any], folder: Path) -> None:
        """Before the model loads, also when a run resumes. `settings` is the config, without credentials."""

    def log(self, line: dict[str, Any]) -> None:
        """A line of metrics.jsonl: `step`, and its finite values. After a crash, steps may come a second time."""

    def finish(self, succeeded: bool) -> None:
        """When the run ends, however it does."""
