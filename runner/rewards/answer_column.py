"""Reads the right answers out of a data column, whatever shape its cells have."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from runner.core.errors import excerpt
from runner.data.readers.nested import deserialize, follow_keys
from runner.data.records import normalize_name
from runner.rendering.messages import is_assistant

Alternative = str | int | float

# An object's answer is under the first of these keys that it has, as in verl's files and TriviaQA.
ANSWER_KEYS = ("ground_truth", "final_answer", "final", "answer", "answers", "target", "gold", "result", "value")
ALIAS_KEYS = ("aliases", "normalized_aliases", "normalized_value")
# SQuAD's answers are a `text` with its place in the passage. Beside other keys, a `text` may be a list of choices.
_OFFSET_KEY = re.compile(r"(?:\w+_)?(?:start|end)(?:_\w+)?")
# A list of several bare numbers is left as text, because [0, 1] is also an interval.
_SERIALIZED_CELL = re.compile(r"""\s*(?:[\[{][\s{]*["']|\[\s*-?[\d.]+\s*\]\s*\Z)""")
_MAX_PATH_DEPTH = 3


class UnreadableAnswer(ValueError):
    """The answer cannot be identified in a cell. The message describes the cell, as in "a list of ..."."""


class SerializedCell(str):
    """A list or an object serialized as a string. It can be matched as text, but is not searched for a number."""

    __slots__ = ()


def accepted_answers(cell: Any) -> list[Alternative]:
    """Return every answer that the cell accepts, and none for an empty cell. Raises UnreadableAnswer."""
    # A CSV file holds a list or an object as text. That text stays an answer too, as a task may ask for JSON.
    if isinstance(cell, str) and _SERIALIZED_CELL.match(cell):
        value = deserialize(cell)
        if not isinstance(value, str):
            try:
                return [*_answers_in(value), SerializedCell(cell)]
            except UnreadableAnswer:
                return [SerializedCell(cell)]
    return list(_answers_in(cell))


def _answers_in(value: Any) -> Iterator[Alternative]:
    """Yield the answers in a value of any type."""
    if isinstance(value, bool):
        yield from (str(value), str(value).lower())
    elif isinstance(value, float):
        yield from _intended_numbers(value)
    elif isinstance(value, dict):
        yield from _answers_in_object(value)
    elif isinstance(value, list | tuple):
        yield from _answers_in_list(list(value))
    elif isinstance(value, int):
        yield value
    elif value is not None and str(value).strip():
        yield str(value)


def _intended_numbers(value: float) -> Iterator[float]:
    """Yield a finite float, and the short decimal that it stands for if it was stored in 32 bits.

    An empty cell of a table is NaN, and 0.1 in a column of 32-bit floats arrives as 0.10000000149011612.
    """
    if not math.isfinite(value):
        return
    yield value
    if len(repr(value)) > 15 and abs(value) < 2**24 and float(np.float32(value)) == value:
        yield float(str(np.float32(value)))


def _answers_in_list(items: list[Any]) -> Iterator[Alternative]:
    """Yield the answers in a chat's last turn, or else those in every item."""
    if items and all(isinstance(item, dict) and "content" in item for item in items):  # chat turns
        if "role" in items[-1] and not is_assistant(items[-1]):
            raise UnreadableAnswer("a chat that does not end with the assistant's turn")
        yield from _answers_in(items[-1]["content"])
        return
    if len(items) > 1 and any(isinstance(item, list) for item in items):
        raise UnreadableAnswer(f"lists within a list, {excerpt(items)}")
    for item in items:
        # A flag such as "correct" would mean that some of the items are wrong answers.
        if isinstance(item, dict) and any(isinstance(field, bool) for field in item.values()):
            raise UnreadableAnswer(f"a list of flagged objects, {excerpt(items)}")
        yield from _answers_in(item)


def _answers_in_object(cell: dict[str, Any]) -> Iterator[Alternative]:
    """Yield the answers under an object's answer key and its alias keys."""
    # Parquet gives every row the keys of all rows, with null for those that it lacks.
    fields = {normalize_name(str(key)): value for key, value in cell.items() if value is not None}
    keys = [key for key in ANSWER_KEYS if key in fields][:1] + [key for key in ALIAS_KEYS if key in fields]
    others = [key for key in fields if key not in ("text", "type") and not _OFFSET_KEY.fullmatch(key)]
    if not keys and "text" in fields and not others:
        keys = ["text"]
    if not keys and fields and not any(normalize_name(str(key)) in ANSWER_KEYS for key in cell):
        raise UnreadableAnswer(f"an object with the keys {excerpt(list(cell), 100)}")
    for key in keys:
        yield from accepted_answers(fields[key])


def dotted_paths(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each leaf in a row, descending into nested and serialized objects."""
    for key, value in row.items():
        inner = value
        if isinstance(value, str):
            inner = deserialize(value)
        if isinstance(inner, list) and inner and isinstance(inner[0], dict) and "content" not in inner[0]:
            inner = {name: follow_keys(inner, [name]) for name in inner[0]}
        if not isinstance(inner, dict):
            yield f"{prefix}{key}", value
        elif prefix.count(".") < _MAX_PATH_DEPTH:
            yield from dotted_paths(inner, f"{prefix}{key}.")
