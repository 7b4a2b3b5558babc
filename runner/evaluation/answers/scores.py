"""What is known of a run on its held-out rows, and the file in the run folder that remembers it."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from runner.config.credentials import redacted
from runner.core.errors import Refusal
from runner.core.files import atomic_write_if_ours
from runner.core.urls import is_url
from runner.core.user_code import code_digests
from runner.evaluation.measures.grader import Grader
from runner.evaluation.options import Options
from runner.evaluation.provenance import sources_digest, stored_inputs
from runner.publishing.card.readme import CARD_NAME
from runner.rewards.registry import RewardRegistry
from runner.runs.folder import RunFolder
from runner.specs.data import SourceSpec

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# Raise this when built-in rewards pay an answer differently, so that stored task rewards are computed again.
REWARDS_VERSION = 2
OPENING = r'\{\s*"format_version": \d+,\s*"key"'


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


@dataclass(frozen=True)
class Question:
    """A held-out prompt that the models answer, with the answers that the data gives to it."""

    text: str
    chosen: list[str]
    rejected: list[str]
    columns: dict[str, Any] = field(default_factory=dict)  # the row's, where a judge will read them


@dataclass(frozen=True)
class Answer:
    """A model's greedy answer."""

    text: str
    tokens: int
    has_ended: bool  # False: it was cut off at the limit
    opening: str = ""  # the start of it that the prompt holds, such as a chat template's <think>


@dataclass(frozen=True)
class ChangedAnswer:
    """A prompt outside the task, with the start's answer and the trained model's."""

    prompt: str
    before: str
    after: str
    kl: float


@dataclass(frozen=True)
class Forgetting:
    kl: float  # from the start, in nats for each token of the start's answers
    default_limit: float
    origin: str  # of the prompts, as in `Retained`
    prompts: int
    most_changed: list[ChangedAnswer] = field(default_factory=list)


@dataclass
class ModelScores:
    rows: dict[str, ScoredRow]
    answers: dict[str, Answer] = field(default_factory=dict)  # by prompt
    forgetting: Forgetting | None = None


@dataclass
class RunScores:
    trained: ModelScores
    start: ModelScores | None  # None for a reward model, whose head starts random
    start_name: str  # empty for a whole model from elsewhere, which stands in for its own start
    vocabulary: str
    questions: dict[str, Question]  # by prompt
    held_out_rows: int
    notes: list[str]
    grader: Grader | None = None
    # The tokens that scoring computed, by a name for each piece of work. Runs that share a start share that name.
    tokens: dict[str, int] = field(default_factory=dict)
    start_identity: str = ""  # empty like `start_name`, and in scores that an earlier release stored

    def has_same_start(self, other: "RunScores") -> bool:
        """True if both runs started from one model. Where an identity was not stored, the names have to do."""
        if self.start_identity and other.start_identity:
            return self.start_identity == other.start_identity
        return self.start_name == other.start_name


def is_choosing(prompt: str) -> bool:
    """Winners are chosen on these prompts, and reported on the others. It depends on the prompt's text alone."""
    return xxhash.xxh3_64_intdigest(prompt.encode()) % 2 == 0


def file_marks(path: Path) -> list[Any]:
    """Changes when a file below `path` does, and survives a copy that keeps times. A model's card does not count."""
    files = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())
    return [[file.name, file.stat().st_size, int(file.stat().st_mtime)] for file in files if file.name != CARD_NAME]


def _file(folder: RunFolder, options: Options, pause: int | None) -> Path:
    if pause is not None:  # two rounds of a short race can end at one step
        return folder.path / f"scores-step-{pause}-prompts-{options.round_prompts}.json"
    # After an edit of the data, the held-out rows cannot be scored again, so other rows must not take their place.
    return folder.path / ("scores-other-data.json" if options.data else "scores.json")


def _key(folder: RunFolder, options: Options, pause: int | None) -> str:
    """Scores are of the held-out rows as they were when first scored. Only files that options name are read again."""
    run = folder.read_run()
    retain = options.retain
    if not retain and run.retain.source:
        retain = run.retain.source.path
    named = [options.data or "", retain or "", *(options.task.rewards if options.task else [])]
    # A judge's file is left out, because its verdicts are not part of the scores.
    paths = [name for name in named if name.startswith("/")]
    # A function's name, or a classifier's label, follows its path after a colon.
    files = [path.rpartition(":")[0] if ":" in path and not Path(path).exists() else path for path in paths]
    marks = [file_marks(Path(name)) for name in files]
    if options.data and is_url(options.data):  # its query, which may tell two files apart, is not stored
        marks.append([sources_digest([SourceSpec(path=options.data)])])
    asked = redacted(asdict(options) | {"retain": retain})
    if pause is not None:  # they outlive the checkpoint, and config.yaml changes with each round
        return json.dumps([asked, marks, stored_inputs(folder)])
    if modules := _reward_modules(options, files):
        marks.append(modules)
    marks += [file_marks(folder.final), [xxhash.xxh3_64_hexdigest(folder.config_file.read_bytes())]]
    if options.task:
        asked["rewards_version"] = REWARDS_VERSION
    return json.dumps([asked | {"trust_code": options.trust_code and bool(run.plugins)}, marks])


def _reward_modules(options: Options, known: list[str]) -> list[str]:
    """Return hashes of the task's code beyond the `known` files: rewards named by module, and what rewards import."""
    registry, entries = RewardRegistry(), options.task.rewards if options.task else []
    code = [entry for entry in entries if registry.is_code(entry) and not registry.judge_file(entry)]
    return [mark for entry in code for file, mark in code_digests(entry).items() if file not in known]


def _rows_from(stored: dict[str, Any]) -> dict[str, ScoredRow]:
    return {
        key: ScoredRow(row["prompt"], [Side(**side) for side in row["sides"]], row["reward"])
        for key, row in stored["rows"].items()
    }


def _model_from(stored: dict[str, Any]) -> ModelScores:
    scores = ModelScores(_rows_from(stored), {key: Answer(**answer) for key, answer in stored["answers"].items()})
    if forgetting := stored["forgetting"]:
        changed = [ChangedAnswer(**each) for each in forgetting["most_changed"]]
        scores.forgetting = Forgetting(**forgetting | {"most_changed": changed})
    return scores


def _run_from(stored: dict[str, Any]) -> RunScores:
    parts: dict[str, Any] = {
        "trained": _model_from(stored["trained"]),
        "start": stored["start"] and _model_from(stored["start"]),
        "questions": {key: Question(**question) for key, question in stored["questions"].items()},
        "grader": stored["grader"] and Grader(**stored["grader"]),
    }
    return RunScores(**stored | parts)


def may_be_of_another_start(stored: dict[str, Any], folder: RunFolder) -> bool:
    """True for stored results that an earlier release may have measured on the start of another run.

    It stored no identity, and shared a start between runs that differed in their quantized layers or token rows.
    """
    if "start_identity" in stored:
        return False
    policy = folder.read_run().policy
    lacks_rows_of_others = not policy.vocabulary.trains_unlearned_tokens
    return policy.quantization.is_applied_on_load or folder.token_rows_file.exists() or lacks_rows_of_others


def read_scores(folder: RunFolder, options: Options, pause: int | None = None) -> RunScores | None:
    """None for a file that is absent, damaged, of another format or made with other options."""
    try:
        stored = json.loads(_file(folder, options, pause).read_text(encoding="utf-8"))
        key = json.dumps(redacted(json.loads(stored.pop("key"))))  # an earlier release stored a URL whole
        if (stored.pop("format_version"), key) != (FORMAT_VERSION, _key(folder, options, pause)):
            return None
        if stored["start"] and may_be_of_another_start(stored, folder):
            return None
        return _run_from(stored)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, Refusal):
        return None


def read_first_format(folder: RunFolder) -> RunScores | None:
    """Return the log-probs and rewards in a scores.json of format 1, if they are of the run's present final/."""
    try:
        stored = json.loads((folder.path / "scores.json").read_text(encoding="utf-8"))
        marks = json.loads(stored["key"])[1][0]
        if stored["format_version"] != 1 or [m for m in marks if m[0] != CARD_NAME] != file_marks(folder.final):
            return None
        trained, start = (stored[name] and ModelScores(_rows_from(stored[name])) for name in ("trained", "start"))
        return RunScores(trained, start, stored["start_name"], stored["vocabulary"], {}, stored["held_out_rows"], [])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def write_scores(folder: RunFolder, options: Options, scores: RunScores, pause: int | None = None) -> None:
    stored = {"format_version": FORMAT_VERSION, "key": _key(folder, options, pause), **asdict(scores)}
    try:
        atomic_write_if_ours(_file(folder, options, pause), json.dumps(stored, default=str), OPENING)
    except OSError as error:
        log.info("The scores of %s cannot be kept for next time: %s.", folder.path, error.strerror)


def scoring_tokens(folder: RunFolder) -> dict[str, int]:
    """Return the tokens that all the stored scores of a run took, by the name of each piece of work."""
    tokens: dict[str, int] = {}
    for file in sorted(folder.path.glob("scores*.json")):
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))["tokens"]
        except (OSError, ValueError, KeyError, TypeError):  # damaged, of the first format, or not ours
            continue
        tokens |= {str(file) if name == "trained" else name: count for name, count in stored.items()}
    return tokens
