"""What is known of a run on its held-out rows, and the file in the run folder that remembers it."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from runner.runs.compare.options import Options
from runner.runs.folder import RunFolder, write_whole

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_NAME = "scores.json"


@dataclass(frozen=True)
class Side:
    """One given answer of a held-out row."""

    good: bool
    tokens: int
    logp: float  # summed over its tokens; a reward model's score
    start_logp: float
    drift: float  # the sum over its tokens of |log-prob - the starting model's|


@dataclass(frozen=True)
class ScoredRow:
    prompt: str  # a hash of its text, as is the row's key: the same under every tokenizer
    sides: list[Side]
    reward: float | None = None  # of the model's own answer


@dataclass
class ModelScores:
    rows: dict[str, ScoredRow]
    answers: dict[str, str] = field(default_factory=dict)  # by prompt


@dataclass
class RunScores:
    trained: ModelScores
    start: ModelScores | None  # None for a reward model, whose head starts random
    start_name: str
    vocabulary: str
    prompts: dict[str, str]  # the text of those with answers
    held_out_rows: int
    notes: list[str]


def file_marks(path: Path) -> list[Any]:
    """Changes when a file below `path` does, and survives a copy that keeps times."""
    files = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())
    return [[file.name, file.stat().st_size, int(file.stat().st_mtime)] for file in files]


def cache_key(folder: RunFolder, options: Options) -> str:
    """Scores are of the held-out rows as they were when first scored. Only `--data` is looked at again."""
    named = [options.data or "", *(options.task.rewards if options.task else [])]
    paths = [Path(name.rpartition(":")[0] if ".py:" in name else name) for name in named if name.startswith("/")]
    marks = [file_marks(path) for path in (folder.final, *paths)]
    marks.append([xxhash.xxh3_64_hexdigest(folder.config_file.read_bytes())])
    has_code = bool(folder.read_config().plugins)
    return json.dumps([asdict(options) | {"trust_code": options.trust_code and has_code}, marks])


def read_scores(folder: RunFolder, key: str) -> RunScores | None:
    """None for a file that is absent, damaged, of another format or made with other options."""

    def model(stored: dict[str, Any]) -> ModelScores:
        rows = {
            name: ScoredRow(row["prompt"], [Side(**side) for side in row["sides"]], row["reward"])
            for name, row in stored["rows"].items()
        }
        return ModelScores(rows, stored["answers"])

    try:
        stored = json.loads((folder.path / FILE_NAME).read_text(encoding="utf-8"))
        if (stored.pop("format_version"), stored.pop("key")) != (FORMAT_VERSION, key):
            return None
        models = {"trained": model(stored["trained"]), "start": stored["start"] and model(stored["start"])}
        return RunScores(**stored | models)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def write_scores(folder: RunFolder, key: str, scores: RunScores) -> None:
    try:
        write_whole(
            folder.path / FILE_NAME, json.dumps({"format_version": FORMAT_VERSION, "key": key, **asdict(scores)})
        )
    except OSError as error:
        log.info("The scores of %s cannot be kept for next time: %s.", folder.path, error.strerror)
