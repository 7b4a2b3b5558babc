"""The rewards that need no code. Each factory takes the text after the colon, as in `regex:PATTERN`."""

import math
import re
import threading
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from runner.config.plugins import RewardFactory, RewardFunction
from runner.core.errors import Refusal
from runner.core.installation import extra_command
from runner.data.readers.nested import follow_keys, split_path
from runner.rendering.thoughts import extract_answer
from runner.rewards.answer_column import Alternative, SerializedCell, accepted_answers
from runner.rewards.final_answer import final_answer, joins_formulas, last_box
from runner.rewards.images import content_text
from runner.rewards.judge.grading import ModelJudge

MATH_SECONDS = 5
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,99})(?:\.\d{1,99})?(?:e[-+]?\d{1,2})?")
_WHOLE_NUMBER_AS_FLOAT = re.compile(r"-?(?:0|[1-9]\d{0,14})\.0")  # as a table's column of floats is written out
# How worked solutions end in GSM8K and in MetaMathQA.
_MARKED_ANSWER = re.compile(r"(?:#### ?(?=[-$\d])|The (?:final )?answer is:? )([^\n]{1,200}?)\.?\Z")

# A closing "Answer: 3\sqrt{2}" without delimiters, in which math-verify would read the 3 alone.
_UNDELIMITED_FORMULA = re.compile(r"(?i:answer(?: is:?|:))[* ]*((?=[^\n]*[\\^])[^\n$]{1,200})\Z")
_WORD_OR_DELIMITER = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,}|\\[(\[]")
# Not "2e-1", which is also twice Euler's number less 1.
_SCIENTIFIC = re.compile(r"-?\d+(?:\.\d+[eE][-+]?\d\d?|[eE]\d\d?|[eE][-+]\d\d)")
_SMALL, _SMALL_TOLERANCE = 1e-3, 1e-3


def as_text(completion: Any) -> str:
    """Convert a completion or an answer to text: a chat to its last turn, and a float without an exponent."""
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        return content_text(completion[-1].get("content"))
    if isinstance(completion, float):
        return format(Decimal(str(completion)), "f")
    return str(completion)


class AnswerReward:
    """The base of rewards that give 1 if the answer matches a column's, 0 if not, and None for an empty cell."""

    parses_cells = True  # a cell may hold several answers, or a shape that cannot be read

    def __init__(self, path: str) -> None:
        self.path = path or "answer"

    def __call__(self, /, completions: list[Any], **columns: Any) -> list[float | None]:
        """Return each completion's reward. `columns` has the data's columns, with a cell for each completion."""
        column, keys = split_path(self.path, columns)
        if not column:
            return [None] * len(completions)
        targets_by_cell: dict[str, list[Any]] = {}  # the completions of a group share their cell
        rewards: list[float | None] = []
        for completion, cell in zip(completions, columns[column], strict=True):
            if repr(cell) not in targets_by_cell:
                targets_by_cell[repr(cell)] = self.parse_cell(follow_keys(cell, keys))
            targets = targets_by_cell[repr(cell)]
            if not targets:
                rewards.append(None)
                continue
            answer = self.extract_answer(as_text(completion))
            rewards.append(float(answer is not None and self.is_right(answer, targets)))
        return rewards

    def extract_answer(self, text: str) -> str | None:
        """Return the text after the thought, or None if the thought never ends.

        If that text has <answer> tags, as in DeepSeek-R1's format, return only what the last one holds.
        """
        answer = extract_answer(text)
        if answer is None or "<answer>" not in answer:
            return answer
        return answer.rpartition("<answer>")[2].partition("</answer>")[0]

    def parse_cell(self, cell: Any) -> list[Any]:
        """Parse a cell's accepted answers into the targets that `is_right` takes. Raises UnreadableAnswer."""
        targets = []
        for accepted in accepted_answers(cell):
            if type(accepted) is not str:
                targets += self.parse_answer(accepted)
                continue
            answer = self.extract_answer(accepted)  # a worked solution may hold a thought too
            if answer is not None:
                targets += self.parse_answer(answer)
        return targets

    def parse_answer(self, answer: Alternative) -> list[Any]:
        """Parse one accepted answer into targets, or return an empty list if this reward cannot check it."""
        raise NotImplementedError

    def is_right(self, answer: str, targets: list[Any]) -> bool:
        """True if the answer matches any of the targets."""
        raise NotImplementedError


class ExactMatch(AnswerReward):
    """Compares the answer with the column as text, or as a number where the column holds one."""

    def parse_answer(self, answer: Alternative) -> list[Any]:
        """Return the answer as a number or as stripped text, plus any final answer that the text boxes or marks."""
        if not isinstance(answer, str):
            return [Decimal(str(answer))]
        text = answer.strip()
        if not text:
            return []
        if isinstance(answer, SerializedCell):
            return [text]
        targets: list[Any] = [text]
        if _WHOLE_NUMBER_AS_FLOAT.fullmatch(text):
            targets.append(Decimal(text))
        if box := last_box(text):
            targets.append(box.strip())
        elif marked := _MARKED_ANSWER.search(text):
            targets += [marked[1], re.sub(r"(?<=\d),(?=\d{3}\b)", "", marked[1])]
        elif formula := re.fullmatch(r"\$([^$]+)\$", text):
            targets.append(formula[1].strip())
        return targets

    def is_right(self, answer: str, targets: list[Any]) -> bool:
        """True if the stripped answer equals a target, as text or as a plain number."""
        answer = answer.strip()
        return answer in targets or (bool(_PLAIN_NUMBER.fullmatch(answer)) and Decimal(answer) in targets)


class FinalNumber(AnswerReward):
    """Compares the final number or expression of the answer with that of the column."""

    def parse_answer(self, answer: Alternative) -> list[Any]:
        """Return the answer's final number or expression as the only target, or no target if it has none."""
        if isinstance(answer, float):
            return [answer]
        if isinstance(answer, SerializedCell):
            return []
        text = str(answer)
        if joins_formulas(text):  # its last number is only a part of the answer
            text = f"\\boxed{{{text}}}"
        target = final_answer(text, may_be_bare=True)
        if target is None:
            return []
        return [target]

    def is_right(self, answer: str, targets: list[Any]) -> bool:
        """True if the answer's final number or expression equals a target."""
        given = final_answer(answer)
        # A column of floats holds 1/3 as the float that is nearest to it.
        nearest_float = None
        if isinstance(given, Fraction):
            nearest_float = float(given)
        floats = [target for target in targets if isinstance(target, float)]
        exact = [target for target in targets if not isinstance(target, float)]
        return nearest_float in floats or given in exact


class Math(AnswerReward):
    """Uses math-verify to decide whether the answer is mathematically equivalent to the column's."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        try:
            from math_verify import parse, verify
        except ImportError as error:
            raise Refusal(f"The math reward needs math-verify. Run: {extra_command('math')}") from error
        self._parse = parse
        self._verify = verify

    def parse_answer(self, answer: Alternative) -> list[Any]:
        """Return math-verify's parse of the answer as the only target, or no target if it cannot be parsed."""
        text = as_text(answer)
        if not text.strip() or isinstance(answer, SerializedCell):
            return []
        parsed = self.parse(text, _marked_formula(text, may_be_bare=True))
        if not parsed:
            return []
        return [parsed]

    def is_right(self, answer: str, targets: list[Any]) -> bool:
        """True if math-verify finds the answer equivalent to a target, and not merely through its rounding."""
        given = self.parse(answer, _marked_formula(answer, may_be_bare=len(answer.split()) == 1))
        return any(
            self._verify(target, given, timeout_seconds=_math_timeout())
            and not self.differ_below_rounding(target[0], given[0])
            for target in targets
        )

    def parse(self, text: str, answer: str | None) -> list[Any]:
        """Parse `answer`, the final answer that `text` marks, with math-verify. If it is None, parse `text`."""
        if answer is None:
            text = text.replace("\\$", "")  # math-verify finds no number after a dollar sign in LaTeX
            formula = _UNDELIMITED_FORMULA.search(text.rstrip()[-250:])
            if formula is None or _WORD_OR_DELIMITER.search(formula[1]):
                return self.parse_latex(text)
            answer = formula[1]
        answer = re.sub(r"\A\*\*|\*\*(?=\.?\Z)", "", answer.strip())  # Markdown's bold
        answer = re.sub(r"(?<!\\right)(?<!\.)\.\Z", "", answer)
        answer = re.sub(r"\\?%\Z", "", answer)  # which math-verify cannot read inside a box
        if _SCIENTIFIC.fullmatch(answer):
            answer = format(Decimal(answer), "f")
        return self.parse_latex(f"$\\boxed{{{answer}}}$")

    def parse_latex(self, text: str) -> list[Any]:
        """Parse the text with math-verify, without any cleanup."""
        return list(self._parse(text, parsing_timeout=_math_timeout()))

    def differ_below_rounding(self, target: Any, given: Any) -> bool:
        """True if the target is tiny and `given` differs from it, which math-verify's 6 decimals could hide."""
        try:
            return 0 < abs(float(target)) < _SMALL and not math.isclose(target, given, rel_tol=_SMALL_TOLERANCE)
        except (TypeError, ValueError, OverflowError):  # one of them is not a real number
            return False


def _marked_formula(text: str, *, may_be_bare: bool) -> str | None:
    """Return the text's last box, its number after ####, with `may_be_bare` a text without words, or else None.

    Left to itself, math-verify joins several boxes into a set, and reads LaTeX only between delimiters.
    """
    box = last_box(text)
    if box is not None:
        return box
    if "####" in text:
        number = final_answer(text)
        if number is not None:
            return str(number)
    if may_be_bare and not re.search(r"\$.+\$|(?<![\\{a-zA-Z])[a-zA-Z]{3,} ", text):
        return text
    return None


def _math_timeout() -> int | None:
    """Return math-verify's time limit. It works by a signal, so only the main thread can have one."""
    if threading.current_thread() is threading.main_thread():
        return MATH_SECONDS
    return None


class Regex:
    """Gives 1 if the pattern occurs in the completion, else 0. It checks a format, so it reads the thought too."""

    def __init__(self, pattern: str) -> None:
        if not pattern:
            raise Refusal("The regex reward needs a pattern, as in rl_method.rewards=['regex:^Answer'].")
        try:
            self._pattern = re.compile(pattern, re.DOTALL)
        except re.error as error:
            raise Refusal(f"The reward regex:{pattern} is not a regular expression: {error}.") from error

    def __call__(self, /, completions: list[Any], **_: Any) -> list[float]:
        """Return 1 for each completion that contains the pattern, and 0 for the others."""
        return [float(bool(self._pattern.search(as_text(completion)))) for completion in completions]


def length(target: str) -> RewardFunction:
    """Return a reward that is 0 at `target` tokens, and falls with the relative distance from that length."""
    if not target.isdecimal() or int(target) < 1:
        raise Refusal("The length reward needs a number of tokens to aim for, as in rl_method.rewards=[length:32].")
    tokens = int(target)
    return lambda completion_ids, **_: [-abs(len(ids) - tokens) / tokens for ids in completion_ids]


BUILT_IN: Mapping[str, RewardFactory] = {
    "exact_match": ExactMatch,
    "final_number": FinalNumber,
    "math": Math,
    "regex": Regex,
    "length": length,
    "judge": ModelJudge,
}


# The rewards below are those that compare with a column, as they are under `RewardSpec.verbatim`. They take a
# completion's whole text for its answer, thought included, and a cell's printed form for the one right answer. A run
# that started with these rewards resumes with them, so what they pay must not change.


class VerbatimReward(AnswerReward):
    """An `AnswerReward` that takes the whole completion as the answer, and the cell's text as the only right one."""

    parses_cells = False

    def extract_answer(self, text: str) -> str | None:
        """Return the whole text, including any thought."""
        return text

    def parse_cell(self, cell: Any) -> list[Any]:
        """Parse the cell's text as one answer. A cell that is None has no targets."""
        if cell is None:
            return []
        return self.parse_answer(as_text(cell))


class VerbatimExactMatch(VerbatimReward, ExactMatch):
    """Accepts only the cell's exact text, apart from surrounding whitespace."""

    def parse_answer(self, answer: Alternative) -> list[Any]:
        """Return the stripped text as the only target, or no target if it is empty."""
        text = str(answer).strip()
        if not text:
            return []
        return [text]


class VerbatimFinalNumber(VerbatimReward, FinalNumber):
    """Compares with the cell's last number, even where the cell joins several formulas."""

    def parse_answer(self, answer: Alternative) -> list[Any]:
        """Return the text's final number or expression as the only target, or no target if it has none."""
        target = final_answer(str(answer), may_be_bare=True)
        if target is None:
            return []
        return [target]


class VerbatimMath(VerbatimReward, Math):
    """Leaves the text as it is for math-verify, and accepts its rounding."""

    def parse(self, text: str, answer: str | None) -> list[Any]:
        """Parse `answer` as a boxed formula, or `text` if it is None, without any cleanup."""
        if answer is None:
            return self.parse_latex(text)
        return self.parse_latex(f"$\\boxed{{{answer}}}$")

    def differ_below_rounding(self, target: Any, given: Any) -> bool:
        """Return False, so that math-verify's rounding always stands."""
        return False


# Each takes the place of the built-in reward of its name.
VERBATIM: Mapping[str, RewardFactory] = {
    "exact_match": VerbatimExactMatch,
    "final_number": VerbatimFinalNumber,
    "math": VerbatimMath,
}
