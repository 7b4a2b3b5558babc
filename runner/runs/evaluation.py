"""Reads and writes evaluation.json, which compares a run's answers with its start's. Model cards quote it."""

import json
from dataclasses import asdict, dataclass

from runner.core.errors import Refusal
from runner.core.files import atomic_write_if_ours, read_json
from runner.runs.folder import RunFolder

FORMAT_VERSION = 1
FILE_NAME = "evaluation.json"
OPENING = r'\{\s*"format_version": \d+,\s*"measure"'


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The contents of evaluation.json."""

    measure: str  # score or reward
    prompts: int
    # That measure and the habits of the answers, by their names in summary.csv.
    before: dict[str, float]
    after: dict[str, float]
    titles: dict[str, str]
    formats: dict[str, str]  # such as .1%
    gain: list[float]  # in that measure, followed by the ends of its 95% interval
    net_gain: float  # of length
    forgetting: float | None
    retain_limit: float | None
    flag: str | None
    trained_on_rows: int = 0  # the scored rows that are in the training data of a run that this one started from


def read_evaluation(folder: RunFolder) -> Evaluation | None:
    """Return the stored evaluation, or None if it is absent, damaged or of another format. `compare` rewrites it."""
    try:
        stored = read_json(folder.path / FILE_NAME)
        if stored.pop("format_version") != FORMAT_VERSION:
            return None
        return Evaluation(**stored)
    except (Refusal, KeyError, TypeError, AttributeError):
        return None


def write_evaluation(folder: RunFolder, evaluation: Evaluation) -> None:
    """Write evaluation.json, unless it already says the same or is another program's file."""
    if evaluation != read_evaluation(folder):
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(evaluation)}, indent=1)
        atomic_write_if_ours(folder.path / FILE_NAME, text, OPENING)
