"""Finds feedback that a row holds and its layout does not read, with which bad answers would be trained as good."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from runner.core.errors import excerpt
from runner.core.overrides import override
from runner.data.layouts.answer_lists import LIST_NAME
from runner.data.layouts.columns import RoleMap
from runner.data.layouts.feedback_names import is_complaint, roles_of_warning_sign
from runner.data.layouts.judgement import as_label, class_name_or_value
from runner.data.layouts.layout import ColumnLayout
from runner.data.readers.nested import parsed
from runner.data.records import normalize_name

_MAX_DEPTH = 4  # of the objects and lists that are searched
_MAX_OFFERS = 6
# What a turn says or calls is the answer itself, whatever the names in it.
_CONTENT_KEYS = {"content", "value", "parts", "text", "tool_calls", "function_call", "arguments", "args", "input"}
# A document's quality score or rating is no feedback on an answer, but these are: the text is then a rendered chat.
_NAMES_BESIDE_TEXT = {"feedback", "user_feedback", "thumb", "thumbs", "thumbs_up", "thumbs_down", "reward"}
_NOT_THE_ASSISTANT = ("user", "human", "system", "tool", "function", "observation")


@dataclass(frozen=True)
class Sign:
    """A value that looks like feedback."""

    path: str
    value: Any
    roles: list[str]  # that it could be read in, the likeliest first
    is_one_of_several: bool = False  # it is in a list, so no path gives one value for the row

    @property
    def overrides(self) -> str:
        """Return the overrides that have the value read."""
        role = self.roles[0]
        offer = override(f"data.columns.{role}", self.path)
        if role == "label" and is_complaint(self.path):
            return f"{offer} {override('data.label_values', ['false', 'true'])}"
        if role == "label" and as_label(self.value) is None:
            return f"{offer} 'data.label_values=[GOOD,BAD]' (what it holds for a good answer and for a bad one)"
        return offer


def unused_feedback(
    rows: Iterable[Mapping[str, Any]], layout: ColumnLayout, mapped: RoleMap, *, can_ignore: bool = True
) -> tuple[str, str] | None:
    """Return the cause and the fix of a refusal if these rows hold feedback that is neither read nor ignored.

    Only rows that are all trained as good answers are at risk. Pairs, labels and scores are judged already. Without
    `can_ignore`, the method cannot train on unjudged answers, so the fix does not offer to ignore the feedback.
    """
    if layout.form not in ("completions", "text"):
        return None
    ignored = {role for role, name in mapped.items() if not name}
    signs: dict[str, Sign] = {}
    for row in rows:
        for sign in _row_signs(row, layout):
            if ignored.isdisjoint(sign.roles):
                signs.setdefault(sign.path, sign)
    if not signs:
        return None

    shown = list(signs.values())[:_MAX_OFFERS]
    listed = ", ".join(f"{excerpt(sign.path)} is {excerpt(sign.value)}" for sign in shown)
    cause = f"has what looks like feedback and is not used ({listed})"
    uses = _how_to_use(shown, layout, mapped)
    if not can_ignore:
        return f"{cause}, and this method needs judged answers", f"Use it with {uses}"
    cause += ", so bad answers would be trained as good ones"
    roles = dict.fromkeys(sign.roles[0] for sign in signs.values())
    ignores = " ".join(f"data.columns.{role}=null" for role in roles)
    return cause, f"Use it with {uses}, or ignore it with {ignores}"


def _how_to_use(signs: list[Sign], layout: ColumnLayout, mapped: RoleMap) -> str:
    """Return the overrides with which one of these signs is read, or else what a transform would have to do."""
    if layout.form == "text":
        return "a data.transform that splits each text into a prompt and a completion"
    if offers := [sign.overrides for sign in signs if not sign.is_one_of_several]:
        return " or ".join(offers)
    column, _, key = signs[0].path.partition(".")
    if key and LIST_NAME.fullmatch(normalize_name(column)) and not mapped.get("completion"):
        return f"{override('data.columns.answers', column)} {replace(signs[0], path=key).overrides}"
    return "a data.transform that gives each answer a row with one score or label"


def find_signs(path: str, value: Any, depth: int = 0, *, is_one_of_several: bool = False) -> Iterator[Sign]:
    """Yield each value that looks like feedback in a cell, or in the objects and lists within it."""
    value = parsed(class_name_or_value(value))
    if not isinstance(value, list | dict):
        if roles := roles_of_warning_sign(path, value):
            yield Sign(path, value, roles, is_one_of_several)
    elif depth == _MAX_DEPTH:
        return
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from find_signs(f"{path}.{key}", inner, depth + 1, is_one_of_several=is_one_of_several)
    elif len(value) == 1:
        yield from find_signs(f"{path}.0", value[0], depth + 1, is_one_of_several=is_one_of_several)
    else:
        for item in value:
            yield from find_signs(path, item, depth + 1, is_one_of_several=True)


def _row_signs(row: Mapping[str, Any], layout: ColumnLayout) -> Iterator[Sign]:
    """Yield the signs of feedback in a row's other columns, and on the turns that it trains."""
    if layout.form == "text":
        for column in row:
            if normalize_name(column) in _NAMES_BESIDE_TEXT:
                yield from find_signs(column, row[column])
        return

    trained = layout.columns.get("completion") or layout.columns["messages"]
    for column, value in row.items():
        name = normalize_name(column)
        if name == trained:
            if "completion" not in layout.columns:  # As a completion, JSON is the text that was asked for.
                value = parsed(value)
            yield from _turn_signs(column, value)
        elif name not in layout.columns.values():
            yield from find_signs(column, value)


def _turn_signs(column: str, turns: Any) -> Iterator[Sign]:
    """Yield the signs of feedback on the assistant's turns of a chat."""
    if not isinstance(turns, list):
        return
    for index, turn in enumerate(turns, start=1 - len(turns)):
        # A speaker and a text leave no room for feedback, and most turns have no more.
        if not isinstance(turn, dict) or len(turn) <= 2 or turn.get("role", turn.get("from")) in _NOT_THE_ASSISTANT:
            continue
        is_last = index == 0
        path = column
        if is_last:
            path = f"{column}.-1"
        for key in turn:
            if key not in _CONTENT_KEYS:
                yield from find_signs(f"{path}.{key}", turn[key], is_one_of_several=not is_last)
