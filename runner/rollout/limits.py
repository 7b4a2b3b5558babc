"""Keeps a rollout from hanging: time limits on the user's code, and a way out once the run is asked to stop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from runner.core.errors import RunFailed, RunInterrupted
from runner.core.signals import stop

T = TypeVar("T")

GRACE_SECONDS = 5.0  # for work that is nearly done when a signal comes
POLL_SECONDS = 0.1
# Not SIGALRM, which rewards use for limits of their own.
WAKE = signal.SIGVTALRM


class RolloutFailed(RunFailed):
    """Every process has given up a rollout. The weights are those of the last finished step, and can be saved."""


class RolloutInterrupted(RolloutFailed, RunInterrupted):
    def __init__(self, message: str = "The run was stopped during a rollout.") -> None:
        super().__init__(message)


class Overdue(BaseException):
    """Not an Exception, so that the user's `except Exception` lets it through."""


class StopRequested:
    """Tells whether the run was asked to stop more than the grace ago. Make it in the run's thread; ask it in any."""

    def __init__(self) -> None:
        self._received, self._deadline = stop.received, math.inf

    def __call__(self) -> bool:
        if self._received:
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
        return time.monotonic() >= self._deadline


def settle(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, one that never returns does not keep the process alive."""
    future: Future[T] = Future()
    threading.Thread(target=settle, args=(future, function), daemon=True).start()
    return future


def call_all(functions: Sequence[Callable[[], T]]) -> list[T]:
    """Run the functions at the same time, and return their results. Each must have a time limit of its own."""
    futures = [in_thread(function) for function in functions]
    return [future.result() for future in futures]


def result_unless(future: Future[T], is_overdue: Callable[[], bool]) -> T:
    while not wait([future], POLL_SECONDS).done:
        if is_overdue():
            raise Overdue
    return future.result()


def call_within(seconds: float | None, function: Callable[[], T], what: str, key: str) -> T:
    """Gives `function` up after `seconds`, or when the run is asked to stop. `key` is the limit's in the config."""
    deadline, stopping = time.monotonic() + (seconds or math.inf), StopRequested()

    def is_overdue() -> bool:
        return stopping() or time.monotonic() > deadline

    try:
        if threading.current_thread() is threading.main_thread():
            return _interruptible(function, is_overdue)
        return result_unless(in_thread(function), is_overdue)
    except Overdue:
        if stopping():
            raise RolloutInterrupted(f"{what} had not returned when the run was stopped.") from None
        raise RolloutFailed(f"{what} did not return within {seconds:g} s. Mend it, or raise {key}.") from None


def _interruptible(function: Callable[[], T], is_overdue: Callable[[], bool]) -> T:
    """Runs `function` in the main thread, where it may use signals, and breaks into it with one.

    A thread sends that to code which waits. A timer of CPU time sends it to code which holds the interpreter's lock,
    as a runaway regular expression does.
    """
    done, fired, main = threading.Event(), [], threading.get_ident()

    def on_signal(*_: Any) -> None:
        if not done.is_set() and is_overdue():
            fired.append(True)
            raise Overdue

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            if is_overdue():
                signal.pthread_kill(main, WAKE)

    watcher, before = threading.Thread(target=watch, daemon=True), signal.signal(WAKE, on_signal)
    watcher.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
    try:
        result = function()
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        # A late signal would end the process under the default handler.
        signal.signal(WAKE, before or signal.SIG_IGN)
    if fired:  # a bare `except` swallowed it, so the result is not the function's own
        raise Overdue
    return result
