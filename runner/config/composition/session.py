"""Sets Hydra up for one command's sources, lets it compose, and turns its errors into refusals."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins as HydraPlugins
from hydra.errors import MissingConfigException
from omegaconf import DictConfig

from runner.config.composition.callers_hydra import without_callers_hydra
from runner.config.composition.hydra_errors import explain_error
from runner.config.composition.parsing import lines, parse
from runner.config.composition.primary import BUILT_IN_SETTINGS, built_in_primary, with_own_search_path
from runner.config.composition.sources import CONF, SECTIONS, SOURCE_KEYS, VARS, Sources, read_sources
from runner.config.composition.user_files import UserFolder, UserFoldersFirst, active_sources
from runner.config.schema import RunConfig
from runner.config.sections.hardware import named_hardware
from runner.config.storage import Methods
from runner.core.bounded_yaml import MAX_BYTES
from runner.core.errors import Refusal, did_you_mean
from runner.core.machine import GPUS
from runner.methods.base import Method
from runner.methods.registry import METHODS

VERSION_BASE = "1.3"


def sources_of(overrides: Sequence[str]) -> Sources:
    """Return all the places from which these overrides take their presets."""
    return with_own_search_path(read_sources(parse(overrides)))


def without_source_keys(parsed: Sequence[Override]) -> list[Override]:
    """Return the overrides that Hydra is given. The others have gone into the `Sources`."""
    return [override for override in parsed if override.key_or_group not in SOURCE_KEYS]


def register_schemas() -> None:
    """Put the config's dataclasses into Hydra's store, where the presets' `defaults` find them."""
    store = ConfigStore.instance()
    defaults = RunConfig()
    root = {field.name: getattr(defaults, field.name) for field in dataclasses.fields(defaults)}
    del root["rl_method"]  # its class depends on the preset
    store.store(name="schema", node=root | {VARS: {}})
    for group in SECTIONS:
        store.store(group=group, name="schema", node=root[group])
    for name, method in METHODS.items():
        store.store(group="rl_method", name=f"{name}_schema", node=method)
    store.store(group="rl_method", name="open_schema", node={"name": ""})
    settings = {key: value for key, value in built_in_primary().items() if key != "defaults"}
    store.store(name=BUILT_IN_SETTINGS, node=settings)


@cache
def _register_plugins() -> None:
    """Register our plugins with Hydra, once in a process."""
    HydraPlugins.instance().register(UserFolder)
    HydraPlugins.instance().register(UserFoldersFirst)


@contextmanager
def using_sources(sources: Sources) -> Iterator[None]:
    """Let the block start a Hydra that reads these sources. A Hydra that the caller has started is set aside."""
    _register_plugins()
    token = active_sources.set(sources)
    try:
        with without_callers_hydra():
            register_schemas()  # each time, because a Hydra app that calls us may use the same names
            yield
    finally:
        active_sources.reset(token)


@contextmanager
def hydra_session(sources: Sources) -> Iterator[None]:
    """Keep Hydra initialized on these sources and the built-in presets for the block."""
    with using_sources(sources), hydra.initialize_config_dir(str(CONF), "espalier", version_base=VERSION_BASE):
        yield


def compose_with_hydra(parsed: Sequence[Override], sources: Sources, methods: Methods = METHODS) -> DictConfig:
    """Return Hydra's composition of the overrides, with the `hydra` section, and turn its errors into refusals."""
    try:
        with hydra_session(sources):
            return hydra.compose(sources.primary_name, lines(without_source_keys(parsed)), return_hydra_config=True)
    except Refusal:
        raise
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = [option for option in error.options or [] if not option.endswith("schema")]
        if group == "hardware" and name.lower() not in options:
            hardware = named_hardware(name)  # a name such as 4xh200 needs no file
            if hardware is not None:
                ConfigStore.instance().store(group=group, name=name, node=hardware)
                return compose_with_hydra(parsed, sources, methods)
        if not options:
            raise Refusal(f"There is no preset {error.missing_cfg_file}. --help lists the presets.") from error
        raise Refusal(_unknown_preset_message(group, name, options, methods)) from error
    except Exception as error:  # when Hydra fails to word another library's error, it may raise any kind
        message = explain_error(error, methods)
        if message is None:
            raise
        raise Refusal(message) from error


def compose_presets(selections: Sequence[Override], sources: Sources, methods: Methods = METHODS) -> DictConfig:
    """Return the chosen presets, composed without any values. The result is shared, and must not be changed.

    Hydra takes a third of a second for this, so it is cached for as long as the preset files stay the same.
    """
    files = []
    if sources.primary is not None:
        files.append(sources.primary)
    for folder in (CONF, *sources.folders):
        for pattern in ("*.yaml", "*/*.yaml", "*/*/*.yaml"):
            files += folder.glob(pattern)
    contents = [(file, file.read_bytes()) for file in files if file.is_file() and file.stat().st_size <= MAX_BYTES]
    method_items: tuple[tuple[str, Any], ...] = tuple(methods.items())
    return _compose_presets_cached(tuple(lines(selections)), sources, method_items, tuple(contents))


@lru_cache(maxsize=128)
def _compose_presets_cached(
    selections: tuple[str, ...], sources: Sources, methods: tuple[tuple[str, type[Method]], ...], file_contents: object
) -> DictConfig:
    """Compose the selections with Hydra. `file_contents` is only a part of the cache's key."""
    return compose_with_hydra(parse(selections), sources, dict(methods))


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
