"""The errors that users see as a message without a traceback, and helpers that word those messages."""

import difflib
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


class Refusal(Exception):
    """The config, data or hardware cannot work. The message gives cause and fix; the exit status is 2."""


class RunFailed(Exception):
    """A run started and could not finish. The exit status is 1."""


class RunInterrupted(RunFailed):
    """A run was asked to stop, and repeating its command continues it."""


class RowError(Exception):
    """One row of data is malformed. The message gives cause and fix; whoever catches it adds the place."""


class ReadError(Exception):
    """A file cannot be read past this line, so skipping a row does not help."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def nearest(word: str, known: Iterable[str], *, cutoff: float = 0.65) -> str | None:
    """Return the known word that is spelled most like this one, whatever the case, or None if none is near."""
    by_lower_case = {option.lower(): option for option in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    if not matches:
        return None
    return by_lower_case[matches[0]]


def did_you_mean(word: str, known: Iterable[str], *, prefix: str = "") -> str:
    """Return a sentence with the nearest spelling and a leading space, or an empty string if none is near."""
    near = nearest(word, known)
    if not near:
        return ""
    return f" Did you mean {prefix}{near}?"


def program() -> str:
    """Return the program's name as the user typed it, which is the one that is known to work in their shell."""
    if Path(sys.argv[0]).stem == "espalier":
        return "espalier"
    return "python -m runner"


def command(*words: object) -> str:
    """Return the program's name followed by these arguments, shell-quoted, for a message to suggest."""
    return f"{program()} {shlex.join(map(str, words))}"


def excerpt(value: Any, width: int = 60) -> str:
    """Return a value's repr, truncated to `width` characters, for quoting in a message."""
    if isinstance(value, str):
        value = value[:width]
    text = repr(value)
    if len(text) <= width:
        return text
    return text[: width - 3] + "..."


def escaped(text: str) -> str:
    """Return the text on one line, with line breaks and all unprintable characters backslash-escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 row" or "1,200 rows"."""
    if count == 1:
        return f"{count:,} {noun}"
    return f"{count:,} {noun}s"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and then each one that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__
