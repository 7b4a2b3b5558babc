"""Checks the preset files that a command reaches. Hydra reads them without limits, and ignores clashes of names."""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf

from runner.config.composition.limits import check_interpolation_depth
from runner.core.bounded_yaml import read_yaml
from runner.core.errors import Refusal
from runner.core.json_values import as_list


def check_preset_files(parsed: Sequence[Override], built_in_folder: Path) -> None:
    """Refuse a chosen preset, or one that its `defaults` reach, if it is too large or too deeply nested.

    Other files in the folders are left unread.
    """
    folders = [built_in_folder, *_search_folders(parsed)]
    chosen = [{override.key_or_group: override.value()} for override in parsed if "." not in override.key_or_group]
    waiting = list(_presets_in_defaults(chosen, ""))
    seen: set[Path | str] = set()
    while waiting:
        name = waiting.pop()
        group = name.rpartition("/")[0]
        if name not in seen:
            seen.add(name)
            waiting += _presets_in_defaults(_stored_defaults(name), group)
        for file in _matching_preset_files(name, folders):
            if file not in seen:
                seen.add(file)
                waiting += _presets_in_defaults(_file_defaults(file), group)


def check_no_preset_is_shadowed(choices: Mapping[str, Any], parsed: Sequence[Override], built_in_folder: Path) -> None:
    """Refuse a user's preset that has the name of a chosen built-in one, which Hydra would read in its place."""
    for folder in _search_folders(parsed):
        for group, option in choices.items():
            built_in = built_in_folder / f"{group}/{option}.yaml"
            user_file = folder / f"{group}/{option}.yaml"
            if built_in.is_file() and user_file.is_file() and read_yaml(built_in) != read_yaml(user_file):
                raise Refusal(
                    f"{user_file} would not be read, because a built-in preset has its name. "
                    f"Rename it to my-{option}.yaml, and choose it with {group}=my-{option}."
                )


def search_path_entries(parsed: Sequence[Override]) -> list[str]:
    """Return the entries of `hydra.searchpath`, which `--config-dir` sets."""
    entries = []
    for override in parsed:
        if override.key_or_group == "hydra.searchpath":
            entries += [str(entry) for entry in as_list(override.value())]
    return entries


def _search_folders(parsed: Sequence[Override]) -> list[Path]:
    """Return the folders in `hydra.searchpath`. Its Python packages are left out."""
    entries = search_path_entries(parsed)
    return [Path(entry.removeprefix("file://")) for entry in entries if not entry.startswith("pkg://")]


def _presets_in_defaults(defaults: Any, group: str) -> Iterator[str]:
    """Yield the path of each preset in a Hydra defaults list. Relative names are resolved against `group`."""
    if not isinstance(defaults, list):
        return
    for entry in defaults:
        if isinstance(entry, dict):
            for key, options in entry.items():
                subgroup = re.sub(r"^((override|optional) +)+|@.*", "", str(key))
                for option in as_list(options):
                    if option is not None:
                        yield _preset_path(group, f"{subgroup}/{option}")
        elif entry != "_self_":
            yield _preset_path(group, str(entry).partition("@")[0])


def _preset_path(group: str, name: str) -> str:
    """Return a preset's path from the config folder, resolving a relative `name` against `group`."""
    name = name.removesuffix(".yaml")
    if name.startswith("/") or not group:
        return name.lstrip("/")
    return f"{group}/{name}"


def _matching_preset_files(name: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the YAML files in `folders` that match a preset's path, with each `${...}` in it as a wildcard."""
    # Only Hydra knows what an interpolated name stands for, so it matches every file that it could.
    pattern = re.sub(r"\$\{[^{}]*\}", "*", glob.escape(name)) + ".yaml"
    for folder in folders:
        for match in glob.glob(pattern, root_dir=folder):  # noqa: PTH207 - Path.glob fails on a name that is too long
            yield (folder / match).resolve()


def _file_defaults(file: Path) -> Any:
    """Read a preset file within the limits, and return its `defaults`, or None."""
    values = read_yaml(file)
    check_interpolation_depth(str(values), str(file))
    if not isinstance(values, dict):
        return None
    return values.get("defaults")


def _stored_defaults(name: str) -> Any:
    """Return the `defaults` list of an experiment in Hydra's ConfigStore, or None if `name` is not one."""
    if not name.startswith("experiment/"):
        return None
    try:
        node = ConfigStore.instance().load(f"{name}.yaml").node
    except (HydraException, OSError):
        return None
    return OmegaConf.to_container(OmegaConf.masked_copy(node, ["defaults"])).get("defaults")  # type: ignore[union-attr]
