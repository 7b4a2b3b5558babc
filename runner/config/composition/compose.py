"""Composes a `RunConfig` from the presets and a command's overrides.

An override is either a selection, which chooses a preset (`adapter=qlora`), or a value (`train.lr=1e-4`). Hydra
composes the selections, and the result is cached. Plain values are applied to a copy of it, which is much faster.

The user's own keys, under `vars`, exist only here. A `RunConfig` holds the values that were built from them, so a
stored run needs none of them, and one that is part of a password is never written to a file.
"""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.composition.experiments import check_top_level_keys
from runner.config.composition.hydra_errors import FILE_FORM, explain_error
from runner.config.composition.limits import check_interpolations
from runner.config.composition.parsing import lines, parse
from runner.config.composition.resets import reset_keys_of_replaced_paths, reset_overruled_keys
from runner.config.composition.session import compose_presets, compose_with_hydra, sources_of, without_source_keys
from runner.config.composition.sources import AUTO, CONF, GROUPS, VARS, Sources
from runner.config.composition.values import (
    ABSENT,
    apply_value,
    check_has_every_group,
    check_keys,
    default_config,
    is_hydra_value,
    is_selection,
    normalized,
    raw_value,
    with_add_as_set,
)
from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.storage import Methods, from_dict, walk
from runner.core.bounded_yaml import read_yaml
from runner.core.console import printable
from runner.core.errors import Refusal
from runner.core.overrides import override as suggested
from runner.methods.registry import METHODS

__all__ = [
    "AUTO",
    "CONF",
    "GROUPS",
    "Composition",
    "as_hydra_overrides",
    "compose",
    "compose_unresolved",
    "note",
    "note_replaced_presets",
    "parse",
    "resolve_interpolations",
    "resolving",
    "shown_notes",
]

HYDRA_RUN_FOLDER = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"  # that of a plain Hydra app

# The notes that this command has printed. A sweep composes many times, and says each thing once.
shown_notes: set[str] = set()


@dataclass(frozen=True)
class Composition:
    """The config with every override applied, and with its `${...}` still in it."""

    config: DictConfig  # with the `hydra` section only if that was asked for, or is needed
    presets: DictConfig  # as it was before the values; shared, and not to be changed
    selections: list[str]
    sources: Sources
    methods: Methods

    def to_run_config(self) -> RunConfig:
        """Return the config as a `RunConfig`, with its interpolations resolved and its types checked."""
        keys = [str(key) for key in self.config if key not in ("hydra", VARS)]
        config = from_dict(resolve_interpolations(self.config, keys), self.methods)

        switch_words = {"true": "on", "false": "off"}  # YAML reads a bare on or off as a boolean
        for key, field, value in list(walk(config)):
            if "on" in field.metadata.get("choices", ()) and str(value).lower() in switch_words:
                section, name = key.split(".")
                setattr(getattr(config, section), name, switch_words[str(value).lower()])

        if config.output_dir is None and "hydra" in self.config and _names_run_folder(self.config):
            with resolving(self.config):
                config.output_dir = self.config.hydra.run.dir
        return config


def compose(overrides: Sequence[str]) -> RunConfig:
    """Return the config of the one run that these overrides describe. Its rules have not been checked yet."""
    composition = compose_unresolved(overrides)
    note_replaced_presets(composition)
    return composition.to_run_config()


def compose_unresolved(overrides: Sequence[str], *, with_hydra: bool = False) -> Composition:
    """Apply the overrides to the presets. With `with_hydra`, the result has a `hydra` section of its own."""
    sources = sources_of(overrides)
    parsed = without_source_keys(normalized(overrides))
    for override in parsed:
        if override.is_sweep_override():
            raise Refusal(f"{override.input_line} has several values. Add -m to sweep them, or quote the value.")
    check_has_every_group(parsed)

    selections = [override for override in parsed if is_selection(override, sources)]
    values = [override for override in parsed if not is_selection(override, sources)]
    methods = _register_plugin_methods(selections, values, sources)
    presets = compose_presets(selections, sources, methods)
    _check_sections(presets)
    check_keys(values, presets, methods)

    config = None
    if not with_hydra and not _names_run_folder(presets):
        config = _apply_to_copy(presets, values, methods)
    if config is None:
        config = _apply_with_hydra(parsed, presets, sources, methods)
    _check_sections(config)
    _fill_in_hydra_output_dir(config)
    reset_keys_of_replaced_paths(config, presets, values, sources)
    reset_overruled_keys(config, presets, {override.key_or_group for override in values if not override.is_delete()})
    return Composition(config, presets, lines(selections), sources, methods)


def as_hydra_overrides(overrides: Sequence[str]) -> list[str]:
    """Return the overrides as a sweeper plugin can give them to Hydra, which leaves out each `~KEY`."""
    sources = sources_of(overrides)
    kept = []
    for override in without_source_keys(normalized(overrides)):
        if is_selection(override, sources) or (is_hydra_value(override) and not override.is_delete()):
            kept.append(override)
        elif not override.is_delete():
            kept.append(with_add_as_set(override))
    return lines(kept)


def resolve_interpolations(config: DictConfig, keys: list[str]) -> Any:
    """Return these top-level keys as plain data, with each `${...}` replaced by its value."""
    values = {}
    with resolving(config):
        for key in keys:  # in place, since a copy of these keys alone could not refer to the others
            value = config[key]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            values[key] = value
    return values


def note_replaced_presets(composition: Composition) -> None:
    """Say which of the chosen presets are the user's in the place of a built-in one."""
    for group, option in composition.presets.hydra.runtime.choices.items():
        file = composition.sources.replacement(str(group), str(option))
        if file is not None and read_yaml(file) != read_yaml(CONF / f"{group}/{option}.yaml"):
            note(f"{group}={option} is read from {file}, which replaces the built-in preset of that name.")


def note(message: str) -> None:
    """Print a line on standard error, unless this command has already printed it."""
    if message not in shown_notes:
        shown_notes.add(message)
        print(printable(message), file=sys.stderr)


@contextmanager
def resolving(config: DictConfig) -> Iterator[None]:
    """Let the block resolve the config's interpolations, `${hydra:...}` among them, and refuse one that fails."""
    check_interpolations(OmegaConf.to_container(config))
    current = HydraConfig.instance()
    outer = current.cfg  # that of a Hydra app which calls us
    try:
        if "hydra" in config:
            current.set_config(config)
        yield
    except (OmegaConfBaseException, RecursionError) as error:
        raise Refusal(explain_error(error, METHODS)) from error
    finally:
        current.cfg = outer


def _names_run_folder(config: DictConfig) -> bool:
    """True if a file or an override has set `hydra.run.dir`, which stands for `output_dir`, to a folder of its own."""
    written: Any = OmegaConf.to_container(config.hydra.run)
    return written["dir"] not in (AUTO, "${output_dir}")


def _fill_in_hydra_output_dir(config: DictConfig) -> None:
    """Give `hydra.runtime.output_dir` a value if the config refers to it. Hydra sets it only as it starts a job."""
    if "hydra" not in config or "runtime.output_dir}" not in str(config):
        return
    config.hydra.runtime.output_dir = HYDRA_RUN_FOLDER
    if _names_run_folder(config):
        config.hydra.runtime.output_dir = "${hydra.run.dir}"


def _check_sections(config: DictConfig) -> None:
    """Refuse a top-level key that a file has added, and a section that is no longer a mapping."""
    if "experiment" in config:
        raise Refusal(f"The experiment's keys are not at the top of the config. {FILE_FORM}")
    check_top_level_keys(config.keys())
    defaults = RunConfig()
    for name in config:
        is_section = name == VARS or dataclasses.is_dataclass(getattr(defaults, str(name), None))
        is_mapping = not OmegaConf.is_interpolation(config, name) and OmegaConf.is_dict(config.get(name))  # type: ignore[arg-type]
        if is_section and not is_mapping:
            raise Refusal(f"{name!s} must be a mapping of keys. {FILE_FORM}")


def _register_plugin_methods(selections: Sequence[Override], values: Sequence[Override], sources: Sources) -> Methods:
    """Put the plugins' methods into Hydra's store, and return them together with the built-in ones.

    A plugin can define the run's method, so `plugins` is composed first, with an `rl_method` that takes any key.
    """
    named = {override.key_or_group.partition(".")[0] for override in (*selections, *values)}
    if not named & {"plugins", "experiment"} and not sources.folders:
        return METHODS

    others = [override for override in selections if override.key_or_group != "rl_method"]
    presets = compose_presets([*others, *parse(["rl_method=open_schema"])], sources)
    relevant = [override for override in values if override.key_or_group.partition(".")[0] in ("plugins", VARS)]
    if not raw_value(presets, "plugins") and "plugins" not in named:
        return METHODS
    config = OmegaConf.masked_copy(presets, [str(key) for key in presets])
    OmegaConf.set_struct(config, False)  # a misspelled key is refused later, with the others
    _apply_or_refuse(config, relevant, RunConfig(), METHODS)
    entries = resolve_interpolations(config, ["plugins"])["plugins"]
    if not isinstance(entries, list):
        raise Refusal(f"plugins is a list. Write {suggested('plugins', [entries])}")

    methods = Plugins(entries).methods
    for name in methods.keys() - METHODS.keys():
        # As plain values, so that a SLURM job can unpickle Hydra's state before it has imported the plugin.
        for option in (name, f"{name}_schema"):
            ConfigStore.instance().store(group="rl_method", name=option, node=dataclasses.asdict(methods[name]()))
    return methods


def _apply_to_copy(presets: DictConfig, values: Sequence[Override], methods: Methods) -> DictConfig | None:
    """Return a copy of the presets with the values applied, or None if the `hydra` section is needed for them."""
    if any(override.package or is_hydra_value(override) for override in values):
        return None
    config = OmegaConf.masked_copy(presets, [str(key) for key in presets if key != "hydra"])
    OmegaConf.set_struct(config, True)
    _apply_or_refuse(config, values, default_config(presets, methods), methods)
    if "${hydra" in str(config):
        return None
    return config


def _apply_with_hydra(
    parsed: Sequence[Override], presets: DictConfig, sources: Sources, methods: Methods
) -> DictConfig:
    """Return Hydra's own composition of all the overrides, whose `hydra` section lists them."""
    for_hydra = []
    replayed: list[Override] = []  # Hydra cannot apply our `~KEY`, so the values from the first one on follow it here
    mentioned = set()
    for override in parsed:
        key = override.key_or_group
        if is_selection(override, sources):
            for_hydra.append(override)
            continue
        if replayed or override.is_delete():
            replayed.append(override)
            if override.is_delete():
                continue
        if key in mentioned or (override.is_add() and raw_value(presets, key) not in (None, ABSENT)):
            override = with_add_as_set(override)
        mentioned.add(key)
        for_hydra.append(override)

    config = compose_with_hydra(for_hydra, sources, methods)
    _apply_or_refuse(config, replayed, default_config(presets, methods), methods)
    return config


def _apply_or_refuse(config: DictConfig, values: Sequence[Override], defaults: RunConfig, methods: Methods) -> None:
    """Apply the values to `config`, and refuse the first that does not fit its key."""
    for override in values:
        try:
            apply_value(config, override, defaults)
        except (OmegaConfBaseException, ValueError, TypeError, IndexError, RecursionError) as error:
            fallback = f"Cannot apply {override.input_line}: {str(error).splitlines()[0]}"
            raise Refusal(explain_error(error, methods) or fallback) from error
