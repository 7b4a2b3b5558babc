"""When to try a request again: after a pause that grows, that all threads share, and that the server may set."""

import math
import random
import threading
import time
from contextlib import suppress
from email.message import Message
from email.utils import parsedate_to_datetime

# Not the global generator, which a run seeds alike in every process.
_random = random.SystemRandom()


def with_jitter(seconds: float) -> float:
    """Return up to half as long again, so that clients which failed together do not return together."""
    return seconds * _random.uniform(1, 1.5)


def asked_pause(headers: Message) -> float | None:
    """Return the seconds asked for in `Retry-After`, which is a number or a date, or in `retry-after-ms`."""
    for name, unit in (("retry-after-ms", 0.001), ("Retry-After", 1.0)):
        with suppress(ValueError):
            if math.isfinite(seconds := float(headers.get(name, "")) * unit):
                return max(seconds, 0.0)
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(headers.get("Retry-After", "")).timestamp() - time.time(), 0.0)
    return None


class SharedBackoff:
    """Holds back every thread of a client once one of them meets a rate limit."""

    def __init__(self, first_pause: float, longest_pause: float, patience: float) -> None:
        """`patience` is for how many seconds the server may refuse every request."""
        self._first_pause, self._longest_pause, self._patience = first_pause, longest_pause, patience
        self._lock = threading.Lock()
        self._pause = self._resume_at = 0.0
        self._limited_since: float | None = None

    def wait(self, given_up: threading.Event) -> None:
        """Return when the pause is over, at a slightly different time in each thread, or when `given_up` is set."""
        while (left := self._resume_at - time.monotonic()) > 0:
            spread = with_jitter(self._pause) - self._pause
            if given_up.wait(left + spread):
                return

    def note_reply(self) -> None:
        with self._lock:
            self._limited_since = None

    def note_rate_limit(self, asked: float | None) -> bool:
        """Start or extend the pause. Return False if the patience would be over before the server takes requests."""
        with self._lock:
            now = time.monotonic()
            # Requests that were already under way are refused during the pause, and do not lengthen it.
            if now >= self._resume_at:
                is_first = self._limited_since is None
                self._pause = self._first_pause if is_first else min(2 * self._pause, self._longest_pause)
            if self._limited_since is None:
                self._limited_since = now
            left = self._limited_since + self._patience - now
            if left <= 0 or (asked or 0) > left:
                return False
            self._pause = min(self._pause, left)
            own = self._pause if now >= self._resume_at else 0
            self._resume_at = max(self._resume_at, now + max(own, asked or 0))
            return True
