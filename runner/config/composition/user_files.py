"""The Hydra plugins through which the user's presets are read, ahead of the built-in ones.

Hydra's own `--config-dir` comes last in its search path, so a built-in preset would hide the user's of the same name.
Its own file source also reads YAML without limits.
"""

import re
from contextvars import ContextVar
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig

from runner.config.composition.experiments import load_user_file, read_defaults
from runner.config.composition.primary import load_primary, own_defaults
from runner.config.composition.sources import (
    BUILT_IN_PREFIX,
    CONF,
    NAMED_GROUPS,
    Sources,
    preset_names,
)
from runner.core.bounded_yaml import read_checked_yaml
from runner.core.decoding import declared_encoding
from runner.core.errors import Refusal
from runner.methods.registry import METHODS

# Hydra constructs its plugins itself, so they learn the command's sources from here. Unset outside of a session.
active_sources: ContextVar[Sources] = ContextVar("active_sources")

_PACKAGE_DIRECTIVE = re.compile(r"(?:[ \t]*(?:#.*)?\n)*?[ \t]*#+[ \t]*@package[ \t]+(\S+)")


class UserFoldersFirst(SearchPathPlugin):
    """Puts the user's folders at the front of Hydra's search path."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        """Prepend the folders of the active sources."""
        for folder in reversed(active_sources.get(Sources()).folders):
            search_path.prepend("user", f"{UserFolder.scheme()}://{folder}")


class UserFolder(ConfigSource):
    """One folder of the user's presets. It also serves each built-in preset NAME as `builtin-NAME`."""

    @staticmethod
    def scheme() -> str:
        """Return the scheme that `--info searchpath` shows before the folder."""
        return "folder"

    def available(self) -> bool:
        """True if the folder exists."""
        return Path(self.path).is_dir()

    def is_group(self, config_path: str) -> bool:
        """True if this subfolder holds presets. Any other, such as a `plugins/` of Python files, is no group."""
        return bool(preset_names(Path(self.path) / config_path))

    def is_config(self, config_path: str) -> bool:
        """True if this folder serves the config."""
        return self._file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        """Return the names of a group's presets, its subgroups, or both."""
        folder = Path(self.path) / config_path
        names = []
        if results_filter != ObjectType.GROUP:
            names += preset_names(folder)
        if results_filter != ObjectType.CONFIG:
            names += [child.name for child in folder.iterdir() if preset_names(child)]
        return sorted(names)

    def load_config(self, config_path: str) -> ConfigResult:
        """Read a config within the limits on YAML files, and fill in what the user may leave out."""
        sources = active_sources.get()
        file = self._file(config_path)
        assert file is not None
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        package = _package_directive(file)
        if group:
            node = load_user_file(file)
            _point_own_name_at_built_in(node, file, group, name)
            if package in (None, group):
                _name_the_section(node, file, group, name)
        elif name == sources.primary_name:
            node = load_primary(file, sources)
        else:
            node = load_user_file(file)
            node.defaults = own_defaults(file, node, sources)
        return ConfigResult(provider=self.provider, path=self.full_path(), config=node, header={"package": package})

    def _file(self, config_path: str) -> Path | None:
        """Return the file that this folder serves for a config, or None."""
        sources = active_sources.get()
        path = config_path.removesuffix(".yaml")
        if path == sources.primary_name:  # without --config-name, a config.yaml in this folder does not replace ours
            return sources.primary
        group, _, name = path.rpartition("/")
        built_in = name.removeprefix(BUILT_IN_PREFIX)
        if group and name != built_in and built_in in preset_names(CONF / group):
            return CONF / group / f"{built_in}.yaml"
        if name == "schema":
            return None
        return Sources((Path(self.path),)).find(path)


def _package_directive(file: Path) -> str | None:
    """Return the package that a file names in its opening comments, as in `# @package _global_`, or None."""
    content = read_checked_yaml(file)
    text = content.decode(declared_encoding(content), errors="replace").lstrip("\ufeff")
    directive = _PACKAGE_DIRECTIVE.match("\n".join(text.splitlines()))
    if directive is None:
        return None
    return directive[1]


def _point_own_name_at_built_in(node: DictConfig, file: Path, group: str, name: str) -> None:
    """Make a preset that lists its own name in `defaults` extend the built-in one. Refuse it if there is none."""
    for index, entry in enumerate(read_defaults(node, file)):
        included = str(entry).partition("@")[0].removesuffix(".yaml")
        if included not in (name, f"/{group}/{name}"):
            continue
        if name not in preset_names(CONF / group):
            raise Refusal(
                f"The `defaults` of {file} name the preset itself, and there is no built-in {group}={name} to extend. "
                "Remove that entry."
            )
        node.defaults[index] = BUILT_IN_PREFIX + name


def _name_the_section(node: DictConfig, file: Path, group: str, name: str) -> None:
    """Give a preset that extends no other its `name`, and a method's preset its schema.

    Without that, a user's adapter/qlora.yaml that only sets `r` would train plain LoRA.
    """
    if group not in (*NAMED_GROUPS, "hardware"):
        return
    extended = [entry for entry in read_defaults(node, file) if entry not in ("_self_", "schema")]
    if extended:
        return
    if "name" not in node and name in preset_names(CONF / group):
        node.name = name
    if group == "rl_method" and str(node.get("name")) in METHODS:
        node.defaults = [f"{node.name}_schema"]
