"""Turns SIGTERM, SIGINT and SLURM's warning into a stop: at once, or after the step when there is work to save."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# Wrappers such as `timeout` deliver one Ctrl-C twice.
ECHO_SECONDS = 1.0
NOTICE = b"\nSaving after this step, then stopping. Press Ctrl-C again to stop without saving.\n"


class Stop(threading.local):
    """Keeps the signals that ask a run to stop, and decides whether they interrupt it.

    Python handles signals in the main thread, so a run in any other thread never sees one.
    """

    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self.deferred = False  # True: a signal is only noted. False: it raises KeyboardInterrupt.
        self._listening = False
        self._first_interrupt: float | None = None

    @contextmanager
    def listening(self, afterwards: signal.Handlers | None = None) -> Iterator[None]:
        """Install the signal handlers for the block, which may be nested. Outside the main thread, do nothing.

        The outermost block forgets what was received, and restores the earlier handlers or installs `afterwards`.
        """
        if self._listening or threading.current_thread() is not threading.main_thread():
            with self._deferring(self.deferred):
                yield
            return

        self.received = []
        self.deferred = False
        self._first_interrupt = None
        self._listening = True
        before = {number: signal.signal(number, self._handle) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, afterwards or handler or signal.SIG_DFL)
            self.received = []
            self.deferred = False
            self._listening = False

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal raise KeyboardInterrupt in the block, or on entry if one has already been received.

        This is for long work that has nothing to save.
        """
        with self._deferring(False):
            if self.received:
                raise KeyboardInterrupt
            yield

    @contextmanager
    def uninterruptible(self) -> Iterator[None]:
        """Record signals in `received` without interrupting the block, which must poll it. A second Ctrl-C does."""
        with self._deferring(True):
            yield

    @contextmanager
    def _deferring(self, deferred: bool) -> Iterator[None]:
        """Set `deferred` for the length of the block."""
        before = self.deferred
        self.deferred = deferred
        try:
            yield
        finally:
            self.deferred = before

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """Note a signal. Raise KeyboardInterrupt for the first unless it is deferred, and for a second Ctrl-C."""
        is_first = not self.received
        self.received.append(signal.Signals(number))
        if number == signal.SIGINT:
            if self._first_interrupt is None:
                self._first_interrupt = time.monotonic()
            if time.monotonic() - self._first_interrupt > ECHO_SECONDS:
                raise KeyboardInterrupt
        if is_first and not self.deferred:
            raise KeyboardInterrupt
        if is_first and number == signal.SIGINT:
            with suppress(OSError):
                os.write(2, NOTICE)  # print and logging are not reentrant


stop = Stop()
