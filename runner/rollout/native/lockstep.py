"""Keeps processes in step while each forward pass of a sharded model is a collective operation."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

Gather = Callable[[Any], list[Any]]


class State(IntEnum):
    DONE = 0
    WAITING = 1
    COMPUTING = 2


def alone(value: Any) -> list[Any]:
    return [value]


@dataclass(frozen=True)
class Lockstep:
    gather: Gather
    filler: Callable[[], object]  # a forward pass whose result nobody reads

    def before_pass(self) -> None:
        self.gather(State.COMPUTING)

    def keep_up(self) -> bool:
        """For a process that waits: joins the pass that another is about to make. Returns whether there was one."""
        return self._join(State.WAITING) is State.COMPUTING

    def _join(self, own: State) -> State:
        busiest: State = max(self.gather(own))
        if busiest is State.COMPUTING:
            self.filler()
        return busiest

    def finish(self) -> None:
        while self._join(State.DONE) is not State.DONE:
            pass
