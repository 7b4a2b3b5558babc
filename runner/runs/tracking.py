"""Sends a run's metrics to its trackers. Whatever goes wrong there, training goes on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from runner.config.credentials import without_secrets
from runner.config.plugins import Plugins, Tracker
from runner.runs.recorder import Recorder
from runner.runs.wandb_tracker import Wandb, cause_of
from runner.specs.outputs import TrackingSpec

log = logging.getLogger(__name__)


class TensorBoard(Tracker):
    """The tracker that writes events to the run folder's tensorboard/."""

    def start(self, settings: dict[str, Any], folder: Path) -> None:
        self._settings = settings
        self._folder = folder / "tensorboard"
        self._writer: Any = None

    def log(self, line: dict[str, Any]) -> None:
        step = line["step"]
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # It hides what an attempt that crashed wrote for the steps that are now trained again.
            self._writer = SummaryWriter(str(self._folder), purge_step=step, flush_secs=10)
            lines = yaml.safe_dump(self._settings, sort_keys=False, allow_unicode=True).splitlines()
            self._writer.add_text("config", "\n".join(f"    {text}" for text in lines), step)
        for name in line.keys() - {"step"}:
            tag = name
            if not name.startswith("eval/"):
                tag = f"train/{name}"
            self._writer.add_scalar(tag, line[name], step)

    def finish(self, succeeded: bool) -> None:
        if self._writer is not None:
            self._writer.close()


@contextmanager
def tracking(spec: TrackingSpec, settings: dict[str, Any], recorder: Recorder, plugins: Plugins) -> Iterator[None]:
    """Send each line that `recorder` writes to the trackers. `settings` is the run's config as plain data."""
    settings = without_secrets(settings)
    trackers = []
    if recorder.active:
        trackers = [*_built_in_trackers(spec), *plugins.trackers()]
    started = [tracker for tracker in trackers if _try_hook(tracker, "start", settings, recorder.folder.path)]
    working = list(started)

    def send(line: dict[str, Any]) -> None:
        """Log the line's finite values, and drop each tracker that fails at it."""
        finite = {name: value for name, value in line.items() if value is not None}
        working[:] = [tracker for tracker in working if _try_hook(tracker, "log", dict(finite))]

    recorder.listeners.append(send)
    succeeded = False
    try:
        yield
        succeeded = True
    finally:
        recorder.listeners.remove(send)
        for tracker in started:
            _try_hook(tracker, "finish", succeeded)


def _built_in_trackers(spec: TrackingSpec) -> list[Tracker]:
    """Return the built-in trackers that the run turns on."""
    trackers: list[Tracker] = []
    if spec.wandb is not None:
        trackers.append(Wandb(spec.wandb))
    if spec.tensorboard:
        trackers.append(TensorBoard())
    return trackers


def _try_hook(tracker: Tracker, hook: str, *arguments: Any) -> bool:
    """Call a tracker's hook, and return whether it succeeded. A failure is only a warning."""
    try:
        getattr(tracker, hook)(*arguments)
    # A service's errors share no base class with those of its client and its transport.
    except Exception as error:
        log.warning(
            "%s failed (%s). Training does not need it, and metrics.jsonl has every step.",
            tracker.name,
            cause_of(error),
        )
        return False
    return True
