"""Names, reads and writes the files of a run folder, which is a run's only state.

Whatever is in it is complete, because it is written elsewhere and renamed.
"""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.storage import check_stored_choices, load_config, to_yaml
from runner.core.errors import Refusal
from runner.core.files import atomic_write, read_json, sync
from runner.specs.data import DataSpec
from runner.specs.from_config import resolved_run
from runner.specs.run import ResolvedRun

FORMAT_VERSION = 1


def unused_name(stem: str) -> str:
    """Return the first of `stem`, `stem-2`, `stem-3` and so on that does not exist."""
    path = Path(stem)
    number = 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}")
    return str(path)


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run. It need not exist yet."""

    path: Path

    @property
    def config_file(self) -> Path:
        """Return the path of config.yaml, the resolved config."""
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        """Return the path of metrics.jsonl, which has a line for each step and each evaluation."""
        return self.path / "metrics.jsonl"

    @property
    def samples_file(self) -> Path:
        """Return the path of samples.jsonl, which logs sampled completions."""
        return self.path / "samples.jsonl"

    @property
    def result_file(self) -> Path:
        """Return the path of result.json, the summary of how the run ended."""
        return self.path / "result.json"

    @property
    def inputs_file(self) -> Path:
        """Return the path of inputs.json, which records what the run read, for checking a resume."""
        return self.path / "inputs.json"

    @property
    def images_file(self) -> Path:
        """Return the path of images_read.jsonl, which records the images that the run read, for checking a resume."""
        return self.path / "images_read.jsonl"

    @property
    def out_of_memory_file(self) -> Path:
        """Return the path of out_of_memory.json, which holds the limits of a run that has run out of memory."""
        return self.path / "out_of_memory.json"

    @property
    def log_file(self) -> Path:
        """Return the path of train.log."""
        return self.path / "train.log"

    @property
    def checkpoints(self) -> Path:
        """Return the folder that holds the checkpoints."""
        return self.path / "checkpoints"

    @property
    def final(self) -> Path:
        """Return the folder of the trained model or adapter."""
        return self.path / "final"

    @property
    def start(self) -> Path:
        """Return the folder of the tokenizer and token rows that training began with, where they are not the base's."""
        return self.path / "start"

    @property
    def token_rows_file(self) -> Path:
        """Return the file of the values that the trained token rows began with."""
        return self.start / "token_rows.safetensors"

    @property
    def quantized(self) -> Path:
        """Return the folder of the quantized model that quantization-aware training saves."""
        return self.path / "quantized"

    @property
    def earlier(self) -> Path:
        """Return the folder that holds the run as it was each time that it had finished and was then made longer."""
        return self.path / "earlier"

    @property
    def has_trained(self) -> bool:
        """True if the folder has a checkpoint, a final model or the metrics of a training step."""
        if self.checkpoint_steps() or self.final.exists():
            return True
        return self.metrics_file.is_file() and b'"loss"' in self.metrics_file.read_bytes()

    def checkpoint(self, step: int) -> Path:
        """Return the folder of this step's checkpoint, whether or not it exists."""
        return self.checkpoints / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, oldest first."""
        return _steps_in(self.checkpoints)

    def earlier_run(self, length: int) -> "RunFolder":
        """Return the copy of the run as it had finished with this many steps, whether or not it exists."""
        return RunFolder(self.earlier / f"step-{length}")

    def earlier_lengths(self) -> list[int]:
        """Return the lengths at which the run had finished before it was made longer, shortest first."""
        return _steps_in(self.earlier)

    def sync_records(self) -> None:
        """Flush metrics.jsonl and samples.jsonl to the disk."""
        for path in filter(Path.exists, (self.metrics_file, self.samples_file)):
            sync(path)

    def rewind(self, done: int) -> None:
        """Truncate the metrics and samples after step `done`, and delete partly written checkpoints."""
        for path in filter(Path.exists, (self.metrics_file, self.samples_file)):
            _truncate_after_step(path, done)
        for unfinished in self.checkpoints.glob(".*step-*.partial"):
            shutil.rmtree(unfinished, ignore_errors=True)

    def drop_evaluation(self, step: int) -> None:
        """Remove the evaluation of this step from metrics.jsonl."""
        kept = [line for line in self.read_metrics() if "loss" in line or line["step"] != step]
        atomic_write(self.metrics_file, "".join(json.dumps(line) + "\n" for line in kept))

    def write_config(self, config: RunConfig) -> None:
        """Write config.yaml, without its credentials."""
        atomic_write(self.config_file, to_yaml(config, self.path))

    def read_config(self) -> RunConfig:
        """Return the stored config, or refuse one that no run could have written."""
        config = load_config(self.config_file)
        check_stored_choices(config, self.config_file)
        return config

    def read_run(self, *, import_plugins: bool = False) -> ResolvedRun:
        """Return the stored run. Without `import_plugins` no code is run, and a plugin's method is a stand-in."""
        config = self.read_config()
        if import_plugins:
            config = Plugins(config.plugins).bind(config)
        return resolved_run(config)

    def read_token_rows(self) -> bytes | None:
        """Return the bytes of the safetensors file of the initial token rows, or None if the run has none."""
        if not self.token_rows_file.is_file():
            return None
        return self.token_rows_file.read_bytes()

    def append_metrics(self, line: dict[str, Any]) -> None:
        """Add a line to metrics.jsonl."""
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the complete lines of metrics.jsonl."""
        if not self.metrics_file.exists():
            return []
        # What follows the last line end was cut short by a kill.
        try:
            return [json.loads(line) for line in self.metrics_file.read_bytes().split(b"\n")[:-1]]
        except ValueError as error:
            raise Refusal(f"{self.metrics_file} is damaged: {error}. Remove the line that is not JSON.") from error

    def write_result(self, result: dict[str, Any]) -> None:
        """Write result.json."""
        atomic_write(self.result_file, json.dumps({"format_version": FORMAT_VERSION, **result}, indent=2) + "\n")

    def read_result(self) -> dict[str, Any] | None:
        """Return the contents of result.json, or None if there is none."""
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


def is_finished(folder: RunFolder) -> bool:
    """True if the folder has a final model, and its result says that the run finished."""
    return folder.final.is_dir() and (folder.read_result() or {}).get("status") == "finished"


def trained_on_chats(data: DataSpec, folder: RunFolder | None) -> bool | None:
    """Return whether a run put its prompts in the chat template, or None if only its rows could tell.

    Where the config leaves it to the rows, the launcher has recorded it, so that they need not be read again.
    """
    as_chat = data.sources[0].as_chat
    if data.row_kind == "text" or as_chat is not None:
        return bool(as_chat)
    if folder is None or not folder.inputs_file.exists():
        return None
    return read_json(folder.inputs_file).get("chat")


def _steps_in(folder: Path) -> list[int]:
    """Return the N of each `step-N` folder in this folder, in ascending order."""
    matches = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in folder.glob("step-*/"))
    return sorted(int(match[1]) for match in matches if match)


def _truncate_after_step(path: Path, step: int) -> None:
    """Drop the lines of later steps, and whatever a kill or a power cut left unreadable at the end."""
    length = 0
    with path.open("r+b") as file:
        with suppress(ValueError):
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                length += len(line)
        file.truncate(length)
