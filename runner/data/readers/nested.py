"""Looks up a dotted path, such as `request.messages.0.content`, in a row's nested objects and lists."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runner.core.json_values import is_too_deep
from runner.data.records import normalize_name

# Python's parser takes hundreds of bytes for each token, so only JSON is parsed at any length.
_MAX_LITERAL_LENGTH = 100_000  # characters
_INDEX = re.compile(r"-?\d{1,9}")


def lookup(value: Any, path: str) -> Any:
    """Return what a dotted path names in a row or in any other object, or None if nothing is there."""
    return follow_keys(value, path.split("."))


def split_path(path: str, columns: Mapping[str, Any]) -> tuple[str | None, list[str]]:
    """Split a dotted path into a column's name and the keys below it, or return (None, []) if no column matches.

    A column's name may itself contain dots, and the longest name wins. Case and spaces in it do not matter.
    """
    parts = path.split(".")
    for count in range(len(parts), 0, -1):
        name = ".".join(parts[:count])
        if name in columns:
            return name, parts[count:]
        wanted = normalize_name(name)
        if wanted in columns:
            return wanted, parts[count:]
        for column in columns:
            if normalize_name(str(column)) == wanted:
                return column, parts[count:]
    return None, []


def follow_keys(value: Any, keys: list[str]) -> Any:
    """Return the nested value at `keys`, or None. On a list, a number indexes and other keys apply to each item.

    A list or an object that was saved as a string is looked into as well.
    """
    while keys:
        value = parsed(value)
        if isinstance(value, Mapping):
            name, keys = split_path(".".join(keys), value)
            if name is None:
                return None
            value = value[name]
        elif not isinstance(value, list):
            return None
        elif _INDEX.fullmatch(keys[0]):
            index = int(keys[0])
            if not -len(value) <= index < len(value):
                return None
            value, keys = value[index], keys[1:]
        else:
            return _follow_in_items(value, keys)
    return value


def _follow_in_items(items: list[Any], keys: list[str]) -> list[Any]:
    """Look up `keys` in each item, and return the values as one flat list."""
    results = []
    for item in items:
        found = follow_keys(item, keys)
        if isinstance(found, list):
            results += found
        else:
            results.append(found)
    return results


def parsed(cell: Any) -> Any:
    """Return a cell with the list or object that it spells out parsed, as a table holds those as text."""
    if isinstance(cell, str):
        return deserialize(cell)
    return cell


def deserialize(text: str) -> Any:
    """Parse a list or an object from JSON or from a Python literal. Return any other text unchanged."""
    if not text.lstrip().startswith(("[", "{")):
        return text
    for parse in (json.loads, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            if isinstance(value, list | dict) and not is_too_deep(value):
                return value
    return text


def _python_literal(text: str) -> Any:
    """Parse a Python literal, first adding the commas that NumPy leaves out when it prints an array of texts."""
    if len(text) > _MAX_LITERAL_LENGTH:
        return None
    with warnings.catch_warnings(action="ignore"):  # of the backslashes in LaTeX
        return ast.literal_eval(re.sub(r"""(?<=[^\s\[{,:]['"])\s+(?=['"])""", ", ", text.strip()))
