"""The run folder: a run's only state. Whatever is in it is whole, because it is written elsewhere and renamed."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.schema import RunConfig
from runner.config.storage import load_config, to_yaml
from runner.errors import Refusal

FORMAT_VERSION = 1


def write_whole(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with temporary.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.partial")
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        shutil.rmtree(path, ignore_errors=True)
        temporary.rename(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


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
    def log_file(self) -> Path:
        return self.path / "train.log"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def final(self) -> Path:
        return self.path / "final"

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
        return [json.loads(line) for line in self.metrics_file.read_text(encoding="utf-8").split("\n")[:-1]]

    def write_result(self, result: dict[str, Any]) -> None:
        write_whole(self.result_file, json.dumps({"format_version": FORMAT_VERSION, **result}, indent=2) + "\n")

    def read_result(self) -> dict[str, Any] | None:
        if not self.result_file.exists():
            return None
        try:
            result = json.loads(self.result_file.read_text(encoding="utf-8"))
        except ValueError as error:
            raise Refusal(f"{self.result_file} is damaged: {error}") from error
        if result.get("format_version", 0) > FORMAT_VERSION:
            raise Refusal(f"{self.result_file} was written by a later release. Upgrade Espalier to read it.")
        return result
