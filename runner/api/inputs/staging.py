"""Holds the rows and functions of one call of the Python API in a temporary folder, for as long as the call lasts."""

import dataclasses
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from runner.api.inputs.functions import Functions
from runner.api.inputs.pickling import is_pickled_by_name
from runner.api.inputs.rows import PATH_KEYS, class_names_of, rows_of
from runner.config.plugins import Plugin, plugin_arguments
from runner.config.schema import RunConfig
from runner.config.sections.data import DataConfig, SourceConfig
from runner.config.sections.train import RaceConfig
from runner.core.console import logging_to
from runner.core.errors import Refusal
from runner.core.python_inputs import FOLDER, FUNCTIONS_FILE, is_stored_rows
from runner.methods.online import OnlineMethod

# Rewards or tools: a list of functions and of strings as in the config, a dict of functions by name, or a single one.
Callables = Sequence[str | Path | Callable[..., Any]] | Mapping[str, Callable[..., Any]] | str | Callable[..., Any]

_PREFIX = "espalier-inputs-"
_SECONDS_TO_LOCK = 60  # a younger folder may be one that its process has yet to lock


class Staging:
    """Writes a call's rows and functions to files, and returns their entries for a config. `staging` makes one."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self._functions = Functions(folder / FUNCTIONS_FILE)

    def rows(self, data: Any, argument: str) -> str:
        """Write `train_data` or `eval_data`, as `argument` says, and return the path of its file."""
        from runner.data.readers.stored_rows import write_rows

        file = self._folder / f"{argument}.jsonl"
        with _refusing_write_errors():
            write_rows(rows_of(data, argument), class_names_of(data, argument), file)
        return str(file)

    def entries(self, given: Callables | None, role: str) -> list[str]:
        """Return the entries of rewards or tools. They can be loaded once `store_functions` has been called."""
        if given is None:
            return []
        with logging_to():
            return self._functions.entries(given, role)

    def store_functions(self) -> None:
        """Write all the functions that have been given entries, or refuse one that cannot be pickled."""
        with _refusing_write_errors():
            self._stack.enter_context(self._functions.stored())

    def with_functions(self, config: RunConfig, rewards: Callables | None, tools: Callables | None) -> RunConfig:
        """Return a copy of the config with these rewards and tools, and with an entry in place of each function."""
        method = config.rl_method
        for key, given in (("rewards", rewards), ("tools", tools)):
            if given is None:
                continue
            if not isinstance(method, OnlineMethod):
                raise Refusal(
                    f"{key}= is for methods that sample their own answers, and {type(method).__name__} does not. "
                    f"Set rl_method=runner.GRPO(), or remove {key}=."
                )
            if getattr(method, key):
                raise Refusal(
                    f"Both {key}= and the config's rl_method.{key} are given. List them all in one of the two."
                )
            changes: dict[str, Any] = {key: given}
            method = dataclasses.replace(method, **changes)

        # A section of another type is left for the type check to refuse.
        if isinstance(method, OnlineMethod):
            method = dataclasses.replace(
                method,
                rewards=self.entries(method.rewards, "reward"),
                tools=self.entries(method.tools, "tool"),
                environment=self._entry_if_callable(method.environment, "environment"),
            )
        race = config.race
        if isinstance(race, RaceConfig) and race.rewards:
            race = dataclasses.replace(race, rewards=self.entries(race.rewards, "reward"))
        data = config.data
        if isinstance(data, DataConfig):
            data = self._with_transform(data)
            if isinstance(data.mix, list):
                data.mix = [self._with_transform(source) for source in data.mix]
        plugins = config.plugins
        if isinstance(plugins, list | tuple):
            plugins = [self._plugin_entry(item) for item in plugins]
        return dataclasses.replace(config, rl_method=method, race=race, data=data, plugins=plugins)

    def with_rows(self, config: RunConfig, train_data: Any, eval_data: Any) -> RunConfig:
        """Return a copy of the config whose data paths name these rows. Refuse a config that names other rows."""
        check_no_other_rows(config.data, train_data, eval_data)
        data = dataclasses.replace(config.data)
        if train_data is not None:
            data.path = self.rows(train_data, "train_data")
        if eval_data is not None:
            data.eval_path = self.rows(eval_data, "eval_data")
        return dataclasses.replace(config, data=data)

    def _entry_if_callable(self, value: Any, role: str) -> Any:
        """Return the entry of a function or class, and any other value as it is."""
        if callable(value):
            return self._functions.entry(value, role)
        return value

    def _with_transform(self, section: Any) -> Any:
        """Return a copy of the `data` section or of a mix's source, with an entry in place of its `transform`."""
        if not isinstance(section, DataConfig | SourceConfig):
            return section
        return dataclasses.replace(section, transform=self._entry_if_callable(section.transform, "transform"))

    def _plugin_entry(self, item: Any) -> Any:
        """Return the entry of a plugin whose class no worker can import, and any other item as it is."""
        if isinstance(item, Plugin) and not is_pickled_by_name(type(item)):
            return {"path": self._functions.entry(type(item), "plugin"), **plugin_arguments(item)}
        return item


def check_no_other_rows(data: DataConfig, train_data: Any, eval_data: Any) -> None:
    """Refuse rows from Python beside a config that names other rows for the same use, or says how to read a file."""
    is_set: dict[str, dict[str, Any]] = {
        "train_data": {
            PATH_KEYS["train_data"]: data.path != DataConfig().path and not is_stored_rows(data.path),
            "data.mix": data.mix,
            "data.config": data.config,
            "data.revision": data.revision,
            "data.encoding": data.encoding,
        },
        "eval_data": {
            PATH_KEYS["eval_data"]: data.eval_path and not is_stored_rows(data.eval_path),
            "data.eval_split": data.eval_split,
            "data.eval_encoding": data.eval_encoding,
        },
    }
    for argument, given in (("train_data", train_data), ("eval_data", eval_data)):
        for key, value in is_set[argument].items():
            if given is not None and value:
                raise Refusal(f"Both {argument}= and {key} are given, and only one can apply. Remove the other.")


@contextmanager
def staging() -> Iterator[Staging]:
    """Yield a `Staging` with a private temporary folder, which is removed afterwards."""
    _remove_abandoned_folders()
    with ExitStack() as stack:
        with _refusing_write_errors():
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX))).resolve()
            with suppress(OSError):  # some network file systems cannot lock a folder
                stack.enter_context(_locked(root))
            (root / FOLDER).mkdir()
        try:
            yield Staging(root / FOLDER, stack)
        except Refusal as refusal:  # the path of the temporary folder would tell the caller nothing
            refusal.args = (str(refusal).replace(f"{root / FOLDER / FUNCTIONS_FILE}:", ""),)
            raise


@contextmanager
def stored_entries(given: Callables | None, role: str) -> Iterator[list[str]]:
    """Yield the entries of rewards or tools that serve one call and no run."""
    with staging() as staged:
        entries = staged.entries(given, role)
        staged.store_functions()
        yield entries


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, which the system frees however the process ends. Raises OSError if another holds it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned_folders() -> None:
    """Remove the temporary folders that this user's killed processes have left, as a restarted kernel does."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            found = folder.lstat()
            if found.st_uid == os.getuid() and time.time() - found.st_mtime > _SECONDS_TO_LOCK:
                with _locked(folder):
                    shutil.rmtree(folder)


@contextmanager
def _refusing_write_errors() -> Iterator[None]:
    """Turn an error in writing a temporary file into a refusal."""
    try:
        yield
    except OSError as error:
        raise Refusal(
            f"The rows and functions cannot be written under {tempfile.gettempdir()}: {error}. Free some space, or "
            "start Python with another TMPDIR."
        ) from error
