"""Says what is wrong with a key or a value, and what to write instead."""

import dataclasses
import types
import typing
from collections.abc import Collection
from typing import Any

from runner.config.peers import OURS, REMARKS, why_not_needed
from runner.core.errors import nearest
from runner.core.overrides import override

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


def unknown_key(key: str, known: Collection[str]) -> str:
    """Return the message for a key that is not among the `known` ones, with a suggestion if there is one."""
    return f"There is no key {key}.{key_hint(key, known)}"


def key_hint(key: str, known: Collection[str]) -> str:
    """Return a sentence that suggests a fix for an unknown key, with a leading space, or "" if there is none.

    It offers our key of the same name, our equivalent of another trainer's key, or a close spelling.
    """
    known = [option for option in known if option.partition(".")[0] != "compat"]  # only stored runs have these
    section, _, name = key.rpartition(".")
    names = {option: option.rpartition(".")[2] for option in known}
    if same := [option for option in known if name in (names[option], option.replace(".", "_"))]:
        return f" Did you mean {' or '.join(same[:3])}?"
    if section in known and not any(option.startswith(f"{section}.") for option in known):
        return f" Did you mean {section}?"

    may_be_a_peers_key = not key.startswith("plugins.")
    if may_be_a_peers_key:
        if ours := OURS.get(name):
            if ours in REMARKS:
                return f" Did you mean {ours}? {REMARKS[ours]}"
            return f" Did you mean {ours}?"
        if why := why_not_needed(name):
            return f" Remove it: {why}."

    # Whole keys of one section all look alike, so only the part that differs is compared.
    siblings = {names[option]: option for option in known if option.rpartition(".")[0] == section}
    if near := nearest(name, siblings, cutoff=0.75):
        return f" Did you mean {siblings[near]}?"
    anywhere = {name: option for option, name in names.items()}
    if may_be_a_peers_key:
        anywhere |= OURS
    if near := nearest(name, anywhere, cutoff=0.85):
        return f" Did you mean {anywhere[near]}?"
    return ""


def wrong_type_message(key: str, kind: Any, value: Any = None) -> str:
    """Return the message that says which values a key takes. `kind` is its annotation."""
    text = f"{key} takes {_describe_type(kind)}"
    if value is not None:
        text += f", not {value!r}"
    text += "."
    takes_list = list in (typing.get_origin(option) for option in (kind, *typing.get_args(kind)))
    if takes_list and isinstance(value, str | int | float):
        text += f" Write {override(key, [value])}."
    return text


def _describe_type(kind: Any) -> str:
    """Return an annotation in words, such as `a number or null`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_describe_type, arguments))
    if origin is list:
        if dataclasses.is_dataclass(arguments[0]):
            return "a list of mappings, as in [{path:A},{path:B}]"
        return "a list"
    if origin is dict:
        return "a mapping, as in {KEY:VALUE}"
    if dataclasses.is_dataclass(kind):
        return f"keys of its own, such as {dataclasses.fields(kind)[0].name}"
    return _KINDS.get(kind, "another value")
