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
from runner.core.images import ImageFile
from runner.core.input_labels import with_input_labels
from runner.core.python_inputs import is_stored_code
from runner.core.urls import is_url
from runner.core.user_code import code_digests
from runner.evaluation.measures.grader import Grader
from runner.evaluation.options import ScoringOptions
from runner.evaluation.provenance import read_identifying_inputs, sources_digest
from runner.publishing.card.readme import CARD_NAME
from runner.rewards.registry import RewardRegistry
from runner.runs.folder import RunFolder
from runner.specs.data import SourceSpec

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# Raise this when built-in rewards pay an answer differently, so that stored task rewards are computed again.
REWARDS_VERSION = 2
# Raise this when the file of `--data` gives other rows, so that the scores on it are computed again.
OTHER_DATA_VERSION = 2
FILE_NAME = "scores.json"
OTHER_DATA_FILE_NAME = "scores-other-data.json"
FILE_OPENING = r'\{\s*"format_version": \d+,\s*"key"'  # tells our file from a user's of the same name


@dataclass(frozen=True)
class Side:
    """A model's scores for one answer that the data gives: one of a pair or a list, or a row's only answer."""

    good: bool  # it is a reference: the chosen or a desirable answer, or the best of a list
    tokens: int
    logp: float  # summed over its tokens; a reward model's score
    start_logp: float
    drift: float  # the sum over its tokens of |log-prob - the starting model's|
    # What the data says of an answer in a list. Both are None in any other row.
    score: float | None = None
    label: bool | None = None

    @property
    def is_desirable(self) -> bool | None:
        """Return whether the answer is desirable in itself, or None if the data only rates it against others."""
        if self.score is None:
            return self.good
        return self.label


@dataclass(frozen=True)
class ScoredRow:
    """One model's scores on one held-out row."""

    prompt: str  # a hash of its text, as is the row's key: the same under every tokenizer
    sides: list[Side]
    reward: float | None = None  # of the model's own answer
    cluster: str = ""  # see `HeldRow.cluster`

    @property
    def is_list(self) -> bool:
        """True if the row holds all of its prompt's answers, each with a score."""
        return any(side.score is not None for side in self.sides)

    @property
    def sampling_unit(self) -> str:
        """Return what the row shares with the rows that are not independent of it: its cluster, or else its prompt."""
        return self.cluster or self.prompt


@dataclass(frozen=True)
class Question:
    """A held-out prompt that the models answer, with the answers that the data gives to it."""

    text: str
    chosen: list[str]
    rejected: list[str]
    columns: dict[str, Any] = field(default_factory=dict)  # the row's, where a judge will read them
    images: list[ImageFile] = field(default_factory=list)  # in the order of their marks in `text`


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
    """How far a model has moved from its start on prompts outside the task."""

    kl: float  # from the start, in nats for each token of the start's answers
    default_limit: float
    origin: str  # of the prompts, as in `Retained`
    prompts: int
    most_changed: list[ChangedAnswer] = field(default_factory=list)


@dataclass
class ModelScores:
    """One model's scores and answers on the held-out rows."""

    rows: dict[str, ScoredRow]  # by the row's key
    answers: dict[str, Answer] = field(default_factory=dict)  # by prompt
    forgetting: Forgetting | None = None


@dataclass
class RunScores:
    """The scores of a run's model and of its start, with all else that ranking them needs."""

    trained: ModelScores
    start: ModelScores | None  # None for a reward model, whose head starts random
    start_name: str  # empty for a whole model from elsewhere, which stands in for its own start
    vocabulary: str  # a hash of the tokenizer's
    questions: dict[str, Question]  # by prompt
    held_out_rows: int  # including any that were not scored
    notes: list[str]
    grader: Grader | None = None
    # The tokens that scoring computed, by a name for each piece of work. Runs that share a start share that name.
    tokens: dict[str, int] = field(default_factory=dict)
    start_identity: str = ""  # empty like `start_name`, and in scores that an earlier release stored
    trained_on: list[str] = field(default_factory=list)  # the keys of the rows that are related to its training rows
    row_notes: list[str] = field(default_factory=list)  # on how the rows were read; unlike `notes`, no complaint
    # Those of the rows of `--data`. The scores hold for as long as none of them changes.
    images: list[ImageFile] = field(default_factory=list)

    def has_same_start(self, other: "RunScores") -> bool:
        """True if both runs started from one model. Where an identity was not stored, the names have to do."""
        if self.start_identity and other.start_identity:
            return self.start_identity == other.start_identity
        return self.start_name == other.start_name


def is_in_choosing_half(sampling_unit: str) -> bool:
    """True if a prompt, or a cluster of related ones, is in the half that winners are chosen on.

    Results are reported on the other half. It depends on the prompts' text alone.
    """
    return xxhash.xxh3_64_intdigest(sampling_unit.encode()) % 2 == 0


def write_scores(folder: RunFolder, options: ScoringOptions, scores: RunScores, pause: int | None = None) -> None:
    """Store a run's final scores, or those at step `pause` of a race. A write error is logged and not raised."""
    fields = asdict(scores, dict_factory=_without_empty_images)
    stored = {"format_version": FORMAT_VERSION, "key": _cache_key(folder, options, pause), **fields}
    try:
        atomic_write_if_ours(_scores_file(folder, options, pause), json.dumps(stored, default=str), FILE_OPENING)
    except OSError as error:
        log.info("The scores of %s cannot be kept for next time: %s.", folder.path, error.strerror)


def read_scores(folder: RunFolder, options: ScoringOptions, pause: int | None = None) -> RunScores | None:
    """Return the stored scores, or None if they are absent, damaged, of another format or made with other options."""
    try:
        stored = json.loads(_scores_file(folder, options, pause).read_text(encoding="utf-8"))
        key = json.dumps(redacted(json.loads(stored.pop("key"))))  # an earlier release stored a URL whole
        if stored.pop("format_version") != FORMAT_VERSION or key != _cache_key(folder, options, pause):
            return None
        if stored["start"] and may_have_wrong_start(stored, folder):
            return None
        if options.trust_code and any("--trust-code" in note for note in stored.get("row_notes", ())):
            return None  # an earlier run's rows can now be checked
        scores = _parse_run_scores(stored)
        if not all(image.is_unchanged() for image in scores.images):
            return None
        return scores
    except (OSError, ValueError, KeyError, TypeError, AttributeError, Refusal):
        return None


def read_format_1_scores(folder: RunFolder) -> RunScores | None:
    """Return the scores in a scores.json of format 1, or None if there is none or final/ has changed since."""
    try:
        stored = json.loads((folder.path / FILE_NAME).read_text(encoding="utf-8"))
        stored_stamps = json.loads(stored["key"])[1][0]
        stored_stamps = [stamp for stamp in stored_stamps if stamp[0] != CARD_NAME]
        if stored["format_version"] != 1 or stored_stamps != file_stamps(folder.final):
            return None
        start = None
        if stored["start"]:
            start = ModelScores(_parse_rows(stored["start"]))
        return RunScores(
            trained=ModelScores(_parse_rows(stored["trained"])),
            start=start,
            start_name=stored["start_name"],
            vocabulary=stored["vocabulary"],
            questions={},
            held_out_rows=stored["held_out_rows"],
            notes=[],
        )
    except (OSError, ValueError, LookupError, TypeError):
        return None


def scoring_tokens(folder: RunFolder) -> dict[str, int]:
    """Return how many tokens were computed for the run's stored scores, keyed so that shared work has one key."""
    tokens: dict[str, int] = {}
    for file in sorted(folder.path.glob("scores*.json")):
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))["tokens"]
        except (OSError, ValueError, KeyError, TypeError):  # damaged, of the first format, or not ours
            continue
        for name, count in stored.items():
            if name == "trained":  # unlike the work on a start, this is done anew for every file
                tokens[str(file)] = count
            else:
                tokens[name] = count
    return tokens


def may_have_wrong_start(stored: dict[str, Any], folder: RunFolder) -> bool:
    """True for stored results that an earlier release may have measured on the start of another run.

    It stored no identity, and shared a start between runs that differed in their quantized layers or token rows.
    """
    if "start_identity" in stored:
        return False
    policy = folder.read_run().policy
    lacks_rows_of_others = not policy.vocabulary.trains_unlearned_tokens
    return policy.quantization.is_applied_on_load or folder.token_rows_file.exists() or lacks_rows_of_others


def file_stamps(path: Path) -> list[Any]:
    """Return the name, size and mtime of the file `path`, or of each file below it except the model card.

    They change when a file does, and survive a copy that keeps times.
    """
    if path.is_file():
        files = [path]
    else:
        files = sorted(file for file in path.rglob("*") if file.is_file())
    return [[file.name, file.stat().st_size, int(file.stat().st_mtime)] for file in files if file.name != CARD_NAME]


def _scores_file(folder: RunFolder, options: ScoringOptions, pause: int | None) -> Path:
    """Return the file that holds the scores for these options."""
    if pause is not None:  # two rounds of a short race can end at one step
        return folder.path / f"scores-step-{pause}-prompts-{options.round_prompts}.json"
    if options.data:
        # After an edit of the data, the held-out rows cannot be scored again, so other rows must not take their place.
        return folder.path / OTHER_DATA_FILE_NAME
    return folder.path / FILE_NAME


def _cache_key(folder: RunFolder, options: ScoringOptions, pause: int | None) -> str:
    """Return the cache key of a run's scores, which changes whenever they have to be computed again.

    Scores are of the held-out rows as they were when first scored. Only files that options name are read again.
    """
    run = folder.read_run()
    retain = options.retain
    if not retain and run.retain.source:
        retain = run.retain.source.path
    rewards = options.task.rewards if options.task else []

    transform = None
    if options.data:
        transform = run.data.all_sources[-1].transform

    files = _local_files([options.data or "", transform or "", retain or "", *rewards])
    stamps = [file_stamps(Path(file)) for file in files]
    if options.data and is_url(options.data):  # its query, which may tell two files apart, is not stored
        stamps.append([sources_digest([SourceSpec(path=options.data)])])
    settings = with_input_labels(redacted(asdict(options) | {"retain": retain}))
    if options.threshold in (None, run.data.sources[0].threshold):  # it changes nothing
        del settings["threshold"]
    if options.data:
        settings["other_data_version"] = OTHER_DATA_VERSION
    if pause is not None:  # these scores outlive the checkpoint, and config.yaml changes with each round
        return json.dumps([settings, stamps, read_identifying_inputs(folder)])

    if code_hashes := _reward_code_hashes(rewards, files):
        stamps.append(code_hashes)
    stamps.append(file_stamps(folder.final))
    stamps.append([xxhash.xxh3_64_hexdigest(folder.config_file.read_bytes())])
    if options.task:
        settings["rewards_version"] = REWARDS_VERSION
    settings["trust_code"] = options.trust_code and bool(run.plugins or transform)
    return json.dumps([settings, stamps])


def _local_files(names: list[str]) -> list[str]:
    """Return the local paths that these data sources and rewards name.

    A judge's file is not among them, because its verdicts are not part of the scores. Nor is that of the
    functions from Python, which each call writes anew.
    """
    files = []
    for name in names:
        if not name.startswith("/") or is_stored_code(name):
            continue
        if ":" in name and not Path(name).exists():
            files.append(name.rpartition(":")[0])  # a function's name, or a classifier's label, follows the colon
        else:
            files.append(name)
    return files


def _reward_code_hashes(rewards: list[str], known_files: list[str]) -> list[str]:
    """Return hashes of the rewards' code beyond `known_files`: rewards named by module, and what rewards import."""
    registry = RewardRegistry()
    hashes = []
    for reward in rewards:
        if registry.is_code(reward) and not registry.judge_file(reward):
            hashes += [digest for file, digest in code_digests(reward).items() if file not in known_files]
    return hashes


def _without_empty_images(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a record's fields without its `images` if there are none, so that scores of text keep their format."""
    return {name: value for name, value in fields if name != "images" or value}


def _with_parsed_images(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored record's fields, with its `images` rebuilt from their JSON."""
    return stored | {"images": [ImageFile(**image) for image in stored.get("images", ())]}


def _parse_run_scores(stored: dict[str, Any]) -> RunScores:
    """Rebuild a run's scores from their JSON."""
    scores = RunScores(**_with_parsed_images(stored))
    scores.trained = _parse_model_scores(stored["trained"])
    questions = stored["questions"].items()
    scores.questions = {prompt: Question(**_with_parsed_images(question)) for prompt, question in questions}
    if stored["start"]:
        scores.start = _parse_model_scores(stored["start"])
    if stored["grader"]:
        scores.grader = Grader(**stored["grader"])
    return scores


def _parse_model_scores(stored: dict[str, Any]) -> ModelScores:
    """Rebuild one model's scores from their JSON."""
    answers = {prompt: Answer(**answer) for prompt, answer in stored["answers"].items()}
    scores = ModelScores(_parse_rows(stored), answers)
    if forgetting := stored["forgetting"]:
        changed = [ChangedAnswer(**answer) for answer in forgetting["most_changed"]]
        scores.forgetting = Forgetting(**forgetting | {"most_changed": changed})
    return scores


def _parse_rows(stored: dict[str, Any]) -> dict[str, ScoredRow]:
    """Rebuild the scored rows from the JSON of one model's scores."""
    rows = {}
    for key, row in stored["rows"].items():
        sides = [Side(**side) for side in row["sides"]]
        rows[key] = ScoredRow(**row | {"sides": sides})
    return rows
