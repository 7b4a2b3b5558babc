"""Rewords the errors of Hydra, OmegaConf and YAML in the terms of a run's keys."""

import dataclasses
import re
import typing
from collections.abc import Iterator
from typing import Any

import yaml
from hydra.errors import HydraException
from omegaconf import errors

from runner.config.composition.sources import VARS
from runner.config.messages import unknown_key, wrong_type_message
from runner.config.schema import RunConfig
from runner.config.storage import Methods, walk
from runner.core.overrides import override

LITERAL = "Write \\${ for a literal ${."
FILE_FORM = (
    "An experiment file starts with the line `# @package _global_`, chooses presets in `defaults`, as in "
    "`- override /adapter: qlora`, and has a mapping of keys for each section, as in `train: {lr: 0.0001}`."
)


def explain_error(error: BaseException, methods: Methods) -> str | None:
    """Return the message for an error of Hydra, OmegaConf or YAML, or None for any other error."""
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, yaml.YAMLError):
            return f"A config file is not valid YAML: {' '.join(str(cause).split())}"
    if any(isinstance(cause, RecursionError) for cause in causes):
        return "A preset's `defaults` name the preset itself, or a ${...} is nested too deeply. Correct it."
    for cause in causes:
        if isinstance(cause, errors.OmegaConfBaseException):
            return _explain_omegaconf_error(cause, methods)
    if isinstance(error, HydraException):
        # After the first line comes Hydra's advice or its list of options, and then its search path.
        return " ".join(str(error).partition("Config search path:")[0].split())
    if isinstance(error, ValueError) and re.search(r"defaults|default item|^Config group override", str(error)):
        return str(error)  # Hydra's word on a malformed defaults list
    return None


def own_key_advice(key: str, value: Any = "VALUE") -> str:
    """Return the sentence, with a leading space, that says where a key of the user's own belongs."""
    return (
        f" A key of your own goes under `{VARS}`: write {override(f'+{VARS}.{key}', value)}, or put it below "
        f"`{VARS}:` in a file, and use it as ${{{VARS}.{key}}}."
    )


def unknown_key_message(key: str, method: str, known: list[str], methods: Methods) -> str:
    """Return the message for an unknown key of a run with `method`. It names the methods that do have the key."""
    section, _, name = key.rpartition(".")
    if section == "rl_method":
        owners = [other.name for other in methods.values() if name in other.__dataclass_fields__]
        if owners:
            return f"rl_method={method} has no key {key}; it belongs to {', '.join(owners)}."
    return unknown_key(key, known)


def _explain_omegaconf_error(cause: errors.OmegaConfBaseException, methods: Methods) -> str:
    """Return what is wrong with the key that OmegaConf complains of."""
    key = re.sub(r"\[(\d+)\]", r".\1", str(cause.full_key or ""))
    if isinstance(cause, errors.MissingMandatoryValue):
        return f"{key} has no value. Give it one."
    if isinstance(cause, errors.InterpolationResolutionError | errors.GrammarParseError):
        advice = LITERAL
        if own_key := re.search(rf"\b{VARS}\.[\w.-]+", str(cause).partition("\n")[0]):
            advice = f"Give {own_key[0]} a value, as with +{own_key[0]}=VALUE."
        return f"{key or 'A value'} holds a ${{...}} that names no key or environment variable. {advice}"
    if isinstance(cause, errors.ConfigKeyError | errors.ConfigAttributeError):
        return _explain_unknown_key(key, cause.object_type, methods)
    if isinstance(cause, errors.ConfigIndexError):
        return f"There is no entry {key}. Give the whole list, as in {key.rpartition('.')[0]}=[...]."
    return _explain_wrong_type(key, cause.value, methods)


def _explain_unknown_key(key: str, section: Any, methods: Methods) -> str:
    """Return the message for a key that the class `section` does not have."""
    method = RunConfig().rl_method
    if section in methods.values():
        method = section()

    if key.startswith("hydra."):
        known = []
    elif "." not in key and dataclasses.is_dataclass(section):  # an entry of a list does not know where it stands
        known = [field.name for field in dataclasses.fields(section)]
    else:
        known = [name for name, _, _ in walk(RunConfig(rl_method=method))]
    return unknown_key_message(key, method.name, known, methods)


def _explain_wrong_type(key: str, value: Any, methods: Methods) -> str:
    """Return the message for a value that does not have its key's type."""
    # Follow the key through the dataclasses for as long as they declare its parts.
    kinds: list[Any] = [RunConfig]
    declared_parts: list[str] = []
    for name in key.split("."):
        hints = [typing.get_type_hints(kind) for kind in kinds if dataclasses.is_dataclass(kind)]
        found = [hint[name] for hint in hints if name in hint]
        if not found:
            break
        declared_parts.append(name)
        kinds = found
        if declared_parts == ["rl_method"]:
            kinds += methods.values()

    if not declared_parts:
        return f"A section of a config file has the wrong form. {FILE_FORM}"
    declared_key = ".".join(declared_parts)
    if declared_key != key:
        return f"{key} has a value of the wrong kind. {wrong_type_message(declared_key, kinds[0])}"

    message = wrong_type_message(key, kinds[0], value)
    choices_by_key = {name: field.metadata.get("choices") for name, field, _ in walk(RunConfig())}
    if choices := choices_by_key.get(key):
        message += f" As text, it is {' or '.join(choices)}."
    return message


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and then each exception in its chain of causes."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
