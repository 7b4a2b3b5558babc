"""The rewards that need no code. Each factory takes the text after the colon, as in `regex:PATTERN`."""

import re
import threading
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from runner.config.plugins import RewardFactory, RewardFunction
from runner.core.errors import Refusal
from runner.rollout.final_answer import final_answer, last_box
from runner.rollout.judge import ModelJudge

MATH_SECONDS = 5


def text_of(completion: Any) -> str:
    """A completion or an answer is text, or a list of chat turns."""
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        return str(completion[-1].get("content") or "")
    return format(Decimal(str(completion)), "f") if isinstance(completion, float) else str(completion)


def _against_column(column: str, read: Callable[[str], Any], is_right: Callable[[str, Any], bool]) -> RewardFunction:
    """`read` gives what an answer in the column asks for, or None if it asks for nothing."""

    def reward(completions: list[Any], **columns: Any) -> list[float | None]:
        answers = [None if answer is None else text_of(answer) for answer in columns.get(column, ())]
        wanted = {answer: read(answer) for answer in set(answers) if answer is not None}
        return [
            None if answer is None or wanted[answer] is None else float(is_right(text_of(completion), wanted[answer]))
            for completion, answer in zip(completions, answers or [None] * len(completions), strict=True)
        ]

    reward.column = column  # type: ignore[attr-defined]
    return reward


def exact_match(column: str) -> RewardFunction:
    return _against_column(column or "answer", lambda text: text.strip() or None, lambda a, b: a.strip() == b)


def final_number(column: str) -> RewardFunction:
    return _against_column(
        column or "answer",
        lambda answer: final_answer(answer, may_be_bare=True),
        lambda text, wanted: final_answer(text) == wanted,
    )


def math(column: str) -> RewardFunction:
    try:
        from math_verify import parse, verify
    except ImportError as error:
        raise Refusal('The math reward needs math-verify: pip install ".[math]" in the Espalier checkout.') from error

    def limit() -> int | None:
        """math-verify's is a signal, which only the main thread can have."""
        return MATH_SECONDS if threading.current_thread() is threading.main_thread() else None

    def read(text: str, *, may_be_bare: bool = False) -> list[Any]:
        # Left to itself, math-verify joins several boxes into a set, and reads LaTeX only between delimiters.
        if (answer := last_box(text)) is None and "####" in text:
            answer = None if (number := final_answer(text)) is None else str(number)
        if answer is None and may_be_bare and not re.search(r"\$.+\$|(?<![\\{a-zA-Z])[a-zA-Z]{3,} ", text):
            answer = text
        return parse(text if answer is None else f"$\\boxed{{{answer}}}$", parsing_timeout=limit())

    return _against_column(
        column or "answer",
        lambda answer: (answer.strip() and read(answer, may_be_bare=True)) or None,
        lambda text, wanted: verify(wanted, read(text, may_be_bare=len(text.split()) == 1), timeout_seconds=limit()),
    )


def judge(file: str) -> RewardFunction:
    return ModelJudge(file)


def regex(pattern: str) -> RewardFunction:
    if not pattern:
        raise Refusal("The regex reward needs a pattern, as in rl_method.rewards=['regex:^Answer'].")
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise Refusal(f"The reward regex:{pattern} is not a regular expression: {error}.") from error
    return lambda completions, **_: [float(bool(compiled.search(text_of(text)))) for text in completions]


def length(target: str) -> RewardFunction:
    if not target.isdecimal() or int(target) < 1:
        raise Refusal("The length reward needs a number of tokens to aim for, as in rl_method.rewards=[length:32].")
    return lambda completion_ids, **_: [-abs(len(ids) - int(target)) / int(target) for ids in completion_ids]


BUILT_IN: Mapping[str, RewardFactory] = {
    factory.__name__: factory for factory in (exact_match, final_number, math, regex, length, judge)
}
