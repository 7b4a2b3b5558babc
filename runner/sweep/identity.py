"""Finds the folder that already holds a job's run, by its config, whatever the folder is called."""

import copy
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from runner.config.credentials import redacted
from runner.config.migrations import MIGRATED_KEYS, keep_former_values
from runner.config.schema import RunConfig
from runner.config.storage import training_keys, walk
from runner.core.errors import Refusal
from runner.evaluation.entries import runs_below
from runner.runs.folder import RunFolder, unused_name


class Folders:
    """Gives each job of a sweep a folder of its own."""

    def __init__(self, root: Path, swept: Collection[str]) -> None:
        self.swept, self.taken = swept, set[Path]()
        self.earlier: dict[Path, RunConfig] = {}
        for path in (path for path in runs_below(root) if path != root and RunFolder(path).has_trained):
            with suppress(Refusal):
                self.earlier[path] = RunFolder(path).read_config()
        self._keys = {path: self._identity(config) for path, config in self.earlier.items()}

    def assign(self, configs: dict[Path, RunConfig]) -> dict[Path, Path]:
        """For each resolved config, under the folder that its overrides name, the folder to use."""
        keys = {path: self._identity(config) for path, config in configs.items()}
        found = {
            path: path for path in configs if path not in self.taken and self._holds(path, configs[path], keys[path])
        }
        self.taken |= found.keys()
        for path in (path for path in configs if path not in found):
            free = (other for other in self.earlier if other not in self.taken)
            if match := next((other for other in free if self._holds(other, configs[path], keys[path])), None):
                found[path] = match
                self.taken.add(match)
        for path in (path for path in configs if path not in found):
            found[path] = Path(unused_name(str(path))) if path in self.taken else path
            self.taken.add(found[path])
        return found

    def _identity(self, config: RunConfig) -> dict[str, object]:
        """What decides the learning, and what else the sweep varies, such as the hardware."""
        varied = {key: repr(redacted(value, key)) for key, _, value in walk(config) if key in self.swept}
        learned = training_keys(config)
        below = {key.partition(".")[0] for key in learned}
        return {key: value for key, value in varied.items() if key not in below} | learned

    def _holds(self, path: Path, config: RunConfig, keys: dict[str, object]) -> bool:
        if (stored := self._keys.get(path)) is None:
            return False
        if not (changed := {key for key in keys | stored if keys.get(key) != stored.get(key)}):
            return True
        if changed & {"rl_method.name", "train.lr", "train.seed"}:  # the usual axes, which spares the walk
            return False
        if changed - MIGRATED_KEYS:
            return False
        keep_former_values(config := copy.deepcopy(config), self.earlier[path])
        return self._identity(config) == stored
