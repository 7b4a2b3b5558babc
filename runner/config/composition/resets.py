"""Drops what a preset says about its own model, data or GPU when the command has named another.

Values are compared as they are written, with `${...}` unresolved. So a file whose path is `${vars.root}/rows.jsonl`
keeps its columns when `vars.root` changes.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import MISSING, DictConfig

from runner.config.composition.parsing import parse
from runner.config.composition.session import compose_presets
from runner.config.composition.sources import AUTO, Sources
from runner.config.composition.values import raw_value
from runner.config.schema import RunConfig
from runner.config.sections.compat import DATA_KEYS


def reset_keys_of_replaced_paths(
    config: DictConfig, presets: DictConfig, values: Sequence[Override], sources: Sources
) -> None:
    """Reset the keys that describe a preset's own model or data, such as its revision, if its path was replaced.

    The path may have been replaced by the command, or by an experiment or a primary config that builds on the preset.
    """
    choices = presets.hydra.runtime.choices
    layers = [presets]  # from the bottom up
    if choices.get("experiment") or sources.primary:
        bare = parse([f"{group}='{choices[group]}'" for group in ("model", "data") if choices.get(group)])
        layers.insert(0, compose_presets(bare, replace(sources, primary=None, chosen_groups=frozenset())))

    for name in ("model", "data"):
        replaced = [layer for layer in layers if _is_replaced(f"{name}.path", layer, config)]
        if replaced:
            _reset_inherited_keys(name, config, replaced[-1], values)


def _is_replaced(key: str, layer: DictConfig, config: DictConfig) -> bool:
    """True if `layer` gives the key a value, and `config` another one."""
    return raw_value(layer, key) not in (MISSING, raw_value(config, key))


def _reset_inherited_keys(name: str, config: DictConfig, layer: DictConfig, values: Sequence[Override]) -> None:
    """Reset in the section `name` the `source=True` keys whose value came from `layer` and not from an override."""
    defaults = getattr(RunConfig(), name)
    section = raw_value(config, name)
    inherited_section = raw_value(layer, name)
    for field in dataclasses.fields(defaults):
        if not field.metadata.get("source"):
            continue
        key = f"{name}.{field.name}"
        value = section[field.name]
        inherited = inherited_section[field.name]
        given = [override for override in values if f"{override.key_or_group}.".startswith(f"{key}.")]

        if isinstance(value, dict) and isinstance(inherited, dict):  # a mapping loses only its inherited entries
            named = _overridden_entries(key, given)
            config[name][field.name] = {
                entry: item for entry, item in value.items() if entry in named or (entry, item) not in inherited.items()
            }
        elif not given and value == inherited:
            config[name][field.name] = getattr(defaults, field.name)


def _overridden_entries(key: str, overrides: Sequence[Override]) -> set[Any]:
    """Return the entry names that the overrides set in the mapping `key`, as `key.entry=x` or `key={entry:x}`."""
    entries: set[Any] = set()
    for override in overrides:
        entries.add(override.key_or_group.removeprefix(f"{key}."))
        value = override.value()
        if isinstance(value, dict):
            entries.update(value)
    return entries


def reset_overruled_keys(config: DictConfig, presets: DictConfig, given: set[str]) -> None:
    """Reset in `config` the preset values that conflict with the keys `given` on the command line.

    A preset's GPU name, memory and dtypes do not hold for another GPU. Its `train.batch_tokens` yields to a given
    `train.batch_size`, and its `output_dir` to a given `hydra.run.dir`. How a stored run read its files does not apply
    to other data.
    """
    names_gpus = raw_value(config, "hardware.gpu") and raw_value(presets, "hardware.gpu")
    if names_gpus and _is_replaced("hardware.gpu", presets, config):
        for name in ("name", "memory_gib", "dtypes"):
            if f"hardware.{name}" not in given:
                config.hardware[name] = getattr(RunConfig().hardware, name)
    if "train.batch_size" in given and "train.batch_tokens" not in given:
        config.train.batch_tokens = None
    if "hydra.run.dir" in given and "output_dir" not in given:
        folder = str(raw_value(config, "hydra.run.dir"))
        refers_to_the_other = "${output_dir}" in folder or "${hydra" in str(raw_value(config, "output_dir"))
        if folder != AUTO and not refers_to_the_other:
            config.output_dir = None
    if _is_replaced("data.path", presets, config) or "data.mix" in given:
        for name in DATA_KEYS:
            if f"compat.{name}" not in given:
                config.compat[name] = False
