"""Field declarations that carry what the validator needs to know of a key."""

from dataclasses import field
from typing import Any


def option(
    default: Any,
    *,
    choices: tuple[str, ...] = (),
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    source: bool = False,
    incidental: bool = False,
) -> Any:
    """Return a dataclass field with its allowed values. Pass `list` or `dict` as `default` for an empty one.

    `source`: the value describes the section's `path`, so a preset's value goes when the path is overridden.
    `incidental`: the value does not change what is learned, so it may differ when a run resumes.
    """
    metadata = {
        "choices": choices,
        "bounds": {"above": above, "at least": at_least, "below": below, "at most": at_most},
        "source": source,
        "incidental": incidental,
    }
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)
