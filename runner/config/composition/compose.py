"""Composes a `RunConfig` from the presets and a command's overrides.

An override is either a selection, which chooses a preset (`adapter=qlora`), or a value (`train.lr=1e-4`). Hydra
composes the selections, and the result is cached. Plain values are applied to a copy of it, which is much faster.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.composition.hydra_errors import FILE_FORM, explain_error, unknown_key_message
from runner.config.composition.limits import check_interpolations, check_override_size
from runner.config.composition.preset_files import check_no_preset_is_shadowed, check_preset_files, search_path_entries
from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.sections.compat import DATA_KEYS
from runner.config.sections.hardware import named_hardware
from runner.config.storage import Methods, convert, from_dict, walk
from runner.core.bounded_yaml import MAX_BYTES
from runner.core.errors import Refusal, did_you_mean
from runner.core.installation import bundled_folder
from runner.core.machine import GPUS
from runner.core.overrides import override as suggested
from runner.methods.base import Method
from runner.methods.registry import METHODS

CONF = bundled_folder("conf")
SECTIONS = ("model", "adapter", "hardware", "data", "engine")
GROUPS = (*SECTIONS, "rl_method", "experiment")


def compose(overrides: Sequence[str]) -> RunConfig:
    """Return the config of the one run that these overrides describe. Its rules have not been checked yet."""
    overrides = force_add_mapping_keys(overrides)
    parsed = parse(overrides)
    for override in parsed:
        if override.is_sweep_override():
            raise Refusal(f"{override.input_line} has several values. Add -m to sweep them, or quote the value.")
        _check_deletes_nothing_required(override)

    selections = [text for text, override in zip(overrides, parsed, strict=True) if _is_selection(override)]
    methods = _register_plugin_methods(parsed)
    presets = _compose_presets(selections, methods)
    check_no_preset_is_shadowed(presets.hydra.runtime.choices, parsed, CONF)
    _check_keys(parsed, presets, methods)

    composed = _apply_values(presets, parsed)
    if composed is None:
        composed = _compose_with_hydra(overrides, methods)
    config = to_run_config(composed, methods)

    given_keys = {override.key_or_group for override in parsed}
    _reset_keys_of_replaced_paths(config, presets, parsed, methods)
    _reset_overruled_keys(config, presets, given_keys)
    if config.output_dir is None and "hydra.run.dir" in given_keys:
        config.output_dir = composed.hydra.run.dir
    return config


def to_run_config(composed: DictConfig, methods: Methods = METHODS) -> RunConfig:
    """Return what Hydra has composed as a `RunConfig`, with its interpolations resolved and its types checked."""
    if "experiment" in composed:
        raise Refusal(f"The experiment's keys are not at the top of the config. {FILE_FORM}")
    keys = [str(key) for key in composed if key != "hydra"]
    config = from_dict(_resolve_interpolations(composed, keys), methods)

    switch_words = {"true": "on", "false": "off"}  # YAML reads a bare on or off as a boolean
    for key, field, value in list(walk(config)):
        if "on" in field.metadata.get("choices", ()) and str(value).lower() in switch_words:
            section, name = key.split(".")
            setattr(getattr(config, section), name, switch_words[str(value).lower()])
    return config


def force_add_mapping_keys(overrides: Sequence[str]) -> list[str]:
    """Return the overrides with Hydra's `++` prefixed to each that sets a dict-valued key or one of its entries.

    That lets `data.columns.prompt=x` add an entry.
    """
    mapping_keys = [key for key, _, value in walk(RunConfig()) if isinstance(value, dict)]
    prefixes = tuple(f"{key}{separator}" for key in mapping_keys for separator in ".=")
    result = []
    for text in overrides:
        if text.startswith(prefixes):
            text = f"++{text}"
        result.append(text)
    return result


def parse(overrides: Sequence[str]) -> list[Override]:
    """Return the overrides as Hydra's parser reads them, or refuse one that it cannot read."""
    return [_parse_override(text) for text in overrides]


def register_schemas() -> None:
    """Put the config's dataclasses into Hydra's store, where the presets' `defaults` find them."""
    store = ConfigStore.instance()
    defaults = RunConfig()
    root = {field.name: getattr(defaults, field.name) for field in dataclasses.fields(defaults)}
    store.store(name="schema", node={key: value for key, value in root.items() if key not in GROUPS})
    for group in SECTIONS:
        store.store(group=group, name="schema", node=root[group])
    for name, method in METHODS.items():
        store.store(group="rl_method", name=f"{name}_schema", node=method)
    store.store(group="rl_method", name="open_schema", node={"name": ""})


@lru_cache(maxsize=32768)
def _parse_override(text: str) -> Override:
    """Parse one override. The parser is slow, and the jobs of a sweep share most of theirs."""
    check_override_size(text)
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        key, equals, value = text.partition("=")
        hint = "Write KEY=VALUE."
        if equals:
            hint = f"Quote the value for Hydra too: {suggested(key, value)}"
        raise Refusal(f"Cannot read the override {text}. {hint}") from error


def _is_selection(override: Override) -> bool:
    """True if the override chooses a preset, or says where presets are found."""
    key = override.key_or_group
    return key in GROUPS or key == "hydra.searchpath" or key.startswith("hydra/")


def _check_deletes_nothing_required(override: Override) -> None:
    """Refuse an override that deletes a key, or that leaves a group without a preset."""
    key = override.key_or_group
    if key in (*SECTIONS, "rl_method") and (override.is_delete() or not isinstance(override.value(), str)):
        raise Refusal(
            f"{override.input_line}: a run needs one {key}. Name a preset with {key}=NAME; --help lists them."
        )
    if override.is_delete() and key in (name for name, _, _ in walk(RunConfig())):
        raise Refusal(f"{override.input_line}: a run needs the key {key}. Give it a value instead, such as {key}=null.")


def _register_plugin_methods(parsed: Sequence[Override]) -> Methods:
    """Put the plugins' methods into Hydra's store, and return them together with the built-in ones.

    A plugin can define the run's method, so `plugins` is composed first, with an `rl_method` that takes any key.
    """
    sections = [override.key_or_group.partition(".")[0] for override in parsed]
    has_search_path = any(override.key_or_group == "hydra.searchpath" for override in parsed)
    may_have_plugins = "plugins" in sections or "experiment" in sections or has_search_path
    if not may_have_plugins:
        return METHODS

    relevant = []
    for override, section in zip(parsed, sections, strict=True):
        if section == "plugins" or (_is_selection(override) and section != "rl_method"):
            relevant.append(override.input_line or "")
    composed = _compose_with_hydra([*relevant, "rl_method=open_schema"])
    if not isinstance(composed.plugins, ListConfig):
        raise Refusal(f"plugins is a list. Write {suggested('plugins', [composed.plugins])}")

    methods = Plugins(_resolve_interpolations(composed, ["plugins"])["plugins"]).methods
    for name in methods.keys() - METHODS.keys():
        # As plain values, so that a SLURM job can unpickle Hydra's state before it has imported the plugin.
        for option in (name, f"{name}_schema"):
            ConfigStore.instance().store(group="rl_method", name=option, node=dataclasses.asdict(methods[name]()))
    return methods


def _compose_presets(selections: Sequence[str], methods: Methods = METHODS) -> DictConfig:
    """Return the chosen presets, composed without any values. The result is shared, and must not be changed.

    Hydra takes a third of a second for this, so it is cached for as long as the preset files stay the same.
    """
    search_path = search_path_entries(parse(selections))
    if not all(entry.startswith("file://") for entry in search_path):
        return _compose_with_hydra(selections, methods)

    folders = [CONF, *(Path(entry.removeprefix("file://")).resolve() for entry in search_path)]
    file_contents = []
    for folder in folders:
        for pattern in ("*.yaml", "*/*.yaml", "*/*/*.yaml"):
            for file in folder.glob(pattern):
                if file.is_file() and file.stat().st_size <= MAX_BYTES:
                    file_contents.append((file, file.read_bytes()))
    method_items: tuple[tuple[str, Any], ...] = tuple(methods.items())
    return _compose_presets_cached(tuple(selections), method_items, tuple(file_contents))


@lru_cache(maxsize=128)
def _compose_presets_cached(
    selections: tuple[str, ...], methods: tuple[tuple[str, type[Method]], ...], file_contents: object
) -> DictConfig:
    """Compose the selections with Hydra. `file_contents` is only a part of the cache's key."""
    return _compose_with_hydra(selections, dict(methods))


def _check_keys(parsed: Sequence[Override], presets: DictConfig, methods: Methods) -> None:
    """Refuse all the overrides of unknown keys at once.

    Hydra would stop at the first and suggest adding it with `+`, after which nothing would read it.
    """
    method_name = presets.rl_method.name
    defaults = RunConfig(rl_method=convert({"name": method_name}, Method, "rl_method", methods))
    known = {key: value for key, _, value in walk(defaults)} | {"experiment": None}
    container_prefixes = [f"{key}." for key, value in known.items() if isinstance(value, dict | list)]
    unchecked_prefixes = ("hydra.", "hydra/", *container_prefixes)

    messages = []
    for override in parsed:
        key = override.key_or_group
        if key not in known and not key.startswith(unchecked_prefixes):
            messages.append(unknown_key_message(key, method_name, list(known), methods))
    if messages:
        raise Refusal("\n".join(messages))


def _apply_values(presets: DictConfig, parsed: Sequence[Override]) -> DictConfig | None:
    """Return a copy of the presets with the plain KEY=VALUE overrides applied, or None to fall back to Hydra.

    The fallback is for overrides that only Hydra can apply, and for invalid ones, so that Hydra reports the error.
    """
    values = [override for override in parsed if not _is_selection(override)]
    for override in values:
        key = override.key_or_group
        if override.is_add() or override.is_delete() or override.package or key.startswith("hydra"):
            return None

    composed = OmegaConf.masked_copy(presets, [str(key) for key in presets if key != "hydra"])
    OmegaConf.set_struct(composed, True)
    try:
        for override in values:
            OmegaConf.update(composed, override.key_or_group, override.value(), force_add=override.is_force_add())
    except (OmegaConfBaseException, ValueError, IndexError, RecursionError):
        return None
    if "${hydra" in str(composed):
        return None
    return composed


def _compose_with_hydra(overrides: Sequence[str], methods: Methods = METHODS) -> DictConfig:
    """Return Hydra's composition of the overrides, and turn its errors into refusals."""
    # `+experiment=x` is many people's habit, and here the group is already in the defaults.
    overrides = [re.sub(rf"^\+(?=({'|'.join(GROUPS)})=)", "", text) for text in overrides]
    check_preset_files(parse(overrides), CONF)
    try:
        with _initialized_hydra():
            return hydra.compose("config", overrides, return_hydra_config=True)
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = [option for option in error.options or [] if not option.endswith("schema")]
        if group == "hardware" and name.lower() not in options:
            hardware = named_hardware(name)  # a name such as 4xh200 needs no file
            if hardware is not None:
                ConfigStore.instance().store(group=group, name=name, node=hardware)
                return _compose_with_hydra(overrides, methods)
        if not options:
            raise Refusal(f"There is no preset {error.missing_cfg_file}. --help lists the presets.") from error
        raise Refusal(_unknown_preset_message(group, name, options, methods)) from error
    except Exception as error:  # when Hydra fails to word another library's error, it may raise any kind
        message = explain_error(error, methods)
        if message is None:
            raise
        raise Refusal(message) from error


@contextmanager
def _initialized_hydra() -> Iterator[None]:
    """Register the schemas, and keep Hydra initialized on the built-in presets for the block, unless it already is."""
    register_schemas()
    if GlobalHydra.instance().is_initialized():  # inside a sweep
        yield
    else:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3", job_name="espalier"):
            yield


def _unknown_preset_message(group: str, name: str, options: list[str], methods: Methods) -> str:
    """Return the message for a `group=name` that is none of the `options` that Hydra found."""
    store = ConfigStore.instance()
    if group in ("rl_method", "hardware", "experiment") and group in store.repo:
        # The store keeps what earlier runs added to it, which is not on offer.
        stored = {entry.removesuffix(".yaml") for entry in store.list(group)}
        options = [option for option in options if option in methods or option not in stored]

    alternative = ""
    if group in ("model", "data"):
        alternative = f" For any other {group}, set {group}.path."
    elif group == "hardware":
        alternative = f" Or name a count and a GPU, as in hardware=4xh200, of: {', '.join(gpu.name for gpu in GPUS)}."
    elif group == "rl_method":
        alternative = " If a plugin defines it, list that in plugins."
    hint = did_you_mean(name, options, prefix=f"{group}=")
    return f"There is no {group}={name}.{hint} The options are {', '.join(options)}.{alternative}"


def _resolve_interpolations(composed: DictConfig, keys: list[str]) -> Any:
    """Return these top-level keys as plain data, with each `${...}` replaced by its value."""
    check_interpolations(OmegaConf.to_container(composed))
    try:
        return OmegaConf.to_container(OmegaConf.masked_copy(composed, keys), resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, RecursionError) as error:
        raise Refusal(explain_error(error, METHODS)) from error


def _reset_keys_of_replaced_paths(
    config: RunConfig, presets: DictConfig, parsed: Sequence[Override], methods: Methods
) -> None:
    """Reset the keys that describe a preset's own model or data, such as its revision, if its path was replaced.

    The path may have been replaced by the command, or by an experiment that builds on the preset.
    """
    choices = presets.hydra.runtime.choices
    layers = [presets]  # from the bottom up
    if choices.get("experiment"):
        search_path = [override.input_line or "" for override in parsed if override.key_or_group == "hydra.searchpath"]
        layers.insert(0, _compose_presets([*search_path, f"model={choices.model}", f"data={choices.data}"]))

    for name in ("model", "data"):
        section = getattr(config, name)
        replaced = [to_run_config(layer, methods) for layer in layers if layer[name].path != section.path]
        if replaced:
            _reset_inherited_keys(name, section, getattr(replaced[-1], name), parsed)


def _reset_inherited_keys(name: str, section: Any, preset: Any, parsed: Sequence[Override]) -> None:
    """Reset in `section` the `source=True` keys whose value came from `preset` and not from an override.

    `name` is the section's key in the config.
    """
    for field in dataclasses.fields(section):
        if not field.metadata.get("source"):
            continue
        key = f"{name}.{field.name}"
        value = getattr(section, field.name)
        inherited = getattr(preset, field.name)
        given = [override for override in parsed if f"{override.key_or_group}.".startswith(f"{key}.")]

        if isinstance(value, dict):  # a mapping loses only the entries that it inherited
            named = _overridden_entries(key, given)
            kept = {
                entry: item for entry, item in value.items() if entry in named or (entry, item) not in inherited.items()
            }
            setattr(section, field.name, kept)
        elif not given and value == inherited:
            setattr(section, field.name, getattr(type(section)(), field.name))


def _overridden_entries(key: str, overrides: Sequence[Override]) -> set[Any]:
    """Return the entry names that the overrides set in the mapping `key`, as `key.entry=x` or `key={entry:x}`."""
    entries: set[Any] = set()
    for override in overrides:
        entries.add(override.key_or_group.removeprefix(f"{key}."))
        value = override.value()
        if isinstance(value, dict):
            entries.update(value)
    return entries


def _reset_overruled_keys(config: RunConfig, presets: DictConfig, given: set[str]) -> None:
    """Reset in `config` the preset values that conflict with the keys `given` on the command line.

    A preset's GPU name, memory and dtypes do not hold for another GPU. Its `train.batch_tokens` yields to a given
    `train.batch_size`. How a stored run read its files does not apply to other data.
    """
    hardware = config.hardware
    if hardware.gpu and presets.hardware.gpu not in (None, hardware.gpu):
        for name in ("name", "memory_gib", "dtypes"):
            if f"hardware.{name}" not in given:
                setattr(hardware, name, getattr(type(hardware)(), name))
    if "train.batch_size" in given and "train.batch_tokens" not in given:
        config.train.batch_tokens = None
    if config.data.path != presets.data.path or "data.mix" in given:
        for name in DATA_KEYS:
            if f"compat.{name}" not in given:
                setattr(config.compat, name, False)
