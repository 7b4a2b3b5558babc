"""Lets a program that is itself a Hydra app compose our configs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.version import VersionBase


@contextmanager
def without_callers_hydra() -> Iterator[None]:
    """Put the caller's Hydra aside for the block, and bring it back afterwards with its `version_base` and configs.

    A process has one Hydra. Left in place, the caller's would be searched for our presets.
    """
    callers_hydra = GlobalHydra.instance()
    callers_version = VersionBase.instance()
    callers_configs = _stored_configs(ConfigStore.instance().repo)
    GlobalHydra.set_instance(copy.copy(callers_hydra))
    GlobalHydra.instance().clear()
    VersionBase.set_instance(copy.copy(callers_version))
    try:
        yield
    finally:
        GlobalHydra.set_instance(callers_hydra)
        VersionBase.set_instance(callers_version)
        for group, name, config in callers_configs:  # ours may have taken a name, such as `schema`
            group[name] = config


def _stored_configs(group: dict[str, Any]) -> list[tuple[dict[str, Any], str, Any]]:
    """Return each config in this group of Hydra's store and in those below it, after its group and its name."""
    found = []
    for name, entry in group.items():
        if isinstance(entry, dict):
            found += _stored_configs(entry)
        else:
            found.append((group, name, entry))
    return found
