"""Overrides in, RunConfig out."""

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

import runner
from runner.config.composition.hydra_errors import FILE_FORM, explain, unknown_among_methods
from runner.config.composition.limits import check_interpolations, check_override_size
from runner.config.composition.preset_files import check_none_is_hidden, check_preset_files
from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.sections.hardware import named_hardware
from runner.config.storage import Methods, convert, from_dict, walk
from runner.core.bounded_yaml import MAX_BYTES
from runner.core.errors import Refusal, did_you_mean
from runner.core.gpus import GPUS
from runner.core.overrides import override as suggested
from runner.methods.base import Method
from runner.methods.registry import METHODS

_PACKAGE = Path(runner.__file__).parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
SECTIONS = ("model", "adapter", "hardware", "data", "engine")
GROUPS = (*SECTIONS, "rl_method", "experiment")


def register_schemas() -> None:
    store, defaults = ConfigStore.instance(), RunConfig()
    root = {field.name: getattr(defaults, field.name) for field in dataclasses.fields(defaults)}
    store.store(name="schema", node={key: value for key, value in root.items() if key not in GROUPS})
    for group in SECTIONS:
        store.store(group=group, name="schema", node=root[group])
    for name, method in METHODS.items():
        store.store(group="rl_method", name=f"{name}_schema", node=method)
    store.store(group="rl_method", name="open_schema", node={"name": ""})


@contextmanager
def _hydra() -> Iterator[None]:
    register_schemas()
    if GlobalHydra.instance().is_initialized():  # inside a sweep
        yield
    else:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3", job_name="espalier"):
            yield


def parse(overrides: Sequence[str]) -> list[Override]:
    return [_parse(text) for text in overrides]


@lru_cache(maxsize=32768)
def _parse(text: str) -> Override:
    check_override_size(text)
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        key, equals, value = text.partition("=")
        hint = f"Quote the value for Hydra too: {suggested(key, value)}" if equals else "Write KEY=VALUE."
        raise Refusal(f"Cannot read the override {text}. {hint}") from error


def with_open_mappings(overrides: Sequence[str]) -> list[str]:
    """Lets `data.columns.prompt=x` and the like add an entry without Hydra's `+`."""
    mappings = tuple(key for key, _, value in walk(RunConfig()) if isinstance(value, dict))
    return [
        f"++{text}" if any(text.startswith((f"{key}.", f"{key}=")) for key in mappings) else text for text in overrides
    ]


def compose(overrides: Sequence[str]) -> RunConfig:
    overrides = with_open_mappings(overrides)
    parsed = parse(overrides)
    for override in parsed:
        if override.is_sweep_override():
            raise Refusal(f"{override.input_line} has several values. Add -m to sweep them, or quote the value.")
        _check_is_kept(override)
    selections = [text for text, override in zip(overrides, parsed, strict=True) if _is_selection(override)]
    methods = _register_plugin_methods(parsed)
    presets = _presets(selections, methods)
    check_none_is_hidden(presets.hydra.runtime.choices, parsed, CONF)
    _check_keys(parsed, presets, methods)
    composed = _with_values(presets, parsed) or _compose(overrides, methods)
    config = to_run_config(composed, methods)
    _forget_replaced_sources(config, presets, parsed, methods)
    _forget_what_is_overruled(config, presets, {override.key_or_group for override in parsed})
    if config.output_dir is None and any(override.key_or_group == "hydra.run.dir" for override in parsed):
        config.output_dir = composed.hydra.run.dir
    return config


def _check_is_kept(override: Override) -> None:
    key = override.key_or_group
    if key in (*SECTIONS, "rl_method") and (override.is_delete() or not isinstance(override.value(), str)):
        raise Refusal(
            f"{override.input_line}: a run needs one {key}. Name a preset with {key}=NAME; --help lists them."
        )
    if override.is_delete() and key in (name for name, _, _ in walk(RunConfig())):
        raise Refusal(f"{override.input_line}: a run needs the key {key}. Give it a value instead, such as {key}=null.")


def _register_plugin_methods(parsed: Sequence[Override]) -> Methods:
    """Plugins can define the method, so they are read first, with an `rl_method` that takes any key."""
    sections = [override.key_or_group.partition(".")[0] for override in parsed]
    if not {"plugins", "experiment"} & set(sections) and all(o.key_or_group != "hydra.searchpath" for o in parsed):
        return METHODS
    relevant = [
        override.input_line or ""
        for override, section in zip(parsed, sections, strict=True)
        if section == "plugins" or (_is_selection(override) and section != "rl_method")
    ]
    composed = _compose([*relevant, "rl_method=open_schema"])
    if not isinstance(composed.plugins, ListConfig):
        raise Refusal(f"plugins is a list. Write {suggested('plugins', [composed.plugins])}")
    methods = Plugins(_resolved(composed, ["plugins"])["plugins"]).methods
    for name in methods.keys() - METHODS.keys():
        # As plain values, so that a SLURM job can unpickle Hydra's state before it has imported the plugin.
        for option in (name, f"{name}_schema"):
            ConfigStore.instance().store(group="rl_method", name=option, node=dataclasses.asdict(methods[name]()))
    return methods


def _resolved(composed: DictConfig, keys: list[str]) -> Any:
    check_interpolations(OmegaConf.to_container(composed))
    try:
        return OmegaConf.to_container(OmegaConf.masked_copy(composed, keys), resolve=True, throw_on_missing=True)
    except (OmegaConfBaseException, RecursionError) as error:
        raise Refusal(explain(error, METHODS)) from error


def to_run_config(composed: DictConfig, methods: Methods = METHODS) -> RunConfig:
    if "experiment" in composed:
        raise Refusal(f"The experiment's keys are not at the top of the config. {FILE_FORM}")
    config = from_dict(_resolved(composed, [str(key) for key in composed if key != "hydra"]), methods)
    for key, field, value in list(walk(config)):
        # YAML reads a bare on or off as a boolean.
        if "on" in field.metadata.get("choices", ()) and str(value).lower() in ("true", "false"):
            section, name = key.split(".")
            setattr(getattr(config, section), name, "on" if str(value).lower() == "true" else "off")
    return config


def _is_selection(override: Override) -> bool:
    key = override.key_or_group
    return key in GROUPS or key == "hydra.searchpath" or key.startswith("hydra/")


def _presets(selections: Sequence[str], methods: Methods = METHODS) -> DictConfig:
    """The chosen presets alone, not to be changed. Hydra takes a third of a second for them, so a sweep asks once."""
    paths = [override.value() for override in parse(selections) if override.key_or_group == "hydra.searchpath"]
    entries = [str(entry) for listed in paths for entry in (listed if isinstance(listed, list) else [listed])]
    if not all(entry.startswith("file://") for entry in entries):
        return _compose(selections, methods)
    folders = [CONF, *(Path(entry.removeprefix("file://")).resolve() for entry in entries)]
    files = [
        file for folder in folders for pattern in ("*.yaml", "*/*.yaml", "*/*/*.yaml") for file in folder.glob(pattern)
    ]
    state = tuple((file, file.read_bytes()) for file in files if file.is_file() and file.stat().st_size <= MAX_BYTES)
    known: tuple[tuple[str, Any], ...] = tuple(methods.items())
    return _presets_once(tuple(selections), known, state)


@lru_cache(maxsize=128)
def _presets_once(
    selections: tuple[str, ...], methods: tuple[tuple[str, type[Method]], ...], state_of_files: object
) -> DictConfig:
    return _compose(selections, dict(methods))


def _with_values(presets: DictConfig, parsed: Sequence[Override]) -> DictConfig | None:
    """The presets with plain KEY=VALUE overrides applied. None where Hydra has to do it, or to word the error."""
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
    return None if "${hydra" in str(composed) else composed


def _compose(overrides: Sequence[str], methods: Methods = METHODS) -> DictConfig:
    # `+experiment=x` is many people's habit, and here the group is already in the defaults.
    overrides = [re.sub(rf"^\+(?=({'|'.join(GROUPS)})=)", "", text) for text in overrides]
    check_preset_files(parse(overrides), CONF)
    try:
        with _hydra():
            return hydra.compose("config", overrides, return_hydra_config=True)
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = [option for option in error.options or [] if not option.endswith("schema")]
        if group == "hardware" and name.lower() not in options and (hardware := named_hardware(name)):
            ConfigStore.instance().store(group=group, name=name, node=hardware)
            return _compose(overrides, methods)
        if not options:
            raise Refusal(f"There is no preset {error.missing_cfg_file}. --help lists the presets.") from error
        other = f" For any other {group}, set {group}.path." if group in ("model", "data") else ""
        if group in ("rl_method", "hardware", "experiment") and group in ConfigStore.instance().repo:
            # The store keeps what earlier runs added to it.
            stored = {entry.removesuffix(".yaml") for entry in ConfigStore.instance().list(group)}
            options = [option for option in options if option in methods or option not in stored]
        if group == "hardware":
            other = f" Or name a count and a GPU, as in hardware=4xh200, of: {', '.join(gpu.name for gpu in GPUS)}."
        if group == "rl_method":
            other = " If a plugin defines it, list that in plugins."
        hint = did_you_mean(name, options, prefix=f"{group}=")
        raise Refusal(f"There is no {group}={name}.{hint} The options are {', '.join(options)}.{other}") from error
    # When Hydra fails to word another library's error, it raises whatever that took.
    except Exception as error:
        if (message := explain(error, methods)) is None:
            raise
        raise Refusal(message) from error


def _check_keys(parsed: Sequence[Override], presets: DictConfig, methods: Methods) -> None:
    """Hydra stops at the first unknown key and suggests adding it with `+`, after which nothing would read it."""
    defaults = RunConfig(rl_method=convert({"name": presets.rl_method.name}, Method, "rl_method", methods))
    known = {key: value for key, _, value in walk(defaults)} | {"experiment": None}
    containers = tuple(f"{key}." for key, value in known.items() if isinstance(value, dict | list))
    free = ("hydra.", "hydra/", *containers)
    unknown = [o.key_or_group for o in parsed if o.key_or_group not in known and not o.key_or_group.startswith(free)]
    if unknown:
        name = presets.rl_method.name
        raise Refusal("\n".join(unknown_among_methods(key, name, list(known), methods) for key in unknown))


def _forget_what_is_overruled(config: RunConfig, presets: DictConfig, given: set[str]) -> None:
    """Reset the keys of the presets that the command's own keys, which are `given`, have made pointless.

    What a preset says of its own GPU does not hold for another, nor its batch in tokens beside one in rows. A stored
    run's guess of the encoding does not apply to other data.
    """
    hardware = config.hardware
    if hardware.gpu and presets.hardware.gpu not in (None, hardware.gpu):
        for name in ("name", "memory_gib", "dtypes"):
            if f"hardware.{name}" not in given:
                setattr(hardware, name, getattr(type(hardware)(), name))
    if "train.batch_size" in given and "train.batch_tokens" not in given:
        config.train.batch_tokens = None
    if config.data.path != presets.data.path and "compat.guess_encoding" not in given:
        config.compat.guess_encoding = False


def _forget_replaced_sources(
    config: RunConfig, presets: DictConfig, parsed: Sequence[Override], methods: Methods
) -> None:
    """A preset's revision, columns or evaluation file describe its own path, and go when that is replaced."""
    choices = presets.hydra.runtime.choices
    layers = [presets]
    if choices.get("experiment"):
        search_path = [o.input_line or "" for o in parsed if o.key_or_group == "hydra.searchpath"]
        layers.insert(0, _presets([*search_path, f"model={choices.model}", f"data={choices.data}"]))
    for name in ("model", "data"):
        section = getattr(config, name)
        replaced = [
            getattr(to_run_config(layer, methods), name) for layer in layers if layer[name].path != section.path
        ]
        if not replaced:
            continue
        for field in dataclasses.fields(section):
            key, value = f"{name}.{field.name}", getattr(section, field.name)
            if not field.metadata.get("source"):
                continue
            given = [o for o in parsed if o.key_or_group == key or o.key_or_group.startswith(f"{key}.")]
            inherited = getattr(replaced[-1], field.name)
            if isinstance(value, dict):
                named = {o.key_or_group.removeprefix(f"{key}.") for o in given}
                named |= {entry for o in given if isinstance(o.value(), dict) for entry in o.value()}  # type: ignore[union-attr]
                kept = {k: v for k, v in value.items() if k in named or (k, v) not in inherited.items()}
                setattr(section, field.name, kept)
            elif not given and value == inherited:
                setattr(section, field.name, getattr(type(section)(), field.name))
