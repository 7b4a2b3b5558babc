"""Keeps processes in step while each forward pass of a sharded model is a collective operation."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

Gather = Callable[[Any], list[Any]]


class State(IntEnum):
    """What a process is about to do. The highest state among the processes decides for all."""

    DONE = 0
    WAITING = 1
    COMPUTING = 2


def gather_locally(value: Any) -> list[Any]:
    """Return `[value]`, which is the result of an all-gather over a single process."""
    return [value]


@dataclass(frozen=True)
class Lockstep:
    """Makes a process that has nothing to compute run a dummy pass whenever another runs a real one."""

    gather: Gather
    dummy_pass: Callable[[], object]  # a forward pass whose result nobody reads

    def before_pass(self) -> None:
        """Tell the other processes that this one is about to run a forward pass."""
        self.gather(State.COMPUTING)

    def join_pass(self) -> bool:
        """Run a dummy pass if another process is about to run a real one, and return whether it did."""
        return self._exchange(State.WAITING) is State.COMPUTING

    def _exchange(self, state: State) -> State:
        """Share this process's state, run a dummy pass if any process computes, and return the highest state."""
        busiest: State = max(self.gather(state))
        if busiest is State.COMPUTING:
            self.dummy_pass()
        return busiest

    def finish(self) -> None:
        """Run dummy passes alongside the other processes until all of them are done."""
        while self._exchange(State.DONE) is not State.DONE:
            pass
