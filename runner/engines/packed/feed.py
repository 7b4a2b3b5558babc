"""Where each step's rows come from."""

import gc
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from runner.engines.job import Job
from runner.engines.packed.plan import Planner, StepPlan
from runner.engines.packed.reference import Reference
from runner.engines.packed.step import Stepper
from runner.group import Group
from runner.methods.base import Row

log = logging.getLogger(__name__)

T = TypeVar("T")


class Feed(Protocol):
    def steps(self, done: int, state: Any = None) -> Iterator[tuple[StepPlan, dict[str, float]]]:
        """The plans after step `done`, ready to train on, each with metrics of the work that went into it."""

    def evaluate(self, stepper: Stepper) -> dict[str, float]: ...

    def state(self) -> Any:
        """JSON, equal on every process, that `steps` needs in order to continue after the last step taken."""


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Prepares the next item in a thread while the caller works on this one."""
    end: Any = object()
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, end)
        while (item := coming.result()) is not end:
            coming = pool.submit(next, items, end)
            yield item


def eval_batches(job: Job) -> Iterator[list[Group]]:
    rows, size = job.data.eval, job.config.train.batch_size
    for start in range(0, len(rows), size):
        yield [rows[index] for index in range(start, min(start + size, len(rows)))]


class DataFeed:
    """Rows whose completions are in the data."""

    def __init__(self, job: Job, planner: Planner, reference: Reference | None) -> None:
        self.job, self.planner, self.reference = job, planner, reference

    def steps(self, done: int, state: Any = None) -> Iterator[tuple[StepPlan, dict[str, float]]]:
        plans = (self.planner.plan(self._rows(groups), training=True) for groups in self._batches(done))
        for plan in one_ahead(plans):
            metrics: dict[str, float] = (
                {"reference_tokens": self._attach_reference(plan.rows)} if self.reference else {}
            )
            yield plan, metrics

    def evaluate(self, stepper: Stepper) -> dict[str, float]:
        def plans() -> Iterator[StepPlan]:
            for groups in eval_batches(self.job):
                plan = self.planner.plan(self._rows(groups), training=False)
                self._attach_reference(plan.rows)
                yield plan

        return stepper.evaluate(plans())

    def state(self) -> None:
        return None

    def precompute(self, done: int) -> dict[str, float]:
        """Fill the cache for the rest of the run, then free the reference's weights."""
        assert self.reference is not None
        log.info("Scoring the reference for the whole run.")
        started, tokens = time.perf_counter(), 0
        for groups in self._batches(done):
            tokens += self._attach_reference(self.planner.share(self._rows(groups)))
        seconds = time.perf_counter() - started
        for groups in eval_batches(self.job):
            self._attach_reference(self.planner.share(self._rows(groups)))
        self.reference.release()
        gc.collect()
        return {"precompute_seconds": seconds, "precompute_tokens": tokens}

    def _batches(self, done: int) -> Iterator[list[Group]]:
        return itertools.islice(self.job.data.batches(done), self.job.total_steps - done)

    def _rows(self, groups: Sequence[Group]) -> list[Row]:
        return self.job.config.rl_method.rows(groups, self.job.config.data.max_length)

    def _attach_reference(self, rows: Sequence[Row]) -> int:
        return sum(self.job.world.gather_shares(self.reference.attach_totals(rows))) if self.reference else 0
