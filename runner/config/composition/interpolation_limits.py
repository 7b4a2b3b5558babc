"""Refuses interpolations that multiply, as `${a}${a}` does when `a` is written the same way."""

import re
from typing import Any

from runner.core.bounded_yaml import MAX_BYTES, MAX_DEPTH
from runner.core.errors import Refusal

# OmegaConf resolves a reference anew each time that it is reached.
MAX_REFERENCED_VALUES = 10_000

_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.(?:select|dict\.values):\s*)?(\.*)([\w\[][\w.\[\]-]*)")

Key = tuple[str, ...]


def check_interpolation_depth(text: str, name: str) -> None:
    """Refuse text with deeply nested interpolations, before OmegaConf takes seconds to fail on them."""
    depth = 0
    for bracket in re.findall(r"\$\{|\}", text):
        depth = depth + 1 if bracket == "${" else max(depth - 1, 0)
        if depth > MAX_DEPTH:
            raise Refusal(f"{name} has a ${{...}} that is nested more than {MAX_DEPTH} deep. Write the value out.")


def check_interpolations(config: Any) -> None:
    """Follow the references in unresolved plain data as OmegaConf would, and stop at a limit."""
    waiting: list[tuple[Key, Any, Key | None]] = [((), config, None)]  # each with the key whose reference led to it
    values = characters = 0
    while waiting:
        key, value, origin = waiting.pop()
        if origin is not None:
            values += 1
            characters += len(value) if isinstance(value, str) else 0
            if values > MAX_REFERENCED_VALUES or characters > MAX_BYTES:
                raise Refusal(
                    f"The ${{...}} in {'.'.join(origin)} refers to itself, or the config's interpolations stand for "
                    f"more than {MAX_REFERENCED_VALUES:,} values or {MAX_BYTES >> 20} MiB. Write the value out."
                )
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [((*key, str(name)), item, origin) for name, item in items]
        elif isinstance(value, str):
            for dots, path in _REFERENCE.findall(value):
                start = key[: -len(dots)] if dots else ()
                target = (*start, *re.findall(r"[\w-]+", path))
                waiting.append((target, _lookup(config, target), origin or key))


def _lookup(value: Any, key: Key) -> Any:
    """Return the value at this key, or None. OmegaConf says what is wrong with a key that does not exist."""
    for name in key:
        if isinstance(value, dict):
            value = value.get(name)
        elif isinstance(value, list):
            value = value[int(name)] if name.isdecimal() and int(name) < len(value) else None
    return value
