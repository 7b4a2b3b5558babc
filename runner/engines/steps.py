"""How many steps a run has, and which rows each gets. Both engines and the memory estimate count by it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from runner.core.group import Group
from runner.specs.training import CadenceSpec, StepsSpec

if TYPE_CHECKING:
    from runner.data.base import PreparedData


def count_steps(steps: StepsSpec, data: "PreparedData") -> int:
    """Return the number of optimizer steps in the whole run."""
    if steps.max_steps is not None:
        return steps.max_steps
    assert data.steps_per_epoch is not None, "a rule refuses a stream without max_steps"
    return math.ceil(round(steps.epochs * data.steps_per_epoch, 6)) * steps.updates_per_batch


def eval_batches(data: "PreparedData", size: int) -> Iterator[list[Group]]:
    """Yield the held-out rows in order, `size` at a time."""
    rows = data.eval
    for start in range(0, len(rows), size):
        yield [rows[index] for index in range(start, min(start + size, len(rows)))]


@dataclass(frozen=True)
class Cadence:
    """The steps after which an evaluation or a checkpoint is due. Ask with `step in cadence`."""

    interval: Fraction  # in steps; 0: never

    @classmethod
    def from_spec(cls, cadence: CadenceSpec, steps: StepsSpec, data: "PreparedData") -> "Cadence":
        """Convert a `CadenceSpec`, given per epoch, in steps or as a fraction of the run, to an interval in steps."""
        if cadence.per_epoch:
            assert data.steps_per_epoch is not None, "a rule refuses it on a stream"
            return cls(Fraction(data.steps_per_epoch * steps.updates_per_batch, cadence.per_epoch))
        interval = Fraction(cadence.every).limit_denominator(10**6)
        if cadence.every < 1:
            interval *= count_steps(steps, data)
        return cls(interval)

    def __contains__(self, step: int) -> bool:
        """True if a multiple of the interval falls within this step."""
        return self.interval > 0 and step // self.interval > (step - 1) // self.interval
