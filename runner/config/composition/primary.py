"""Completes a user's primary config, which `--config-name` names, with what it leaves out of conf/config.yaml.

A plain Hydra app would compose only what the file lists. Here every run needs the schema and one preset of each group,
so the file may list our `config`, some groups or nothing, and gets the built-in choices for the rest.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.composition.experiments import drop_replaced_keys, load_user_file, read_defaults, refuse_peer_config
from runner.config.composition.sources import CONF, DEFAULT_PRIMARY, Sources, search_folder, user_folders
from runner.core.bounded_yaml import read_yaml
from runner.core.errors import Refusal
from runner.core.json_values import as_list

# The name in Hydra's store of conf/config.yaml without its defaults list.
BUILT_IN_SETTINGS = "builtin-settings"


def built_in_primary() -> dict[str, Any]:
    """Return the content of conf/config.yaml."""
    return read_yaml(CONF / f"{DEFAULT_PRIMARY}.yaml")


def with_own_search_path(sources: Sources) -> Sources:
    """Return the sources with the folders added that the primary config lists under `hydra.searchpath`."""
    if sources.primary is None:
        return sources
    refuse_peer_config(sources.primary)
    try:
        entries = OmegaConf.select(load_user_file(sources.primary), "hydra.searchpath")
        if OmegaConf.is_list(entries):
            entries = list(entries)
    except OmegaConfBaseException as error:
        raise Refusal(f"{sources.primary}: hydra.searchpath cannot be read. Write it as a list of folders.") from error
    folders = [search_folder(str(entry)) for entry in as_list(entries or [])]
    return replace(sources, folders=user_folders([*sources.folders, *folders]))


def load_primary(file: Path, sources: Sources) -> DictConfig:
    """Return the user's primary config with a complete defaults list."""
    node = load_user_file(file, lift_method=True)
    drop_replaced_keys(node, sources.chosen_groups)
    if OmegaConf.is_dict(node.get("hydra")):
        node.hydra.pop("searchpath", None)  # these folders are among the sources already
    own = own_defaults(file, node, sources)
    if "_self_" not in own:
        own.append("_self_")

    listed = set(_listed_groups(own, sources, {file}))
    ours = [entry for entry in built_in_primary()["defaults"] if isinstance(entry, dict)]
    missing = [entry for entry in ours if not _is_override(entry) and _group(entry) not in listed]
    # An experiment builds on everything else, so it is merged last. Hydra wants overrides at the end of the list.
    node.defaults = [
        "schema",
        BUILT_IN_SETTINGS,
        *(entry for entry in missing if _group(entry) != "experiment"),
        *(entry for entry in own if not _is_override(entry)),
        *(entry for entry in missing if _group(entry) == "experiment"),
        *filter(_is_override, [*own, *ours]),
    ]
    return node


def own_defaults(file: Path, node: DictConfig, sources: Sources) -> list[Any]:
    """Return a top-level file's defaults list without our `schema` and `config`, which `load_primary` supplies."""
    supplied = ["schema"]
    if sources.find(DEFAULT_PRIMARY) in (None, file):  # otherwise `config` is another file of the user's
        supplied.append(DEFAULT_PRIMARY)
    return [entry for entry in read_defaults(node, file) if _included_name(entry) not in supplied]


def _listed_groups(defaults: list[Any], sources: Sources, seen: set[Path]) -> Iterator[str]:
    """Yield the groups that a defaults list adds, also through the top-level files that it includes."""
    for entry in defaults:
        if isinstance(entry, dict):
            if not _is_override(entry):
                yield _group(entry)
            continue
        file = sources.find(str(_included_name(entry)))
        if file is not None and file not in seen:
            seen.add(file)
            yield from _listed_groups(own_defaults(file, load_user_file(file), sources), sources, seen)


def _included_name(entry: Any) -> str | None:
    """Return the name of the config that an entry such as `/base@_here_` includes, or None for a group's entry."""
    if not isinstance(entry, str):
        return None
    return entry.partition("@")[0].removeprefix("/").removesuffix(".yaml")


def _is_override(entry: Any) -> bool:
    """True for an entry such as `override adapter: qlora`."""
    return isinstance(entry, dict) and any("override" in str(key).split()[:-1] for key in entry)


def _group(entry: dict[Any, Any]) -> str:
    """Return the group of an entry such as `optional /adapter: qlora`."""
    return re.sub(r"^(\w+ +)*/?", "", str(next(iter(entry), "")))
