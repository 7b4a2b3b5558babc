"""Turns a RunConfig into plain data or a config.yaml, and back. Nothing here interpolates, so text stays text."""

import dataclasses
import json
import operator
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import (
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    PydanticUserError,
    Strict,
    TypeAdapter,
    ValidationError,
)

from runner.config.credentials import redacted, restored, without_secrets
from runner.config.messages import unknown_key
from runner.config.migrations import fill_missing_keys, move_renamed_keys
from runner.config.schema import RunConfig
from runner.core.bounded_yaml import read_yaml
from runner.core.errors import Refusal, did_you_mean
from runner.core.json_values import as_list
from runner.core.python_inputs import relocated, without_location
from runner.methods.base import Method
from runner.methods.registry import METHODS, method_traits, placeholder_method_class

FORMAT_VERSION = 1

Methods = Mapping[str, type[Method]]

_type_hints = cache(typing.get_type_hints)


def _path_as_text(value: Any) -> Any:
    """Return a Path as text, so that a program may give one for a key such as `output_dir`."""
    if isinstance(value, Path):
        return str(value)
    return value


_STRICT_SCALARS: dict[Any, Any] = {
    bool: Annotated[bool, Strict()],
    int: Annotated[int, Strict()],
    float: Annotated[float, Strict()],  # which takes a whole number too
    str: Annotated[str, Strict(), BeforeValidator(_path_as_text)],
}


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Yield every key below a section, with its field and value. A subsection comes before its own keys."""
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
    """Return those of `names` whose values are not the section's defaults."""
    defaults = type(section)()
    return [name for name in names if getattr(section, name) != getattr(defaults, name)]


def training_keys(config: RunConfig, *, name_inputs: Callable[[Any], Any] = without_location) -> dict[str, Any]:
    """Return the keys that decide what a run learns, with their values as config.yaml holds them.

    `name_inputs` replaces the paths of the rows and functions from Python, of which each run has its own copies.
    """
    keys: dict[str, Any] = {}
    incidental_prefixes: tuple[str, ...] = ()
    for key, field, value in walk(config):
        if field.metadata.get("incidental"):
            incidental_prefixes += (f"{key}.",)
            continue
        holds_sections = isinstance(value, list) and any(map(dataclasses.is_dataclass, value))
        if key.startswith(incidental_prefixes) or dataclasses.is_dataclass(value) or holds_sections:
            continue
        keys[key] = name_inputs(redacted(json.loads(json.dumps(value, default=str)), key))
    if not config.retain.weight:  # the prompts then only measure
        del keys["retain.path"], keys["retain.encoding"]
    if keys["data.overlong"] == "auto":  # it keeps the same rows, so a stream that it stopped can go on with `drop`
        keys["data.overlong"] = "drop"
    return keys


def changed_settings(section: Any) -> dict[str, Any]:
    """Return the keys whose values are not the defaults, as nested plain data. A method's name always counts."""
    defaults = type(section)()
    changed: dict[str, Any] = {}
    if isinstance(section, Method):
        changed["name"] = section.name
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            if inner := changed_settings(value):
                changed[field.name] = inner
        elif isinstance(value, list) and value and all(map(dataclasses.is_dataclass, value)):
            changed[field.name] = [changed_settings(item) for item in value]
        elif value != getattr(defaults, field.name):
            changed[field.name] = value
    return changed


def from_dict(values: Any, methods: Methods = METHODS) -> RunConfig:
    """Return plain data as a config, after checking every key and type.

    This imports no plugin, so a plugin's method has to be among `methods`.
    """
    return convert(values, RunConfig, "", methods)


def convert(value: Any, kind: Any, key: str, methods: Methods = METHODS) -> Any:
    """Validate plain data and return it as the type `kind`, or refuse it. `key` names the value in the refusal."""
    if dataclasses.is_dataclass(kind):
        return _convert_section(value, kind, key, methods)
    try:
        return _validator(kind).validate_python(value, context=key)
    except ValidationError as error:
        raise Refusal(_validation_message(error, key, value)) from None
    except PydanticUserError as error:  # a plugin may declare any type
        raise Refusal(f"{key} is declared as {kind}, which a config cannot hold. Declare a plain type.") from error


def _convert_section(values: Any, kind: Any, key: str, methods: Methods) -> Any:
    """Return a mapping as an instance of the dataclass `kind`. For a `Method`, its `name` chooses the class."""
    if not isinstance(values, dict):
        raise Refusal(f"{key} must be of type {kind.__name__}, and is {values!r}.")
    if kind is Method:
        name = str(values.get("name"))
        if name not in methods:
            hint = did_you_mean(name, methods)
            raise Refusal(f"There is no method {name}.{hint} If a plugin defines it, list that in plugins.")
        kind = methods[name]

    prefix = ""
    if key:
        prefix = f"{key}."
    own_names = [field.name for field in dataclasses.fields(kind)]
    unknown = [name for name in values if name not in own_names]
    if unknown:
        known = [prefix + name for name in own_names]
        if not key.startswith("plugins"):  # the key may have been put into the wrong section
            known += [other for other, _, _ in walk(RunConfig())]
        raise Refusal(unknown_key(f"{prefix}{unknown[0]}", dict.fromkeys(known)))

    hints = _type_hints(kind)
    return kind(**{name: convert(value, hints[name], prefix + name, methods) for name, value in values.items()})


@cache
def _validator(kind: Any) -> TypeAdapter[Any]:
    """Return pydantic's validator for an annotation. Building one is slow, and few annotations differ."""
    return TypeAdapter(_with_strict_scalars(kind), config=ConfigDict(arbitrary_types_allowed=True))


def _with_strict_scalars(kind: Any) -> Any:
    """Return the annotation with strict scalar types, which reject text for a number and a number for a boolean.

    pydantic's own strict mode would also refuse text for a Path, a tuple for a list and a mapping for a dataclass.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return reduce(operator.or_, map(_with_strict_scalars, arguments))
    if origin is list and arguments:
        return origin[_with_strict_scalars(arguments[0])]
    if origin is dict and arguments:  # YAML reads a name such as 1 as a number
        return origin[Any, _with_strict_scalars(arguments[1])]
    if dataclasses.is_dataclass(kind):
        return Annotated[Any, PlainValidator(lambda value, info: convert(value, kind, info.context))]
    return _STRICT_SCALARS.get(kind, kind)


def _validation_message(error: ValidationError, key: str, value: Any) -> str:
    """Return the sentence that says what pydantic found wrong with a key's value."""
    # A union has an error for each of its types. The one that got furthest is that of the type that was meant.
    found = max(error.errors(), key=lambda details: len(details["loc"]))
    if isinstance(value, dict) and found["loc"] and found["loc"][0] in value:
        key = f"{key}.{found['loc'][0]}"
    if found["type"] == "literal_error":
        return f"{key} must be one of {found['ctx']['expected']}, and is {found['input']!r}."
    if found["type"].endswith("_type"):
        expected = found["type"].removesuffix("_type").replace("string", "str")
        return f"{key} must be of type {expected}, and is {found['input']!r}."
    return f"{key} cannot be {found['input']!r}. {found['msg']}."


def to_yaml(config: RunConfig, folder: Path | None = None) -> str:
    """Return the text of config.yaml. It holds no credential; see `runner.config.credentials`.

    If it is for a `folder` that has copies of the rows and functions from Python, it names those.
    """
    stored = redacted(serialize_config(config))
    if folder:
        stored = relocated(stored, folder)
    return yaml.safe_dump(stored, sort_keys=False, allow_unicode=True)


def to_display_yaml(config: RunConfig) -> str:
    """Return the config as YAML for display, with credentials hidden even where a text only mentions them."""
    return yaml.safe_dump(without_secrets(serialize_config(config)), sort_keys=False, allow_unicode=True)


def serialize_config(config: RunConfig) -> dict[str, Any]:
    """Return the content of config.yaml, with its credentials still in it."""
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(config)}
    if config.rl_method.name not in METHODS:
        stored["plugin_method"] = method_traits(config.rl_method)
    return stored


def load_config(path: Path) -> RunConfig:
    """Return the config in a run's config.yaml, brought up to date if an earlier release wrote it.

    This runs no code that the file names. A plugin's method comes as a stand-in, until `Plugins.bind`.
    """
    stored = read_yaml(path)
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        raise Refusal(f"{path} is not a run's config: it has no format_version.")
    version = stored.pop("format_version")
    if version > FORMAT_VERSION:
        raise Refusal(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade Espalier.")

    stored = relocated(restored(stored), path.parent)
    move_renamed_keys(stored)
    traits = stored.pop("plugin_method", None)
    method = stored.get("rl_method")
    try:
        methods: Methods = METHODS
        if isinstance(traits, dict) and isinstance(method, dict):
            methods = {str(method.get("name")): placeholder_method_class(method, traits)}
        config = from_dict(stored, methods)
    except (Refusal, TypeError) as error:
        raise Refusal(f"{path} is not a valid config: {error}") from error
    fill_missing_keys(config, stored)
    return config


def check_stored_choices(config: RunConfig, path: Path) -> None:
    """Refuse the config of the file `path` if a key that has a fixed set of values holds another one.

    A stored run is opened without checking the rules again, and its file may have been edited since.
    """
    for key, field, value in walk(config):
        choices = field.metadata.get("choices")
        if not choices:
            continue
        for word in as_list(value):
            if isinstance(word, str) and word not in choices:
                raise Refusal(
                    f"{path} is not a valid config: {key} cannot be {word!r}. Set it to one of {', '.join(choices)}."
                )
