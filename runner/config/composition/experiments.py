"""Reads an experiment file that lies outside the config folders, and writes a run's settings as one."""

import dataclasses
import io
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import xxhash
import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.composition.hydra_errors import FILE_FORM, explain_error, own_key_advice
from runner.config.composition.limits import check_interpolation_depth
from runner.config.composition.sources import (
    BUILT_IN_PREFIX,
    CONF,
    DEFAULT_PRIMARY,
    NAMED_GROUPS,
    SECTIONS,
    VARS,
    Sources,
)
from runner.config.messages import unknown_key
from runner.config.peers import config_owner
from runner.config.schema import RunConfig
from runner.config.sections.compat import DATA_KEYS
from runner.config.storage import changed_settings, load_config, walk
from runner.core.bounded_yaml import read_checked_yaml, read_yaml
from runner.core.console import CONTROL_CHARACTERS
from runner.core.errors import Refusal, command
from runner.core.overrides import escape_interpolation

_TOP_LEVEL_KEYS = {*(field.name for field in dataclasses.fields(RunConfig)), "defaults", "hydra", VARS}
# These say how a run uses its hardware. The section's other keys describe the machine.
HARDWARE_USAGE_KEYS = ("dtype", "strategy", "cpu_offload", "context_parallel")


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the mapping that a YAML file holds, or refuse a file that holds something else."""
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise Refusal(f"{path} is not a config: it holds no mapping of keys.")
    return content


def as_experiment(settings: dict[str, Any]) -> dict[str, Any]:
    """Convert nested settings to an experiment's content, with section names moved to `defaults` and `${` escaped."""
    settings = escape_interpolations(settings)
    defaults = []
    for group in NAMED_GROUPS:
        if "name" in settings.get(group, {}):
            defaults.append({f"override /{group}": settings[group].pop("name")})
    experiment = {"defaults": defaults, **settings}
    return {key: value for key, value in experiment.items() if value not in ({}, [])}


def experiment_text(experiment: dict[str, Any], comments: Collection[str] = ()) -> str:
    """Return the text of an experiment file, with `comments` at its end."""
    lines = []
    for comment in comments:
        lines += [f"# {part}".rstrip() for part in comment.splitlines() or [""]]
    body = yaml.dump(experiment, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
    # PyYAML escapes most control characters. Those that it leaves, such as U+202E, stand in double quotes too.
    body = CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", body)
    # Hydra reads the comments at the top as directives, so the others stand below.
    return "\n".join(["# @package _global_", body, *lines]).rstrip() + "\n"


def register_file(path: Path, replaced: Collection[str] = (), sources: Sources | None = None) -> str:
    """Make an experiment file or a run's config.yaml a preset of this process, and return its name.

    `replaced` are the groups that the command chooses presets for, which the file's keys would otherwise override.
    `sources` are the command's.
    """
    refuse_peer_config(path)
    content = read_config_file(path)
    if is_stored_config(path):
        check_interpolation_depth(str(content), str(path))
        experiment = as_experiment(changed_settings(load_config(path)))
        _build_on_built_in_presets(experiment, sources or Sources())
        node = OmegaConf.create(experiment)
    else:
        if not _TOP_LEVEL_KEYS & content.keys():
            raise Refusal(f"{path} has none of a run's keys. {FILE_FORM}")
        # Hydra would find an unknown key too, but only after it has copied all that stands below it many times.
        check_top_level_keys(content.keys() - {"experiment"})  # composing says what is wrong with that one
        node = load_user_file(path, lift_method=True)
    drop_replaced_keys(node, replaced)
    return register(node, path.stem)


def is_stored_config(path: Path) -> bool:
    """True if the file is a run's config.yaml, whose text is never interpolated."""
    return "format_version" in read_config_file(path)


def refuse_peer_config(path: Path) -> None:
    """Refuse another trainer's config, and name the command that translates it."""
    content = read_config_file(path)
    if peer := config_owner(content):
        raise Refusal(f"{path} is a config of {peer}. Translate it first: {command('convert', path)} > experiment.yaml")


def _build_on_built_in_presets(experiment: dict[str, Any], sources: Sources) -> None:
    """Make a stored run's experiment choose each built-in preset that one of the user's has replaced.

    It holds only the keys that differ from the built-in defaults, so the user's preset would change the run.
    """
    choices: dict[str, Any] = {}
    for entry in [*read_yaml(CONF / f"{DEFAULT_PRIMARY}.yaml")["defaults"], *experiment.get("defaults", [])]:
        if isinstance(entry, dict):
            choices |= {key.removeprefix("override /"): option for key, option in entry.items()}
    defaults = []
    for group in (*SECTIONS, "rl_method"):
        option = choices[group]
        if sources.replacement(group, option):
            option = BUILT_IN_PREFIX + option
        defaults.append({f"override /{group}": option})
    experiment["defaults"] = defaults


def drop_replaced_keys(node: DictConfig, replaced: Collection[str]) -> None:
    """Remove from `node` the keys that describe its model, data or machine, for each group in `replaced`."""
    for group in {"model", "data", "hardware"} & set(replaced) & set(map(str, node)):
        if not OmegaConf.is_dict(node[group]):
            continue
        for field in dataclasses.fields(getattr(RunConfig(), group)):
            is_machine = group == "hardware" and field.name not in HARDWARE_USAGE_KEYS
            if is_machine or field.name == "path" or field.metadata.get("source"):
                node[group].pop(field.name, None)
    if "data" in replaced and OmegaConf.is_dict(node.get("compat")):
        for name in DATA_KEYS:
            node.compat.pop(name, None)


def register(node: DictConfig, label: str) -> str:
    """Put an experiment into Hydra's store, and return its name there, which is made of `label` and a hash."""
    label = re.sub(r"[^A-Za-z0-9]+", "-", label)
    name = f"file-{label}-{xxhash.xxh3_64_hexdigest(repr(node).encode())[:8]}"
    ConfigStore.instance().store(group="experiment", name=name, node=node, package="_global_")
    return name


def check_top_level_keys(keys: Iterable[Any]) -> None:
    """Refuse a top-level key that is not ours, and say where a key of the user's own belongs."""
    for key in keys:
        if key not in _TOP_LEVEL_KEYS:
            known = [VARS, *(name for name, _, _ in walk(RunConfig()))]
            raise Refusal(unknown_key(str(key), known) + own_key_advice(str(key)))


def load_user_file(path: Path, *, lift_method: bool = False) -> DictConfig:
    """Return a config file as OmegaConf reads it, or refuse one that is past a limit or holds no mapping.

    With `lift_method`, a method that the file names in `rl_method.name` is chosen as a preset, which brings its keys.
    """
    content = read_yaml(path)
    if not isinstance(content, dict | None):
        raise Refusal(f"{path} is not a config: it holds no mapping of keys.")
    check_interpolation_depth(str(content), str(path))
    try:
        node = OmegaConf.load(io.BytesIO(read_checked_yaml(path)))  # as bytes, it may be UTF-16 too
    except (OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as error:
        raise Refusal(f"{path}: {explain_error(error, {}) or error}") from error
    assert isinstance(node, DictConfig)

    method = (content or {}).get("rl_method")
    if lift_method and isinstance(method, dict) and isinstance(method.get("name"), str):
        defaults = read_defaults(node, path)
        if "rl_method" not in str(defaults):
            node.defaults = [*defaults, {"override /rl_method": method["name"]}]
            del node.rl_method["name"]
    return node


def read_defaults(node: DictConfig, path: Path) -> list[Any]:
    """Return the defaults list of the file `path`, whose content is `node`, as plain data."""
    content: Any = OmegaConf.to_container(node)
    defaults = content.get("defaults", [])
    if not isinstance(defaults, list):
        raise Refusal(f"{path}: `defaults` must be a list, with a line such as `- override /adapter: qlora`.")
    return defaults


def escape_interpolations(value: Any) -> Any:
    """Return a copy of plain data in which OmegaConf takes no text for an interpolation."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    if isinstance(value, str):
        return escape_interpolation(value)
    return value


class _Dumper(yaml.SafeDumper):
    """Keeps text with line breaks on one line, and quotes text such as 1e5, which OmegaConf reads as a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Return the YAML node of a string, double-quoted if it has control characters or looks like a number."""
        is_number = re.fullmatch(r"[-+]?[\d_.]+[eE][-+]?\d+", data)
        style = None
        if is_number or "\n" in data or CONTROL_CHARACTERS.search(data):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(str, _Dumper.represent_str)
