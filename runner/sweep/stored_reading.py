"""Has the jobs that are still to start in an earlier release's sweep read and split the data as its other jobs did.

Otherwise they would train on other rows than those jobs, and be scored on others.
"""

import logging
from collections.abc import Sequence
from operator import attrgetter

from runner.check.paths import resolve_paths
from runner.config.composition.compose import compose
from runner.config.migrations import FORMER_VALUES
from runner.config.schema import RunConfig
from runner.config.sections.compat import DATA_KEYS
from runner.config.storage import training_keys
from runner.core.errors import Refusal
from runner.core.overrides import hydra_value
from runner.sweep.folders import JobFolders
from runner.sweep.grid import Grid
from runner.sweep.jobs import hydra_settings, named_sweep_folder

log = logging.getLogger(__name__)

READING_KEYS = (
    *(key for key in FORMER_VALUES if key.startswith("data.")),
    *(f"compat.{name}" for name in DATA_KEYS),
)


def stored_reading_overrides(grid: Grid) -> list[str]:
    """Return the overrides with which every job reads its data as an earlier release's runs in the sweep's folder did.

    There are none unless such a run has the same `data` section as the grid, apart from the keys that the grid sweeps.
    """
    overrides = [axis[0] for key, axis in grid.axes.items() if not key.startswith("rl_method.")]
    try:
        config = compose(overrides)
        folder = named_sweep_folder(hydra_settings(overrides), config.output_dir)
        if folder is None or not folder.is_dir():
            return []
        config = resolve_paths(config)
    except Refusal:
        return []  # the check of every job says what is wrong

    for stored in JobFolders(folder, grid.swept).stored_configs.values():
        if stored.compat.exact_split and _data_keys(stored, grid.swept) == _data_keys(config, grid.swept):
            log.info("All jobs read and split the data as the earlier runs in %s did.", folder)
            return _former_values_as_overrides(config, stored, list(grid.axes))
    return []


def _data_keys(config: RunConfig, swept: frozenset[str]) -> dict[str, object]:
    """Return the keys of `data` that affect training, other than those that are swept or whose default has changed."""
    keys = training_keys(config)
    return {key: keys[key] for key in keys if key.startswith("data.") and key not in (*READING_KEYS, *swept)}


def _former_values_as_overrides(config: RunConfig, stored: RunConfig, given: Sequence[str]) -> list[str]:
    """Return an override for each of `READING_KEYS` that the stored run has at its former value and no user has set."""
    overrides = []
    for key in READING_KEYS:
        read = attrgetter(key)
        if key not in given and read(config) == read(RunConfig()) and read(stored) == FORMER_VALUES[key]:
            overrides.append(f"{key}={hydra_value(FORMER_VALUES[key])}")
    return overrides
