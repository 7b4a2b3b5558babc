"""The errors of Hydra, OmegaConf and YAML, in the terms of a run's keys."""

import dataclasses
import re
import typing
from collections.abc import Iterator
from typing import Any

import yaml
from hydra.errors import HydraException
from omegaconf import errors

from runner.config.messages import unknown_key, wrong_type
from runner.config.schema import RunConfig
from runner.config.storage import Methods, walk

LITERAL = "Write \\${ for a literal ${."
FILE_FORM = (
    "An experiment file starts with the line `# @package _global_`, chooses presets in `defaults`, as in "
    "`- override /adapter: qlora`, and has a mapping of keys for each section, as in `train: {lr: 0.0001}`."
)


def explain(error: BaseException, methods: Methods) -> str | None:
    """None for an error that comes from none of them."""
    causes = list(_causes(error))
    if broken := next((cause for cause in causes if isinstance(cause, yaml.YAMLError)), None):
        return f"A config file is not valid YAML: {' '.join(str(broken).split())}"
    if any(isinstance(cause, RecursionError) for cause in causes):
        return "A preset's `defaults` name the preset itself, or a ${...} is nested too deeply. Correct it."
    cause = next((cause for cause in causes if isinstance(cause, errors.OmegaConfBaseException)), None)
    if cause is None:
        return str(error).splitlines()[0] if isinstance(error, HydraException) else None
    key = re.sub(r"\[(\d+)\]", r".\1", str(cause.full_key or ""))
    if isinstance(cause, errors.MissingMandatoryValue):
        return f"{key} has no value. Give it one."
    if isinstance(cause, errors.InterpolationResolutionError | errors.GrammarParseError):
        return f"{key or 'A value'} holds a ${{...}} that names no key or environment variable. {LITERAL}"
    if isinstance(cause, errors.ConfigKeyError | errors.ConfigAttributeError):
        return _unknown(key, cause.object_type, methods)
    if isinstance(cause, errors.ConfigIndexError):
        return f"There is no entry {key}. Give the whole list, as in {key.rpartition('.')[0]}=[...]."
    return _mistyped(key, cause.value, methods)


def unknown_among_methods(key: str, method: str, known: list[str], methods: Methods) -> str:
    section, _, name = key.rpartition(".")
    owners = [other.name for other in methods.values() if section == "rl_method" and name in other.__dataclass_fields__]
    if owners:
        return f"rl_method={method} has no key {key}; it belongs to {', '.join(owners)}."
    return unknown_key(key, known)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _unknown(key: str, section: Any, methods: Methods) -> str:
    method = section() if section in methods.values() else RunConfig().rl_method
    known = [name for name, _, _ in walk(RunConfig(rl_method=method))]
    if "." not in key and dataclasses.is_dataclass(section):  # an entry of a list does not know where it stands
        known = [field.name for field in dataclasses.fields(section)]
    return unknown_among_methods(key, method.name, [] if key.startswith("hydra.") else known, methods)


def _mistyped(key: str, value: Any, methods: Methods) -> str:
    kinds: list[Any] = [RunConfig]
    named: list[str] = []
    for name in key.split("."):
        hints = [typing.get_type_hints(kind) for kind in kinds if dataclasses.is_dataclass(kind)]
        found = [hint[name] for hint in hints if name in hint]
        if not found:
            break
        named.append(name)
        kinds = [*found, *(methods.values() if named == ["rl_method"] else ())]
    if not named:
        return f"A section of a config file has the wrong form. {FILE_FORM}"
    if ".".join(named) != key:
        return f"{key} has a value of the wrong kind. {wrong_type('.'.join(named), kinds[0])}"
    choices = {own: field.metadata.get("choices") for own, field, _ in walk(RunConfig())}.get(key)
    return wrong_type(key, kinds[0], value) + (f" As text, it is {' or '.join(choices)}." if choices else "")
