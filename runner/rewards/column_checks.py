"""Refuses, before training, a reward that needs a column which the data lacks or which it cannot read."""

import inspect
import logging
import random
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.config.plugins import RewardFunction
from runner.core.errors import Refusal, did_you_mean, nearest
from runner.core.overrides import override
from runner.core.wording import escaped, excerpt
from runner.data.records import plain_name
from runner.rewards.answer_column import ANSWER_KEYS, UnreadableAnswer, alternatives, follow, paths_in, split_path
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
    """What the rows hold under the path that one reward reads."""

    reward: AnswerReward
    filled: int = 0
    sample: list[Any] = field(default_factory=list)  # of the filled cells
    fault: tuple[UnreadableAnswer, Row] | None = None
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def add(self, row: Row) -> None:
        column, keys = split_path(self.reward.path, row)
        if column is None or column == "prompt" or column in STANDARD_ARGUMENTS:
            return
        cell = follow(row[column], keys)
        try:
            if not alternatives(cell):
                return
        except UnreadableAnswer as error:
            self.fault = self.fault or (error, row)
            return
        self.filled += 1
        if len(self.sample) < SAMPLED_CELLS:
            self.sample.append(cell)
        elif (place := self._random.randrange(self.filled)) < SAMPLED_CELLS:  # each cell is as likely to be kept
            self.sample[place] = cell


@dataclass(frozen=True)
class ColumnCheck:
    """Checks the rewards `entries`, which the user gave under `key`."""

    entries: Sequence[str]
    key: str

    def __call__(self, functions: Mapping[str, RewardFunction], rows: Iterable[Row]) -> None:
        """`functions` are by entry. The rows are read once, and none is kept."""
        surveys = {entry: ColumnSurvey(each) for entry, each in functions.items() if isinstance(each, AnswerReward)}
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
        reward, path = survey.reward, survey.reward.path
        column = split_path(path, example)[0]
        if column is None or column == "prompt":
            cause = f"needs a column {path}, and the data has {escaped(', '.join(example))}"
        elif column in STANDARD_ARGUMENTS:
            raise Refusal(f"The reward {entry} cannot read a column called {column}, as rewards get that. Rename it.")
        elif not reward.parses_cells:
            return
        elif survey.fault:
            cause, example = f"cannot tell the answer in {path}, which holds {survey.fault[0]}", survey.fault[1]
        elif not survey.filled:
            cause = f"finds nothing under {path} in any row"
        else:
            unread = [cell for cell in survey.sample if not reward.targets(cell)]
            if not unread:
                return
            share = len(unread) / len(survey.sample)
            cause = f"cannot read {share:.1%} of the answers in {path}, such as {excerpt(unread[0])}"
            # Beside other rewards, it may be meant for some of the rows only.
            if share < 1 and (share <= 0.5 or len(self.entries) > 1):
                log.warning("The reward %s %s. It does not apply to those rows.", entry, cause)
                return
            fix = self._with(entry, f"exact_match:{path}")
            if not isinstance(reward, ExactMatch):
                raise Refusal(f"The reward {entry} {cause}. Name another column, or compare them as text with {fix}")
        raise Refusal(f"The reward {entry} {cause}. {self._path_fix(entry, reward, example)}")

    def _path_fix(self, entry: str, reward: AnswerReward, row: Row) -> str:
        """Name the path that is most likely meant, among those that the reward can read."""
        name = entry.partition(":")[0]
        columns = {key: value for key, value in row.items() if key != "prompt" and key not in STANDARD_ARGUMENTS}
        readable = [path for path, value in paths_in(columns) if _can_read(reward, value)]
        inside = [path for path in readable if path.startswith(f"{reward.path.partition('.')[0]}.")]
        readable = inside or readable
        likely = [path for key in _LIKELY_KEYS for path in readable if plain_name(path.rpartition(".")[2]) == key]
        best = nearest(reward.path, readable, cutoff=0.8) or next(iter(likely or readable), None)
        if best is None:
            return f"Give each row its answer as text, a number or a list of them, and name it as in {name}:COLUMN."
        others = [path for path in readable if path != best][:8]
        also = f"It can also read {escaped(', '.join(others))}. " if others else ""
        return f"{also}If the answers are in {escaped(best)}, use {escaped(self._with(entry, f'{name}:{best}'))}"

    def _with(self, entry: str, replacement: str) -> str:
        """Return the setting with one entry replaced, as it is typed in a shell."""
        entries = [replacement if each == entry else each for each in self.entries]
        if self.key.startswith("--"):
            return shlex.join(word for each in entries for word in (self.key, each))
        return override(self.key, entries)


def _can_read(reward: AnswerReward, cell: Any) -> bool:
    try:
        return bool(reward.targets(cell))
    except UnreadableAnswer:
        return False


def _check_arguments(entry: str, function: RewardFunction, columns: Row) -> None:
    others = columns.keys() - {"prompt"}
    for path in function.columns if isinstance(function, ModelJudge) else ():
        if split_path(path, columns)[0] in (None, "prompt"):
            known = escaped(", ".join(sorted(others))) or "no other"
            raise Refusal(f"The reward {entry} lists the column {path}, and beside the prompt the data has {known}.")
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not is_variadic and name not in (*STANDARD_ARGUMENTS, *others):
            raise Refusal(
                f"The reward {entry} needs a column {name}, and the data has {escaped(', '.join(columns))}. "
                f"Rename the argument.{did_you_mean(name, [*others, *STANDARD_ARGUMENTS[:3]])}"
            )
