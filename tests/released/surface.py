"""Describes public names as plain data, in the same way when the list is written and when it is checked."""

import dataclasses
import importlib
import inspect


def resolve(path):
    """`module:Name`."""
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def arguments(target):
    """Of a function, or of a dataclass's constructor. `positional` is in order."""
    parameters = inspect.signature(target).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {
        "positional": [each.name for each in named if each.kind is not each.KEYWORD_ONLY],
        "keyword_only": [each.name for each in named if each.kind is each.KEYWORD_ONLY],
        "required": [each.name for each in named if each.default is each.empty],
    }


def members(kind):
    """Public members: a method's arguments, or None for a field, a property or a class variable."""
    names = {*dir(kind), *(field.name for field in dataclasses.fields(kind))}
    found = {name: getattr(kind, name, None) for name in sorted(names) if not name.startswith("_")}
    return {name: arguments(value) if inspect.isfunction(value) else None for name, value in found.items()}


def keys(section, prefix=""):
    """Every dotted key of a config."""
    found = []
    for field in dataclasses.fields(section):
        value, key = getattr(section, field.name), prefix + field.name
        found += keys(value, f"{key}.") if dataclasses.is_dataclass(value) else [key]
    return found
