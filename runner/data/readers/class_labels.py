"""Gives the cells of a `datasets.ClassLabel` column the names of their classes.

Such a column holds numbers, and only its names say what they mean: with names=["good", "bad"], 0 is a good answer.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from runner.data.records import ClassNumber, Record

# By column, the names of its classes. For a column of objects it is again such a dict. Lists add no level.
ClassNames = dict[str, Any]

_LIST_TYPES = ("List", "LargeList", "Sequence")


def class_names_in(features: Any) -> ClassNames:
    """Return the class names among features, in the form that `datasets.Features.to_dict` gives."""
    found = _names(features)
    if isinstance(found, dict):
        return found
    return {}


def _names(feature: Any) -> list[str] | ClassNames:
    """Return the names of a `ClassLabel`, or those within an object or a list. The result is empty if it has none."""
    if isinstance(feature, list) and feature:  # a list, as `datasets` wrote it before version 4
        return _names(feature[0])
    if not isinstance(feature, dict):
        return {}
    if feature.get("_type") in _LIST_TYPES:
        return _names(feature.get("feature"))
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return [str(name) for name in feature["names"]]
    return {key: names for key, inner in feature.items() if (names := _names(inner))}


def class_names_in_schema(schema: Any) -> ClassNames:
    """Return the class names that `datasets` has written into the schema of a Parquet or Arrow file."""
    try:
        return class_names_in(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError, RecursionError):  # another program wrote the file
        return {}


def with_class_names(records: Iterable[Record], read_names: Callable[[], ClassNames]) -> Iterator[Record]:
    """Yield the records with a `ClassNumber` for each class.

    The names are read after the first row, so that a damaged file is refused with its reader's message.
    """
    names = None
    for number, row in records:
        if names is None:
            names = read_names()
        yield number, _named(row, names)


def _named(value: Any, names: list[str] | ClassNames | None) -> Any:
    """Return a value in which each number that `names` applies to is a `ClassNumber`."""
    if not names:
        return value
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if isinstance(value, dict) and isinstance(names, dict):
        return {key: _named(item, names.get(key)) for key, item in value.items()}
    if type(value) is int and isinstance(names, list) and value < len(names):
        named = ClassNumber(value)
        if value >= 0:  # `datasets` gives -1 to a row without a label
            named.name = names[value]
        return named
    return value
