"""Checks the preset files that a command reaches, which Hydra reads without limits and without a word on clashes."""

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


def check_preset_files(parsed: Sequence[Override], own_folder: Path) -> None:
    """Follow the chosen presets through their `defaults`. Other files in the folders are left unread."""
    folders = [own_folder, *_search_folders(parsed)]
    chosen = [{override.key_or_group: override.value()} for override in parsed if "." not in override.key_or_group]
    waiting = list(_named_presets(chosen, ""))
    seen: set[Path | str] = set()
    while waiting:
        name = waiting.pop()
        group = name.rpartition("/")[0]
        if name not in seen:
            seen.add(name)
            waiting += _named_presets(_stored_defaults(name), group)
        for file in _files_named(name, folders):
            if file not in seen:
                seen.add(file)
                waiting += _named_presets(_file_defaults(file), group)


def check_none_is_hidden(choices: Mapping[str, Any], parsed: Sequence[Override], own_folder: Path) -> None:
    """Refuse a user's preset that has the name of a chosen built-in one, which Hydra would read in its place."""
    for folder in _search_folders(parsed):
        for group, option in choices.items():
            own, theirs = (root / f"{group}/{option}.yaml" for root in (own_folder, folder))
            if own.is_file() and theirs.is_file() and read_yaml(own) != read_yaml(theirs):
                raise Refusal(
                    f"{theirs} would not be read, because a built-in preset has its name. "
                    f"Rename it to my-{option}.yaml, and choose it with {group}=my-{option}."
                )


def _search_folders(parsed: Sequence[Override]) -> list[Path]:
    """Return the folders in `hydra.searchpath`, which `--config-dir` sets. Its Python packages are left out."""
    folders = []
    for override in parsed:
        if override.key_or_group == "hydra.searchpath":
            value = override.value()
            entries = map(str, value if isinstance(value, list) else [value])
            folders += [Path(entry.removeprefix("file://")) for entry in entries if not entry.startswith("pkg://")]
    return folders


def _named_presets(defaults: Any, group: str) -> Iterator[str]:
    """Yield the path of each preset in a defaults list, which stands in a preset of `group`."""
    for entry in defaults if isinstance(defaults, list) else []:
        if isinstance(entry, dict):
            for key, options in entry.items():
                subgroup = re.sub(r"^((override|optional) +)+|@.*", "", str(key))
                for option in options if isinstance(options, list) else [options]:
                    if option is not None:
                        yield _joined(group, f"{subgroup}/{option}")
        elif entry != "_self_":
            yield _joined(group, str(entry).partition("@")[0])


def _joined(group: str, name: str) -> str:
    name = name.removesuffix(".yaml")
    return name.lstrip("/") if name.startswith("/") or not group else f"{group}/{name}"


def _files_named(name: str, folders: Sequence[Path]) -> Iterator[Path]:
    # Only Hydra knows what an interpolated name stands for, so it matches every file that it could.
    pattern = re.sub(r"\$\{[^{}]*\}", "*", glob.escape(name)) + ".yaml"
    for folder in folders:
        for match in glob.glob(pattern, root_dir=folder):  # noqa: PTH207 - Path.glob fails on a name that is too long
            yield (folder / match).resolve()


def _file_defaults(file: Path) -> Any:
    values = read_yaml(file)
    check_interpolation_depth(str(values), str(file))
    return values.get("defaults") if isinstance(values, dict) else None


def _stored_defaults(name: str) -> Any:
    """Return the defaults of an experiment file that was named as an argument, which is in Hydra's store by now."""
    if not name.startswith("experiment/"):
        return None
    try:
        node = ConfigStore.instance().load(f"{name}.yaml").node
    except (HydraException, OSError):
        return None
    return OmegaConf.to_container(OmegaConf.masked_copy(node, ["defaults"])).get("defaults")  # type: ignore[union-attr]
