"""Parses JSON that a row holds in a string, and limits how deeply a row's values are nested."""

import json
from typing import Any

from runner.core.errors import RowError, excerpt

MAX_DEPTH = 64
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it"


def is_too_deep(value: Any) -> bool:
    """True if a list or dict is nested more than `MAX_DEPTH` levels deep."""
    level = [value]
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for container in level:
            if isinstance(container, dict):
                children += container.values()
            else:
                children += container
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def from_json(value: Any, what: str) -> Any:
    """Parse a string as JSON, or return None for a blank one. Any other value is returned as it is.

    Raises RowError, in which `what` names the value, for JSON that is invalid or too deeply nested.
    """
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        raise RowError(f"{what} is {excerpt(value)}, which is not valid JSON. Correct it") from None
    if is_too_deep([parsed]):
        raise RowError(TOO_DEEP)
    return parsed


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and any other value as a list of one."""
    if isinstance(value, list):
        return value
    return [value]
