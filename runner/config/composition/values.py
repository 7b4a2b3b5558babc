"""Checks the overrides that are no choice of a preset, and applies them: `KEY=VALUE`, with `+` or `++`, and `~KEY`.

Every key of a run exists from the start, so `+` and `++` only set it, and `~` puts it back to its default. In a
mapping such as `data.columns` or `vars`, they add and remove entries as in any Hydra app.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict

from runner.config.composition.hydra_errors import own_key_advice, unknown_key_message
from runner.config.composition.parsing import parse
from runner.config.composition.primary import built_in_primary
from runner.config.composition.sources import AUTO, GROUPS, HYDRA_FOLDER_KEYS, NAMED_GROUPS, SECTIONS, VARS, Sources
from runner.config.schema import RunConfig
from runner.config.storage import Methods, convert, walk
from runner.core.errors import Refusal, did_you_mean
from runner.core.overrides import override as suggested
from runner.methods.base import Method

# These are in the defaults list already, where Hydra would refuse the habit of `+experiment=NAME`.
LISTED_GROUPS = (*GROUPS, "hydra/launcher", "hydra/sweeper")
ABSENT = object()

# The parts of the `hydra` section that cannot be deleted, each with the override that restores its default.
_HYDRA_DEFAULTS = {
    **dict.fromkeys(("hydra.launcher", "hydra/launcher"), "hydra/launcher=basic"),
    **dict.fromkeys(("hydra.sweeper", "hydra/sweeper"), "hydra/sweeper=basic"),
    "hydra.run": f"hydra.run.dir={AUTO}",
    "hydra.sweep": f"hydra.sweep.dir={AUTO} hydra.sweep.subdir={AUTO}",
}
_MAPPING_KEYS = [key for key, _, value in walk(RunConfig()) if isinstance(value, dict)]
_MAPPING_PREFIXES = tuple(f"{key}{separator}" for key in _MAPPING_KEYS for separator in ".=")


def normalized(overrides: Sequence[str]) -> list[Override]:
    """Parse the overrides in the stricter form that Hydra accepts.

    A group loses its `+`. A mapping's entry gets `++`, so that `data.columns.prompt=x` can add it.
    """
    texts = []
    for text in overrides:
        if text.startswith(_MAPPING_PREFIXES):
            text = f"++{text}"
        elif text.lstrip("+").partition("=")[0] in LISTED_GROUPS:
            text = text.lstrip("+")
        texts.append(text)
    return parse(texts)


def is_selection(override: Override, sources: Sources) -> bool:
    """True if the override chooses a preset, of one of our groups, of Hydra's or of the user's own."""
    key = override.key_or_group
    if key in GROUPS or key.startswith("hydra/"):
        return True
    return "." not in key and not isinstance(override.value(), dict) and sources.has_group(key)


def is_hydra_value(override: Override) -> bool:
    """True if the override sets a key of the `hydra` section."""
    return override.key_or_group.startswith("hydra.")


def unread_hydra_keys(settings: DictConfig) -> list[str]:
    """Return the keys that are set in a `hydra` section, and that only a job started by Hydra itself would follow."""
    return [f"hydra.{key}" for key in ("callbacks", "job.env_set", "job.chdir") if OmegaConf.select(settings, key)]


def with_add_as_set(override: Override) -> Override:
    """Return `+KEY=VALUE` as `++KEY=VALUE`, which Hydra also takes for a key that has a value."""
    if override.is_add():
        return parse([f"+{override.input_line}"])[0]
    return override


def raw_value(config: DictConfig, key: str) -> Any:
    """Return a key's value as plain data with its `${...}` unresolved, or `ABSENT`."""
    section = key.partition(".")[0]
    if section not in config.keys():  # noqa: SIM118 - `in config` is false for a value of ???
        return ABSENT
    value: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, [section]))
    for name in key.split("."):
        if isinstance(value, list):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            return ABSENT
        value = {str(entry): item for entry, item in value.items()}.get(name, ABSENT)
    return value


def check_has_every_group(parsed: Sequence[Override]) -> None:
    """Refuse an override that leaves a group without a preset, or deletes its name or a part that Hydra needs."""
    for override in parsed:
        key = override.key_or_group
        group = key.removesuffix(".name")
        if override.is_delete() and key in _HYDRA_DEFAULTS:
            raise Refusal(f"{override.input_line}: Hydra needs {key}. For the default, write {_HYDRA_DEFAULTS[key]}")
        if key in (*SECTIONS, "rl_method"):
            is_refused = override.is_delete() or not isinstance(override.value(), str)
        else:
            is_refused = group in NAMED_GROUPS and override.is_delete()
        if not is_refused:
            continue
        defaults = [entry for entry in built_in_primary()["defaults"] if isinstance(entry, dict)]
        advice = f"Write {group}={next(entry[group] for entry in defaults if group in entry)} for the default"
        if group == "adapter":
            advice = "Write adapter=none to train all weights"
        raise Refusal(f"{override.input_line}: a run needs one {group}. {advice}; --help lists the other presets.")


def default_config(presets: DictConfig, methods: Methods) -> RunConfig:
    """Return a config with every key at its default, for the method that the presets have chosen."""
    name = raw_value(presets, "rl_method.name")
    if name is ABSENT:
        raise Refusal("The rl_method preset names no method. Let it extend one, as with `defaults: [dpo]`.")
    return RunConfig(rl_method=convert({"name": name}, Method, "rl_method", methods))


def check_keys(values: Sequence[Override], presets: DictConfig, methods: Methods) -> None:
    """Refuse all the overrides of unknown keys at once.

    Hydra would stop at the first and suggest adding it with `+`, after which nothing would read it.
    """
    defaults = default_config(presets, methods)
    known = {key: value for key, _, value in walk(defaults)} | {"experiment": None}
    container_prefixes = [f"{key}." for key, value in known.items() if isinstance(value, dict | list)]
    unchecked_prefixes = ("hydra.", f"{VARS}.", *container_prefixes)

    messages = []
    for override in values:
        key = override.key_or_group
        if key == "rl_method.name" and override.value() != defaults.rl_method.name:
            # It would get the keys and the defaults of the method that the preset has chosen.
            raise Refusal(f"A method is chosen as a preset. Write {suggested('rl_method', override.value())}")
        if key in (*known, VARS) or key.startswith(unchecked_prefixes):
            continue
        message = unknown_key_message(key, defaults.rl_method.name, list(known), methods)
        if key.partition(".")[0] not in known and not override.is_delete():
            message += own_key_advice(key, override.value())
        messages.append(message)
    if messages:
        raise Refusal("\n".join(messages))
    _check_own_keys(values, presets)


def _check_own_keys(values: Sequence[Override], presets: DictConfig) -> None:
    """Refuse `vars.NAME=VALUE` for a name that nothing defines, which may be a misspelling of one that is used."""
    added: list[str] = []
    for override in values:
        key = override.key_or_group
        if key == VARS and not override.is_delete() and not isinstance(override.value(), dict):
            raise Refusal(f"{VARS} is a mapping of your own keys. Add one as +{VARS}.NAME=VALUE.")
        if key.partition(".")[0] != VARS or override.is_delete():
            continue
        if override.is_add() or override.is_force_add():
            added.append(f"{key}.")
        elif not f"{key}.".startswith(tuple(added)) and raw_value(presets, key) is ABSENT:
            hint = did_you_mean(key.removeprefix(f"{VARS}."), map(str, presets[VARS] or ()), prefix=f"{VARS}.")
            addition = suggested(f"+{key}", override.value())
            raise Refusal(f"There is no key {key}.{hint} To add it, write {addition}")


def apply_value(config: DictConfig, override: Override, defaults: RunConfig) -> None:
    """Apply one override to `config`. An invalid value raises OmegaConf's error."""
    if override.is_delete():
        _delete(config, override, defaults)
        return
    may_add = override.is_add() or override.is_force_add()
    OmegaConf.update(config, override.key_or_group, override.value(), force_add=may_add)


def _delete(config: DictConfig, override: Override, defaults: RunConfig) -> None:
    """Apply `~KEY` or `~KEY=VALUE`: put one of our keys back to its default, or remove an entry."""
    key = override.key_or_group
    current = raw_value(config, key)
    default_values: dict[str, Any] = {name: value for name, _, value in walk(defaults)} | {VARS: {}}
    default_values |= dict.fromkeys(HYDRA_FOLDER_KEYS, AUTO)
    if current is ABSENT and key not in default_values:
        raise Refusal(f"{override.input_line}: there is no {key} to remove. Leave the override out.")
    if override.value() is not None and override.value() != current:
        raise Refusal(
            f"{override.input_line}: {key} has another value. Write '~{key}' to remove it whatever its value."
        )

    parent_key, _, name = key.rpartition(".")
    parent = OmegaConf.select(config, parent_key)
    if key in default_values:
        with open_dict(parent):
            parent[name] = default_values[key]
    elif isinstance(parent, ListConfig):
        del parent[int(name)]
    elif dataclasses.is_dataclass(entry_type := OmegaConf.get_type(parent)):  # such as an entry of data.mix
        parent[name] = getattr(entry_type(), name, None)
    else:
        with open_dict(parent):
            del parent[next(entry for entry in parent if str(entry) == name)]
