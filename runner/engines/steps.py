"""How many steps a run has, and which rows each gets. Both engines and the memory estimate count by it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from runner.config.schema import RunConfig
from runner.core.group import Group
from runner.data.base import PreparedData


def count_steps(config: RunConfig, data: PreparedData) -> int:
    if config.train.max_steps is not None:
        return config.train.max_steps
    assert data.steps_per_epoch is not None, "a rule refuses a stream without max_steps"
    return math.ceil(round(config.train.epochs * data.steps_per_epoch, 6)) * config.rl_method.updates_per_batch


def rows_per_process(config: RunConfig) -> int:
    """Of a full step, rounded up. For a method that samples, these are prompts."""
    return -(-config.train.batch_size // config.hardware.data_parallel_size)


def eval_batches(config: RunConfig, data: PreparedData) -> Iterator[list[Group]]:
    rows, size = data.eval, config.train.batch_size
    for start in range(0, len(rows), size):
        yield [rows[index] for index in range(start, min(start + size, len(rows)))]


@dataclass(frozen=True)
class Cadence:
    """After which steps something recurs."""

    interval: Fraction  # in steps; 0: never

    @classmethod
    def of(cls, every: float, per_epoch: int | None, config: RunConfig, data: PreparedData) -> "Cadence":
        """`every` is a number of steps, or a fraction of the run. `per_epoch` wins over it."""
        if per_epoch:
            assert data.steps_per_epoch is not None, "a rule refuses it on a stream"
            return cls(Fraction(data.steps_per_epoch * config.rl_method.updates_per_batch, per_epoch))
        return cls(Fraction(every).limit_denominator(10**6) * (count_steps(config, data) if every < 1 else 1))

    def __contains__(self, step: int) -> bool:
        return self.interval > 0 and step // self.interval > (step - 1) // self.interval
