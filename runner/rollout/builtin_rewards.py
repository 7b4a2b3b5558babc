"""The rewards that need no code. Each factory takes the text after the colon, as in `regex:PATTERN`."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from runner.errors import Refusal

RewardFunction = Callable[..., Any]

# A minus sign counts unless it joins two terms, as in "7-3". Commas count between groups of three digits only.
NUMBER = re.compile(r"((?<![\w)])[-−])?\$?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)(?:/(\d+))?")
MAX_DIGITS = 100


def text_of(completion: Any) -> str:
    """A completion or an answer is text, or a list of chat turns."""
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        return str(completion[-1].get("content") or "")
    return format(Decimal(str(completion)), "f") if isinstance(completion, float) else str(completion)


def last_number(text: str) -> Fraction | None:
    """The first number after GSM8K's "####" if there is one, and else the last in the text."""
    _, marker, tail = text.rpartition("####")
    found = (marker and NUMBER.findall(tail)[:1]) or NUMBER.findall(text)[-1:]
    if not found or len(found[0][1] + found[0][2]) > MAX_DIGITS:
        return None
    sign, digits, denominator = found[0]
    return Fraction(digits.replace(",", "")) * (-1 if sign else 1) / (int(denominator or 1) or 1)


def _against_column(column: str, read: Callable[[str], Any]) -> RewardFunction:
    def reward(completions: list[Any], **columns: Any) -> list[float | None]:
        answers = columns.get(column, [None] * len(completions))
        expected = [None if answer is None else read(text_of(answer)) for answer in answers]
        return [
            None if wanted is None else float(read(text_of(completion)) == wanted)
            for completion, wanted in zip(completions, expected, strict=True)
        ]

    reward.column = column  # type: ignore[attr-defined]
    return reward


def exact_match(column: str) -> RewardFunction:
    return _against_column(column or "answer", lambda text: text.strip() or None)


def final_number(column: str) -> RewardFunction:
    return _against_column(column or "answer", last_number)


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


BUILT_IN = {factory.__name__: factory for factory in (exact_match, final_number, regex, length)}
