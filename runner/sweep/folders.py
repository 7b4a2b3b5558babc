"""A sweep's folder: which subfolder each job gets, and the files that are written beside those."""

import copy
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import yaml

from runner.config.credentials import redacted, without_secrets
from runner.config.migrations import MIGRATED_KEYS, keep_former_values
from runner.config.schema import RunConfig
from runner.config.storage import training_keys, walk
from runner.core.bounded_yaml import read_yaml
from runner.core.errors import Refusal
from runner.core.files import atomic_write, is_foreign
from runner.evaluation.comparison import OUTPUTS
from runner.evaluation.entries import find_runs
from runner.runs import race_record
from runner.runs.folder import RunFolder, unused_name
from runner.sweep import status

SEARCH_RESULTS = "optimization_results.yaml"  # a sweeper plugin writes it


class JobFolders:
    """Assigns each job a folder, reusing any that already holds a run with the same settings."""

    def __init__(self, root: Path, swept: Collection[str]) -> None:
        self.swept = swept
        self.taken: set[Path] = set()
        self.stored_configs: dict[Path, RunConfig] = {}  # of the runs that earlier commands trained
        for path in find_runs(root):
            if path != root and RunFolder(path).has_trained:
                with suppress(Refusal):
                    self.stored_configs[path] = RunFolder(path).read_config()
        self._stored_keys = {path: self._identifying_keys(config) for path, config in self.stored_configs.items()}

    def assign(self, configs: dict[Path, RunConfig]) -> dict[Path, Path]:
        """Map each job's default folder, its key in `configs`, to the folder to use, and mark that one as taken."""
        keys = {named: self._identifying_keys(config) for named, config in configs.items()}
        assigned = {}

        # First come the jobs whose runs are in the folder that they name.
        for named, config in configs.items():
            if named not in self.taken and self._holds_run(named, config, keys[named]):
                assigned[named] = named
                self.taken.add(named)

        # Then come those whose runs are in another folder.
        for named, config in configs.items():
            if named in assigned:
                continue
            for path in self.stored_configs:
                if path not in self.taken and self._holds_run(path, config, keys[named]):
                    assigned[named] = path
                    self.taken.add(path)
                    break

        # The rest are new.
        for named in configs:
            if named in assigned:
                continue
            path = named
            if path in self.taken:
                path = Path(unused_name(str(named)))
            assigned[named] = path
            self.taken.add(path)
        return assigned

    def _identifying_keys(self, config: RunConfig) -> dict[str, object]:
        """Return the keys and values that identify a job: its training keys, and any others that are swept."""
        swept = {key: repr(redacted(value, key)) for key, _, value in walk(config) if key in self.swept}
        training = training_keys(config)
        covered = {key.partition(".")[0] for key in training}
        return {key: value for key, value in swept.items() if key not in covered} | training

    def _holds_run(self, path: Path, config: RunConfig, keys: dict[str, object]) -> bool:
        """True if `path` holds a run of this config, whose identifying keys are `keys`."""
        stored = self._stored_keys.get(path)
        if stored is None:
            return False
        changed = {key for key in keys | stored if keys.get(key) != stored.get(key)}
        if not changed:
            return True
        if changed & {"rl_method.name", "train.lr", "train.seed"}:  # the usual axes, which spares the walk
            return False
        if changed - MIGRATED_KEYS:
            return False

        # The run may differ only in what an earlier release did by default.
        config = copy.deepcopy(config)
        keep_former_values(config, self.stored_configs[path])
        return self._identifying_keys(config) == stored


def check_sweep_folder(folder: Path, *, searching: bool, racing: bool) -> None:
    """Refuse, before any job starts, a folder in which the sweep would overwrite someone else's file."""
    openings = {**OUTPUTS, status.FILE_NAME: status.OPENING}  # for each file, the pattern that ours start with
    if racing:
        openings[race_record.FILE_NAME] = race_record.OPENING
    if searching:
        openings[SEARCH_RESULTS] = r"name: (optuna|nevergrad)\n|optimizer: ax\n"
    if foreign := [name for name, opening in openings.items() if is_foreign(folder / name, opening)]:
        raise Refusal(
            f"Espalier did not write the {' and the '.join(foreign)} in {folder}, and would have to overwrite that. "
            "Move it away, or set another hydra.sweep.dir."
        )


def hide_secrets_in_search_results(folder: Path) -> None:
    """Remove credentials from a sweeper's results. It writes each best value as it was given, and that may be a URL."""
    file = folder / SEARCH_RESULTS
    if not file.is_file():
        return
    results = read_yaml(file)
    public = without_secrets(results)
    if public != results:
        atomic_write(file, yaml.safe_dump(public, sort_keys=False))
