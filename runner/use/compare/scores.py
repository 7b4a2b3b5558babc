"""What is known of a run on its held-out rows, and the file in the run folder that remembers it."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from runner.core.files import write_whole
from runner.runs.folder import RunFolder
from runner.use.compare.options import Options
from runner.use.compare.provenance import stored_inputs

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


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
    degenerate: float | None = None  # the share of its answers that are empty or loop


@dataclass
class RunScores:
    trained: ModelScores
    start: ModelScores | None  # None for a reward model, whose head starts random
    start_name: str  # empty for a whole model from elsewhere, which stands in for its own start
    vocabulary: str
    prompts: dict[str, str]  # the text of those with answers
    held_out_rows: int
    notes: list[str]


def is_choosing(prompt: str) -> bool:
    """Winners are chosen on these prompts, and reported on the others. It depends on the prompt's text alone."""
    return xxhash.xxh3_64_intdigest(prompt.encode()) % 2 == 0


def file_marks(path: Path) -> list[Any]:
    """Changes when a file below `path` does, and survives a copy that keeps times."""
    files = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())
    return [[file.name, file.stat().st_size, int(file.stat().st_mtime)] for file in files]


def _file(folder: RunFolder, options: Options, pause: int | None) -> Path:
    """Two rounds of a short race can end at one step, and only the later has answers."""
    at_pause = f"scores-step-{pause}{'-answers' if options.answers else ''}.json"
    # After an edit of the data, the held-out rows cannot be scored again, so other rows must not take their place.
    at_end = "scores-other-data.json" if options.data else "scores.json"
    return folder.path / (at_end if pause is None else at_pause)


def _key(folder: RunFolder, options: Options, pause: int | None) -> str:
    """Scores are of the held-out rows as they were when first scored. Only `--data` is looked at again."""
    named = [options.data or "", *(options.task.rewards if options.task else [])]
    files = [name.rpartition(":")[0] if ".py:" in name else name.removeprefix("judge:") for name in named]
    paths = [Path(name) for name in files if name.startswith("/")]
    if pause is not None:  # they outlive the checkpoint, and config.yaml changes with each round
        return json.dumps([asdict(options), [file_marks(path) for path in paths], stored_inputs(folder)])
    marks = [file_marks(path) for path in (folder.final, *paths)]
    marks.append([xxhash.xxh3_64_hexdigest(folder.config_file.read_bytes())])
    has_code = bool(folder.read_config().plugins)
    return json.dumps([asdict(options) | {"trust_code": options.trust_code and has_code}, marks])


def read_scores(folder: RunFolder, options: Options, pause: int | None = None) -> RunScores | None:
    """None for a file that is absent, damaged, of another format or made with other options."""

    def model(stored: dict[str, Any]) -> ModelScores:
        rows = {
            name: ScoredRow(row["prompt"], [Side(**side) for side in row["sides"]], row["reward"])
            for name, row in stored["rows"].items()
        }
        return ModelScores(rows, stored["answers"], stored.get("degenerate"))

    try:
        stored = json.loads(_file(folder, options, pause).read_text(encoding="utf-8"))
        if (stored.pop("format_version"), stored.pop("key")) != (FORMAT_VERSION, _key(folder, options, pause)):
            return None
        models = {"trained": model(stored["trained"]), "start": stored["start"] and model(stored["start"])}
        return RunScores(**stored | models)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def write_scores(folder: RunFolder, options: Options, scores: RunScores, pause: int | None = None) -> None:
    key = _key(folder, options, pause)
    try:
        write_whole(
            _file(folder, options, pause), json.dumps({"format_version": FORMAT_VERSION, "key": key, **asdict(scores)})
        )
    except OSError as error:
        log.info("The scores of %s cannot be kept for next time: %s.", folder.path, error.strerror)
