"""Refuses overrides and interpolations that would keep Hydra or OmegaConf busy for a very long time."""

import re
from typing import Any

from runner.core.bounded_yaml import MAX_BYTES, MAX_DEPTH
from runner.core.errors import Refusal

# Of one list, mapping or axis on the command line. Longer ones belong in an experiment file.
MAX_ITEMS = 10_000
# OmegaConf resolves a reference anew each time that it is reached.
MAX_REFERENCED_VALUES = 10_000

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.(?:select|dict\.values):\s*)?(\.*)([\w\[][\w.\[\]-]*)")

Key = tuple[str, ...]


def check_override_size(text: str) -> None:
    """Refuse an override that would exhaust Hydra's parser, which recurses and is slow on long lists."""
    key, _, value = text.partition("=")
    subject = f"The override of {key}"
    if len(key) > 60:
        subject = f"The override of {key[:57]}..."
    check_interpolation_depth(value, subject)

    structure = _QUOTED.sub("", value)
    depth = key.count(".") + key.count("[")  # each step of a dotted key is a level too
    deepest = depth
    for bracket in re.findall(r"[][(){}]", structure):
        if bracket in "[({":
            depth += 1
        else:
            depth -= 1
        deepest = max(deepest, depth)
    if deepest > MAX_DEPTH:
        raise Refusal(f"{subject} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if structure.count(",") >= MAX_ITEMS:
        raise Refusal(
            f"{subject} lists more than {MAX_ITEMS:,} values. Sweep over fewer, or write a long list in an "
            "experiment file."
        )


def check_interpolation_depth(text: str, name: str) -> None:
    """Refuse text with deeply nested interpolations, before OmegaConf takes seconds to fail on them."""
    depth = 0
    for bracket in re.findall(r"\$\{|\}", text):
        if bracket == "${":
            depth += 1
        else:
            depth = max(depth - 1, 0)
        if depth > MAX_DEPTH:
            raise Refusal(f"{name} has a ${{...}} that is nested more than {MAX_DEPTH} deep. Write the value out.")


def check_interpolations(config: Any) -> None:
    """Refuse interpolations that expand without bound, as `${a}${a}` does when `a` is written the same way.

    This follows the references in unresolved plain data as OmegaConf would, and stops at a limit.
    """
    waiting: list[tuple[Key, Any, Key | None]] = [((), config, None)]  # each with the key whose reference led to it
    values = 0
    characters = 0
    while waiting:
        key, value, origin = waiting.pop()
        if origin is not None:
            values += 1
            if isinstance(value, str):
                characters += len(value)
            if values > MAX_REFERENCED_VALUES or characters > MAX_BYTES:
                raise Refusal(
                    f"The ${{...}} in {'.'.join(origin)} refers to itself, or the config's interpolations stand for "
                    f"more than {MAX_REFERENCED_VALUES:,} values or {MAX_BYTES >> 20} MiB. Write the value out."
                )
        if isinstance(value, list):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            waiting += [((*key, str(name)), item, origin) for name, item in value.items()]
        elif isinstance(value, str):
            for dots, path in _REFERENCE.findall(value.replace("${hydra:", "${hydra.")):
                start: Key = ()
                if dots:  # each leading dot goes up one level from this key
                    start = key[: -len(dots)]
                target = (*start, *re.findall(r"[\w-]+", path))
                waiting.append((target, _lookup(config, target), origin or key))


def _lookup(value: Any, key: Key) -> Any:
    """Return the value at this key, or None. OmegaConf says what is wrong with a key that does not exist."""
    for name in key:
        if isinstance(value, dict):
            value = value.get(name)
        elif isinstance(value, list):
            if not name.isdecimal() or int(name) >= len(value):
                return None
            value = value[int(name)]
    return value
