"""The run folder: a run's only state. Whatever is in it is whole, because it is written elsewhere and renamed."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.schema import RunConfig
from runner.config.storage import load_config, to_yaml
from runner.errors import Refusal

FORMAT_VERSION = 1


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        temporary.write_text(text, encoding="utf-8")
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_folder(path: Path) -> None:
    """Renames it first, so that a kill cannot leave half of it under its name."""
    doomed = path.with_name(f".{path.name}.old.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    with suppress(FileNotFoundError):
        path.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.partial")
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for written in (*temporary.rglob("*"), temporary):
            sync(written)
        remove_folder(path)
        temporary.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _cut_after(path: Path, step: int) -> None:
    """Drops the lines of later steps, and whatever a kill or a power cut left unreadable at the end."""
    length = 0
    with path.open("r+b") as file:
        with suppress(ValueError):
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                length += len(line)
        file.truncate(length)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples_file(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def inputs_file(self) -> Path:
        return self.path / "inputs.json"

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def final(self) -> Path:
        return self.path / "final"

    @property
    def quantized(self) -> Path:
        return self.path / "quantized"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        """Oldest first."""
        matches = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in self.checkpoints.glob("step-*/"))
        return sorted(int(match[1]) for match in matches if match)

    def sync_records(self) -> None:
        for path in filter(Path.exists, (self.metrics_file, self.samples_file)):
            sync(path)

    def rewind(self, done: int) -> None:
        """Makes the folder what it was after `done` steps. At 0 the first evaluation goes too."""
        for path in filter(Path.exists, (self.metrics_file, self.samples_file)):
            _cut_after(path, done or -1)
        for unfinished in self.checkpoints.glob(".*step-*.partial"):
            shutil.rmtree(unfinished, ignore_errors=True)

    def write_config(self, config: RunConfig) -> None:
        write_whole(self.config_file, to_yaml(config))

    def read_config(self) -> RunConfig:
        return load_config(self.config_file)

    def append_metrics(self, line: dict[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics_file.exists():
            return []
        # What follows the last line end was cut short by a kill.
        try:
            return [json.loads(line) for line in self.metrics_file.read_bytes().split(b"\n")[:-1]]
        except ValueError as error:
            raise Refusal(f"{self.metrics_file} is damaged: {error}. Remove the line that is not JSON.") from error

    def write_result(self, result: dict[str, Any]) -> None:
        write_whole(self.result_file, json.dumps({"format_version": FORMAT_VERSION, **result}, indent=2) + "\n")

    def read_result(self) -> dict[str, Any] | None:
        if not self.result_file.exists():
            return None
        try:
            result = json.loads(self.result_file.read_text(encoding="utf-8"))
        except ValueError as error:
            raise Refusal(f"{self.result_file} is damaged: {error}") from error
        if not isinstance(result, dict):
            raise Refusal(f"{self.result_file} is damaged: it is not a JSON object.")
        if result.get("format_version", 0) > FORMAT_VERSION:
            raise Refusal(f"{self.result_file} was written by a later release. Upgrade Espalier to read it.")
        return result
