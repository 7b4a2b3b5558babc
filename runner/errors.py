"""The errors that users see as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class Refusal(Exception):
    """The config, data or hardware cannot work. The message gives cause and fix; the exit status is 2."""


class RunFailed(Exception):
    """A run started and could not finish. The exit status is 1."""


class RunInterrupted(RunFailed):
    """A run was asked to stop, and repeating its command continues it."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence with the nearest spelling and a leading space, or nothing when none is near."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
