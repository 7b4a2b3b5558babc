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
WAKE_SIGNAL = signal.SIGVTALRM


class RolloutFailed(RunFailed):
    """A rollout failed on every process. The weights are those of the last finished step, and can be saved."""


class RolloutInterrupted(RolloutFailed, RunInterrupted):
    """The rollout was given up because the run was asked to stop."""

    def __init__(self, message: str = "The run was stopped during a rollout.") -> None:
        super().__init__(message)


class CallAbandoned(BaseException):
    """Raised to end a call that ran past its time limit, or past a request to stop.

    It is not an Exception, so that the user's `except Exception` lets it through.
    """


class StopRequested:
    """Tells whether the run was asked to stop more than `GRACE_SECONDS` ago.

    Create it in the run's thread. It may be called in any.
    """

    def __init__(self) -> None:
        self._received = stop.received
        self._deadline = math.inf

    def __call__(self) -> bool:
        """True once the grace period is over. It starts at the first call that sees the request."""
        if self._received:
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
        return time.monotonic() >= self._deadline


def run_into_future(future: Future[T], function: Callable[[], T]) -> None:
    """Call the function, and put its result or its exception into the future."""
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def start_in_thread(function: Callable[[], T]) -> Future[T]:
    """Start the function in a daemon thread, and return its future.

    Unlike an executor's thread, one that never returns does not keep the process alive.
    """
    future: Future[T] = Future()
    threading.Thread(target=run_into_future, args=(future, function), daemon=True).start()
    return future


def call_concurrently(functions: Sequence[Callable[[], T]]) -> list[T]:
    """Run the functions at the same time, and return their results. Each must have a time limit of its own."""
    futures = [start_in_thread(function) for function in functions]
    return [future.result() for future in futures]


def wait_for_result(future: Future[T], is_overdue: Callable[[], bool]) -> T:
    """Return the future's result, or raise CallAbandoned once `is_overdue()` is true."""
    while not wait([future], POLL_SECONDS).done:
        if is_overdue():
            raise CallAbandoned
    return future.result()


def call_with_timeout(seconds: float | None, function: Callable[[], T], what: str, key: str) -> T:
    """Return the function's result, or fail the rollout after `seconds` or when the run is asked to stop.

    For the message, `what` names the function and `key` is the config key of its limit.
    """
    deadline = time.monotonic() + (seconds or math.inf)
    stopping = StopRequested()

    def is_overdue() -> bool:
        """True if the call is to be abandoned."""
        return stopping() or time.monotonic() > deadline

    try:
        if threading.current_thread() is threading.main_thread():
            return _call_interruptibly(function, is_overdue)
        return wait_for_result(start_in_thread(function), is_overdue)
    except CallAbandoned:
        if stopping():
            raise RolloutInterrupted(f"{what} had not returned when the run was stopped.") from None
        raise RolloutFailed(f"{what} did not return within {seconds:g} s. Mend it, or raise {key}.") from None


def _call_interruptibly(function: Callable[[], T], is_overdue: Callable[[], bool]) -> T:
    """Call `function` in the main thread, where it may use signals, and raise CallAbandoned in it when overdue.

    The interruption is a signal. A watcher thread sends it to code that is blocked, and a CPU timer sends it to code
    that holds the GIL, as a runaway regular expression does.
    """
    done = threading.Event()
    main_thread = threading.get_ident()
    was_interrupted = False

    def on_signal(*_: Any) -> None:
        """Raise inside the function if it is overdue."""
        nonlocal was_interrupted
        if not done.is_set() and is_overdue():
            was_interrupted = True
            raise CallAbandoned

    def watch() -> None:
        """Signal the main thread for as long as the function is overdue."""
        while not done.wait(POLL_SECONDS):
            if is_overdue():
                signal.pthread_kill(main_thread, WAKE_SIGNAL)

    watcher = threading.Thread(target=watch, daemon=True)
    previous_handler = signal.signal(WAKE_SIGNAL, on_signal)
    watcher.start()
    signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
    try:
        result = function()
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        watcher.join()
        # A late signal would end the process under the default handler.
        signal.signal(WAKE_SIGNAL, previous_handler or signal.SIG_IGN)
    if was_interrupted:  # a bare `except` swallowed it, so the result is not the function's own
        raise CallAbandoned
    return result
