"""Overrides in, RunConfig out. Hydra and OmegaConf end in this package."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from runner.config.schema import RunConfig
from runner.config.storage import Methods, convert, from_dict, walk
from runner.errors import Refusal, did_you_mean
from runner.methods.base import Method
from runner.methods.registry import METHODS
from runner.plugins import load_plugins, methods_with

_PACKAGE = Path(runner.__file__).parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
SECTIONS = ("model", "adapter", "hardware", "data", "engine")
GROUPS = (*SECTIONS, "rl_method", "experiment")
PATH_KEYS = ("model.path", "data.path", "data.eval_path", "init_from", "output_dir", "cache_dir", "hydra.sweep.dir")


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
    parsed = []
    for text in overrides:
        try:
            parsed.append(OverridesParser.create().parse_overrides([text])[0])
        except HydraException as error:
            key, equals, value = text.partition("=")
            hint = f"Quote the value for Hydra too: \"{key}='{value}'\"." if equals else "Write KEY=VALUE."
            raise Refusal(f"Cannot read the override {text}. {hint}") from error
    return parsed


def with_open_mappings(overrides: Sequence[str]) -> list[str]:
    """Lets `data.columns.prompt=x` and the like add an entry without Hydra's `+`."""
    mappings = tuple(key for key, _, value in walk(RunConfig()) if isinstance(value, dict))
    return [
        f"++{text}" if any(text.startswith((f"{key}.", f"{key}=")) for key in mappings) else text for text in overrides
    ]


def with_quoted_paths(overrides: Sequence[str]) -> list[str]:
    """Hydra's grammar has no `~`, accents or brackets outside quotes, and would read a folder 2024 as a number."""
    quoted = []
    for text in overrides:
        key, equals, value = text.partition("=")
        if equals and key in PATH_KEYS and not any(mark in value for mark in ",'\"\\"):
            try:
                (override,) = parse([text])
                is_misread = isinstance(override.value(), int | float | list | dict)
            except Refusal:
                is_misread = True
            text = f"{key}='{value}'" if is_misread else text
        quoted.append(text)
    return quoted


def compose(overrides: Sequence[str]) -> RunConfig:
    overrides = with_open_mappings(overrides)
    parsed = parse(overrides)
    for override in parsed:
        if override.is_sweep_override():
            raise Refusal(f"{override.input_line} has several values. Add -m to sweep them, or quote the value.")
        _check_is_kept(override)
    selections = [text for text, override in zip(overrides, parsed, strict=True) if _is_selection(override)]
    with _hydra():
        methods = _register_plugin_methods(parsed)
        presets = _compose(selections, methods)
        _check_keys(parsed, presets, methods)
        composed = presets if selections == overrides else _compose(overrides, methods)
        config = to_run_config(composed, methods)
        _forget_replaced_sources(config, composed, presets, parsed, methods)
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
        raise Refusal(f"plugins is a list. Write plugins=[{composed.plugins}].")
    methods = methods_with(load_plugins(_resolved(composed, ["plugins"])["plugins"]))
    for name in methods.keys() - METHODS.keys():
        # As plain values, so that a SLURM job can unpickle Hydra's state before it has imported the plugin.
        for option in (name, f"{name}_schema"):
            ConfigStore.instance().store(group="rl_method", name=option, node=dataclasses.asdict(methods[name]()))
    return methods


def _resolved(composed: DictConfig, keys: list[str]) -> Any:
    try:
        return OmegaConf.to_container(OmegaConf.masked_copy(composed, keys), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise Refusal(f"{error.full_key}: {str(error).splitlines()[0]} Write \\${{ for a literal ${{.") from error


def to_run_config(composed: DictConfig, methods: Methods = METHODS) -> RunConfig:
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


def _compose(overrides: Sequence[str], methods: Methods = METHODS) -> DictConfig:
    # `+experiment=x` is many people's habit, and here the group is already in the defaults.
    overrides = [re.sub(r"^\+(?=experiment=)", "", text) for text in overrides]
    try:
        return hydra.compose("config", overrides, return_hydra_config=True)
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = [option for option in error.options or [] if not option.endswith("schema")]
        if not options:
            raise Refusal(str(error)) from error
        other = f" For any other {group}, set {group}.path." if group in ("model", "data") else ""
        if group == "rl_method":  # the store keeps the methods of an earlier run's plugins
            stored = {entry.removesuffix(".yaml") for entry in ConfigStore.instance().list(group)}
            options = [option for option in options if option in methods or option not in stored]
            other = " If a plugin defines it, list that in plugins."
        hint = did_you_mean(f"{name}", options).replace("mean ", f"mean {group}=")
        raise Refusal(f"There is no {group}={name}.{hint} The options are {', '.join(options)}.{other}") from error
    except (HydraException, OmegaConfBaseException) as error:
        cause = error.__cause__ or error.__context__
        detail = f": {str(cause).splitlines()[0]}" if isinstance(cause, OmegaConfBaseException) else ""
        raise Refusal(f"{str(error).splitlines()[0]}{detail}") from error


def _check_keys(parsed: Sequence[Override], presets: DictConfig, methods: Methods) -> None:
    """Hydra stops at the first unknown key and suggests adding it with `+`, after which nothing would read it."""
    defaults = RunConfig(rl_method=convert({"name": presets.rl_method.name}, Method, "rl_method", methods))
    known = {key: value for key, _, value in walk(defaults)} | {"experiment": None}
    containers = tuple(f"{key}." for key, value in known.items() if isinstance(value, dict | list))
    problems = []
    for key in (override.key_or_group for override in parsed):
        if key in known or key.startswith(("hydra.", "hydra/", *containers)):
            continue
        section, _, name = key.rpartition(".")
        owners = [m.name for m in methods.values() if section == "rl_method" and name in m.__dataclass_fields__]
        elsewhere = [option for option in known if option.rpartition(".")[2] == name]
        if owners:
            problems.append(f"rl_method={presets.rl_method.name} has no key {key}; it belongs to {', '.join(owners)}.")
        else:
            problems.append(f"There is no key {key}.{did_you_mean(elsewhere[0] if elsewhere else key, known)}")
    if problems:
        raise Refusal("\n".join(problems))


def _forget_replaced_sources(
    config: RunConfig, composed: DictConfig, presets: DictConfig, parsed: Sequence[Override], methods: Methods
) -> None:
    """A preset's revision, columns or evaluation file describe its own path, and go when that is replaced."""
    choices = composed.hydra.runtime.choices
    layers = [presets]
    if choices.get("experiment"):
        search_path = [o.input_line or "" for o in parsed if o.key_or_group == "hydra.searchpath"]
        layers.insert(0, _compose([*search_path, f"model={choices.model}", f"data={choices.data}"]))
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
                setattr(section, field.name, {k: v for k, v in value.items() if k in named or inherited.get(k) != v})
            elif not given and value == inherited:
                setattr(section, field.name, getattr(type(section)(), field.name))
