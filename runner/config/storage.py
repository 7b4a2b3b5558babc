"""A RunConfig as plain data and as config.yaml. Nothing here interpolates, so text stays text."""

import dataclasses
import types
import typing
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from runner.config.credentials import REDACTED, redacted, restored
from runner.config.messages import unknown_key
from runner.config.migrations import fill_missing_keys
from runner.config.schema import RunConfig
from runner.core.bounded_yaml import read_yaml
from runner.core.errors import Refusal, did_you_mean
from runner.core.redaction import CREDENTIAL, without_credentials
from runner.methods.base import Method
from runner.methods.registry import METHODS, stand_in, traits_of

FORMAT_VERSION = 1

Methods = Mapping[str, type[Method]]

_type_hints = cache(typing.get_type_hints)


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Every key below a section, with its field and value. A subsection comes before its own keys."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        yield prefix + field.name, field, value
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if dataclasses.is_dataclass(item):
                    yield from walk(item, f"{prefix}{field.name}.{index}.")


def changed_keys(section: Any, *names: str) -> list[str]:
    """Those of `names` whose values are not the section's defaults."""
    defaults = type(section)()
    return [name for name in names if getattr(section, name) != getattr(defaults, name)]


def changed_settings(section: Any) -> dict[str, Any]:
    """As nested plain data, the keys whose values are not the defaults. A method's name always counts."""
    defaults = type(section)()
    changed: dict[str, Any] = {"name": section.name} if isinstance(section, Method) else {}
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            changed |= {field.name: inner} if (inner := changed_settings(value)) else {}
        elif isinstance(value, list) and value and all(map(dataclasses.is_dataclass, value)):
            changed[field.name] = [changed_settings(item) for item in value]
        elif value != getattr(defaults, field.name):
            changed[field.name] = value
    return changed


def from_dict(values: Any, methods: Methods = METHODS) -> RunConfig:
    """Checks every key and type. It imports no plugin: their methods have to be among `methods`."""
    return convert(values, RunConfig, "", methods)


def to_yaml(config: RunConfig) -> str:
    """Return the text of config.yaml. It holds no credential; see `runner.config.credentials`."""
    return yaml.safe_dump(redacted(_as_stored(config)), sort_keys=False, allow_unicode=True)


def shown_yaml(config: RunConfig) -> str:
    """Return the config for a terminal, where text that only mentions a credential loses it too."""
    return yaml.safe_dump(without_secrets(_as_stored(config)), sort_keys=False, allow_unicode=True)


def _as_stored(config: RunConfig) -> dict[str, Any]:
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(config)}
    if config.rl_method.name not in METHODS:
        stored["plugin_method"] = traits_of(config.rl_method)
    return stored


def without_secrets(value: Any, key: str = "") -> Any:
    """Return plain data for showing or publishing: without a URL's login and query, or any key or password.

    `key` is the value's dotted key in the config, or the last part of that.
    """
    return _hidden(redacted(value, key), key)


def _hidden(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _hidden(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(item, key) for item in value]
    if value == REDACTED or (value and type(value) in (str, int) and CREDENTIAL.search(key)):
        return "(hidden)"
    return without_credentials(value) if isinstance(value, str) else value


def load_config(path: Path) -> RunConfig:
    """Runs no code that the file names. A plugin's method comes as a stand-in, until `Plugins.bind`."""
    stored = read_yaml(path)
    version = stored.pop("format_version", None) if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise Refusal(f"{path} is not a run's config: it has no format_version.")
    if version > FORMAT_VERSION:
        raise Refusal(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade Espalier.")
    stored = restored(stored)
    traits, method = stored.pop("plugin_method", None), stored.get("rl_method")
    try:
        if isinstance(traits, dict) and isinstance(method, dict):
            config = from_dict(stored, {str(method.get("name")): stand_in(method, traits)})
        else:
            config = from_dict(stored)
    except (Refusal, TypeError) as error:
        raise Refusal(f"{path} is not a valid config: {error}") from error
    fill_missing_keys(config, stored)
    return config


def convert(value: Any, kind: Any, key: str, methods: Methods = METHODS) -> Any:
    """Plain data as an instance of the annotation `kind`. `key` names it in a refusal."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        if value is None and type(None) in arguments:
            return None
        options = [option for option in arguments if option is not type(None)]
        fitting = [option for option in options if (typing.get_origin(option) or option) is type(value)]
        return convert(value, (fitting or options)[0], key)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _convert_section(value, kind, key, methods)
    if origin is list and isinstance(value, list | tuple):
        return [convert(item, arguments[0], key) for item in value]
    if origin is dict and isinstance(value, dict):
        return {name: convert(item, arguments[1], f"{key}.{name}") for name, item in value.items()}
    if origin is typing.Literal:
        if value not in arguments:
            raise Refusal(f"{key} must be one of {', '.join(map(str, arguments))}, and is {value!r}.")
        return value
    if kind in (str, Path) and isinstance(value, str | Path):
        return kind(value)
    if type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    raise Refusal(f"{key} must be of type {getattr(kind, '__name__', kind)}, and is {value!r}.")


def _convert_section(values: dict[str, Any], kind: Any, key: str, methods: Methods) -> Any:
    if kind is Method:
        name = str(values.get("name"))
        if name not in methods:
            hint = did_you_mean(name, methods)
            raise Refusal(f"There is no method {name}.{hint} If a plugin defines it, list that in plugins.")
        kind = methods[name]
    hints = _type_hints(kind)
    known = [field.name for field in dataclasses.fields(kind)]
    prefix = f"{key}." if key else ""
    for name in values.keys() - known:
        elsewhere = [] if key.startswith("plugins") else [other for other, _, _ in walk(RunConfig())]
        raise Refusal(unknown_key(f"{prefix}{name}", dict.fromkeys([*(prefix + own for own in known), *elsewhere])))
    return kind(**{name: convert(value, hints[name], prefix + name, methods) for name, value in values.items()})
