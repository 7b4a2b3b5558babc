"""Sends a run's metrics to wandb."""

from collections.abc import Iterator
from contextlib import contextmanager

from runner.config.schema import RunConfig
from runner.runs.recorder import Recorder


@contextmanager
def tracking(config: RunConfig, recorder: Recorder) -> Iterator[None]:
    yield
