"""Lets a program that is itself a Hydra app call the API."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.global_hydra import GlobalHydra
from hydra.version import VersionBase


@contextmanager
def without_callers_hydra() -> Iterator[None]:
    """Put the caller's Hydra aside for the block, and bring it back afterwards with its `version_base`.

    A process has one Hydra. Left in place, the caller's would be searched for our presets.
    """
    callers_hydra = GlobalHydra.instance()
    callers_version = VersionBase.instance()
    GlobalHydra.set_instance(copy.copy(callers_hydra))
    GlobalHydra.instance().clear()
    VersionBase.set_instance(copy.copy(callers_version))
    try:
        yield
    finally:
        GlobalHydra.set_instance(callers_hydra)
        VersionBase.set_instance(callers_version)
