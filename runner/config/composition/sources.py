"""Says where a command's presets come from: the built-in folder, the user's folders, and the primary config.

The flags travel as two of Hydra's own keys, so a list of overrides describes a run completely, also inside a sweep.
`--config-dir` and `--config-path` become `hydra.searchpath`, and `--config-name` becomes `hydra.job.config_name`.
"""

import importlib.resources
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.types import Override

from runner.core.errors import Refusal, did_you_mean
from runner.core.installation import bundled_folder
from runner.core.json_values import as_list

CONF = bundled_folder("conf")
SECTIONS = ("model", "adapter", "hardware", "data", "engine")
GROUPS = (*SECTIONS, "rl_method", "experiment")
# The groups whose preset has the name of the section's `name`.
NAMED_GROUPS = ("rl_method", "adapter", "engine")
DEFAULT_PRIMARY = "config"
# Before a preset's name, this reaches the built-in preset although one of the user's has replaced it.
BUILT_IN_PREFIX = "builtin-"
AUTO = "auto"  # conf/config.yaml's value for the keys in HYDRA_FOLDER_KEYS
HYDRA_FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
VARS = "vars"  # the section for the user's own keys

SEARCH_PATH_KEY = "hydra.searchpath"
PRIMARY_KEY = "hydra.job.config_name"
SOURCE_KEYS = (SEARCH_PATH_KEY, PRIMARY_KEY)


@dataclass(frozen=True)
class Sources:
    """The user's preset folders, of which the first wins, and the user's primary config if there is one."""

    folders: tuple[Path, ...] = ()
    primary: Path | None = None
    chosen_groups: frozenset[str] = frozenset()  # those for which the command itself names a preset

    @property
    def primary_name(self) -> str:
        """Return the name under which Hydra loads the primary config."""
        if self.primary is None:
            return DEFAULT_PRIMARY
        return self.primary.stem

    def find(self, name: str) -> Path | None:
        """Return the user's file for a preset such as `adapter/lora`, or None."""
        files = (folder / f"{name}.yaml" for folder in self.folders)
        return next(filter(os.path.isfile, files), None)  # Path.is_file fails on a name that is too long

    def has_group(self, name: str) -> bool:
        """True if one of the user's folders has presets for this group."""
        return any(preset_names(folder / name) for folder in self.folders)

    def options(self, group: str) -> list[str]:
        """Return the names of a group's preset files, the user's and the built-in ones."""
        return sorted({name for folder in (*self.folders, CONF) for name in preset_names(folder / group)})

    def replacement(self, group: str, option: str) -> Path | None:
        """Return the user's file that takes the place of a built-in preset, or None."""
        if option not in preset_names(CONF / group):
            return None
        return self.find(f"{group}/{option}")


def preset_names(folder: Path) -> list[str]:
    """Return the names of the presets that lie directly in a folder. A missing folder has none."""
    try:
        return sorted(file.stem for file in folder.iterdir() if file.suffix == ".yaml")
    except OSError:
        return []


def read_sources(parsed: Sequence[Override]) -> Sources:
    """Return the sources that these overrides name. Refuse a folder or a primary config that does not exist."""
    values = {override.key_or_group: override.value() for override in parsed if override.key_or_group in SOURCE_KEYS}
    folders = [search_folder(str(entry)) for entry in as_list(values.get(SEARCH_PATH_KEY) or [])]
    primary = None
    if values.get(PRIMARY_KEY) is not None:
        primary = find_primary(str(values[PRIMARY_KEY]), folders)
    if primary is not None:
        folders.append(primary.parent)
    chosen = {override.key_or_group for override in parsed if not override.is_delete()} & set(GROUPS)
    return Sources(user_folders(folders), primary, frozenset(chosen))


def user_folders(folders: Sequence[Path]) -> tuple[Path, ...]:
    """Return each folder once, without the built-in one."""
    return tuple(folder for folder in dict.fromkeys(folders) if folder != CONF.resolve())


def search_folder(entry: str, origin: str = SEARCH_PATH_KEY) -> Path:
    """Return the folder that a path, a `file://` or a `pkg://` entry names. `origin` is its flag, for a refusal."""
    if entry.startswith("pkg://"):
        try:
            folder = Path(str(importlib.resources.files(entry.removeprefix("pkg://").replace("/", "."))))
        except (ImportError, TypeError, ValueError) as error:
            raise Refusal(f"{origin} {entry} is not an installed package. Install it, or name a folder.") from error
    else:
        folder = Path(entry.removeprefix("file://"))
    folder = Path(os.path.expanduser(folder))  # noqa: PTH111 - Path.expanduser fails on an unknown user
    if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir fails on a name that is too long
        raise Refusal(f"{origin} {entry} is not a folder. Name the one that holds experiment/ or model/.")
    return folder.resolve()


def find_primary(name: str, folders: Sequence[Path]) -> Path | None:
    """Return the file that `--config-name` names, or None for the built-in primary config.

    The name is looked up in the user's folders, then as a path, and then among the built-in files.
    """
    file_names = [f"{name}.yaml", f"{name}.yml"]
    if name.lower().endswith((".yaml", ".yml")):
        file_names = [name]
    for folder in (*folders, Path.cwd(), CONF.resolve()):
        for file_name in file_names:
            file = folder / os.path.expanduser(file_name)  # noqa: PTH111 - Path.expanduser fails on an unknown user
            if not os.path.isfile(file):  # noqa: PTH113 - Path.is_file fails on a name that is too long
                continue
            if file == CONF.resolve() / f"{DEFAULT_PRIMARY}.yaml":
                return None
            return file

    searched = [*folders, Path.cwd()]
    hint = did_you_mean(name, [option for folder in searched for option in preset_names(folder)])
    raise Refusal(
        f"There is no config {file_names[0]} in {' or '.join(map(str, searched))}.{hint} "
        "Name its folder with --config-path DIR."
    )
