"""Formats values and counts for the messages that users read."""

from typing import Any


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
