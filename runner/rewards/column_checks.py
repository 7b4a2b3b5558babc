"""Refuses, before training, a reward that needs a column which the data lacks or which it cannot read."""

import inspect
import logging
import random
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.config.plugins import RewardFunction
from runner.core.errors import Refusal, did_you_mean, escaped, excerpt, nearest
from runner.core.overrides import override
from runner.data.readers.nested import follow_keys, split_path
from runner.data.records import normalize_name
from runner.rewards.answer_column import ANSWER_KEYS, UnreadableAnswer, accepted_answers, dotted_paths
from runner.rewards.builtin import AnswerReward, ExactMatch
from runner.rewards.judge.grading import ModelJudge

log = logging.getLogger(__name__)

Row = Mapping[str, Any]

STANDARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
# Every cell's shape is checked. Reading a formula is slow, so that is tried on a sample of this many.
SAMPLED_CELLS = 200
_LIKELY_KEYS = (*ANSWER_KEYS, "solution", "completion")


@dataclass
class ColumnSurvey:
    """Collects a count, a random sample and the first unreadable one of the cells that a reward reads."""

    reward: AnswerReward
    filled: int = 0
    sample: list[Any] = field(default_factory=list)  # of the filled cells
    fault: tuple[UnreadableAnswer, Row] | None = None
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def add(self, row: Row) -> None:
        """Count the row's cell, and keep it if it is drawn for the sample or is the first that cannot be read."""
        column, keys = split_path(self.reward.path, row)
        if column is None or column == "prompt" or column in STANDARD_ARGUMENTS:
            return
        cell = follow_keys(row[column], keys)
        try:
            if not accepted_answers(cell):
                return
        except UnreadableAnswer as error:
            self.fault = self.fault or (error, row)
            return
        self.filled += 1
        if len(self.sample) < SAMPLED_CELLS:
            self.sample.append(cell)
            return
        place = self._random.randrange(self.filled)  # reservoir sampling: each cell is as likely to be kept
        if place < SAMPLED_CELLS:
            self.sample[place] = cell


@dataclass(frozen=True)
class ColumnCheck:
    """Checks that rewards can read the data. `entries` are the rewards as the user gave them under `key`."""

    entries: Sequence[str]
    key: str

    def __call__(self, functions: Mapping[str, RewardFunction], rows: Iterable[Row]) -> None:
        """Refuse the first reward that cannot read the rows, iterating once. `functions` is keyed by entry."""
        surveys = {
            entry: ColumnSurvey(function) for entry, function in functions.items() if isinstance(function, AnswerReward)
        }
        example: dict[str, Any] = {}  # a filled cell of each column, since a mix's sources differ in theirs
        for row in rows:
            example |= {name: value for name, value in row.items() if example.get(name) is None}
            for survey in surveys.values():
                survey.add(row)
        for entry, function in functions.items():
            if entry in surveys:
                self._check_answers(entry, surveys[entry], example)
            else:
                _check_arguments(entry, function, example)

    def _check_answers(self, entry: str, survey: ColumnSurvey, example: Row) -> None:
        """Refuse a reward whose column is missing, empty, or of a shape that it cannot read."""
        reward = survey.reward
        path = reward.path
        column = split_path(path, example)[0]
        if column is None or column == "prompt":
            cause = f"needs a column {path}, and the data has {escaped(', '.join(example))}"
            raise self._refusal(entry, reward, cause, example)
        if column in STANDARD_ARGUMENTS:
            raise Refusal(f"The reward {entry} cannot read a column called {column}, as rewards get that. Rename it.")
        if not reward.parses_cells:
            return

        if survey.fault:
            error, row = survey.fault
            raise self._refusal(entry, reward, f"cannot tell the answer in {path}, which holds {error}", row)
        if not survey.filled:
            raise self._refusal(entry, reward, f"finds nothing under {path} in any row", example)
        self._check_sample(entry, survey, example)

    def _check_sample(self, entry: str, survey: ColumnSurvey, example: Row) -> None:
        """Warn if the reward cannot read some of the sampled answers, and refuse it if it misses too many."""
        reward = survey.reward
        unread = [cell for cell in survey.sample if not reward.parse_cell(cell)]
        if not unread:
            return

        share = len(unread) / len(survey.sample)
        cause = f"cannot read {share:.1%} of the answers in {reward.path}, such as {excerpt(unread[0])}"
        # Beside other rewards, it may be meant for some of the rows only.
        if share < 1 and (share <= 0.5 or len(self.entries) > 1):
            log.warning("The reward %s %s. It does not apply to those rows.", entry, cause)
            return
        if isinstance(reward, ExactMatch):
            raise self._refusal(entry, reward, cause, example)
        fix = self._format_setting(entry, f"exact_match:{reward.path}")
        raise Refusal(f"The reward {entry} {cause}. Name another column, or compare them as text with {fix}")

    def _refusal(self, entry: str, reward: AnswerReward, cause: str, row: Row) -> Refusal:
        """Return the refusal for this cause, which suggests another path in the row."""
        return Refusal(f"The reward {entry} {cause}. {self._suggest_path(entry, reward, row)}")

    def _suggest_path(self, entry: str, reward: AnswerReward, row: Row) -> str:
        """Return advice that names the path most likely meant, among those that the reward can read."""
        name = entry.partition(":")[0]
        columns = {key: value for key, value in row.items() if key != "prompt" and key not in STANDARD_ARGUMENTS}
        readable = [path for path, value in dotted_paths(columns) if _can_read(reward, value)]
        inside = [path for path in readable if path.startswith(f"{reward.path.partition('.')[0]}.")]
        readable = inside or readable

        likely = []
        for key in _LIKELY_KEYS:
            likely += [path for path in readable if normalize_name(path.rpartition(".")[2]) == key]
        best = nearest(reward.path, readable, cutoff=0.8) or next(iter(likely or readable), None)
        if best is None:
            return f"Give each row its answer as text, a number or a list of them, and name it as in {name}:COLUMN."

        setting = self._format_setting(entry, f"{name}:{best}")
        advice = f"If the answers are in {escaped(best)}, use {escaped(setting)}"
        others = [path for path in readable if path != best][:8]
        if others:
            return f"It can also read {escaped(', '.join(others))}. {advice}"
        return advice

    def _format_setting(self, entry: str, replacement: str) -> str:
        """Format the rewards' override or flags for a shell, with `entry` replaced by `replacement`."""
        entries = [replacement if given == entry else given for given in self.entries]
        if self.key.startswith("--"):
            return " ".join(shlex.join([self.key, given]) for given in entries)
        return override(self.key, entries)


def _can_read(reward: AnswerReward, cell: Any) -> bool:
    """True if the reward finds an answer in the cell."""
    try:
        return bool(reward.parse_cell(cell))
    except UnreadableAnswer:
        return False


def _check_arguments(entry: str, function: RewardFunction, columns: Row) -> None:
    """Refuse a function with a required argument, or a judge with a listed column, that the data lacks."""
    others = columns.keys() - {"prompt"}
    if isinstance(function, ModelJudge):
        for path in function.columns:
            if split_path(path, columns)[0] in (None, "prompt"):
                known = escaped(", ".join(sorted(others))) or "no other"
                raise Refusal(
                    f"The reward {entry} lists the column {path}, and beside the prompt the data has {known}."
                )
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not is_variadic and name not in (*STANDARD_ARGUMENTS, *others):
            raise Refusal(
                f"The reward {entry} needs a column {name}, and the data has {escaped(', '.join(columns))}. "
                f"Rename the argument.{did_you_mean(name, [*others, *STANDARD_ARGUMENTS[:3]])}"
            )
