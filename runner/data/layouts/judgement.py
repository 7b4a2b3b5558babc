"""Parses the cells that judge answers: a label, a score, a rank, a margin, or the winner of two."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from runner.core.errors import RowError, excerpt
from runner.data.records import AmbiguousValue, ClassNumber, normalize_name

_BOOLEANS = {
    **dict.fromkeys(("true", "t", "1", "+1", "yes", "y"), True),
    **dict.fromkeys(("false", "f", "0", "-1", "no", "n"), False),
}
_PLAIN_LABELS = {
    **_BOOLEANS,
    **dict.fromkeys(("1.0", "1,0", "good", "desirable", "chosen"), True),
    **dict.fromkeys(("0.0", "0,0", "bad", "undesirable", "rejected"), False),
}
# These mean feedback in a column of any name.
THUMBS = {
    **dict.fromkeys(("thumbs_up", "thumb_up", "thumbsup", "thumbup", "upvote", "upvoted", "👍"), True),
    **dict.fromkeys(("thumbs_down", "thumb_down", "thumbsdown", "thumbdown", "downvote", "downvoted", "👎"), False),
}
VERDICTS = {
    **THUMBS,
    **dict.fromkeys(("good", "desirable", "chosen", "up", "like", "liked", "positive", "pos", "helpful"), True),
    **dict.fromkeys(("bad", "undesirable", "rejected", "down", "dislike", "disliked", "negative", "neg"), False),
    **dict.fromkeys(("accept", "accepted", "approve", "approved", "correct", "pass", "passed", "success"), True),
    **dict.fromkeys(("unhelpful", "not_helpful", "reject", "incorrect", "wrong", "fail", "failed", "failure"), False),
    **dict.fromkeys(("✅", "✓", "✔"), True),
    **dict.fromkeys(("❌", "✗", "✘", "poor"), False),
}
# What exports write where nobody judged an answer.
_UNJUDGED = {"", "n/a", "#n/a", "na", "nan", "null", "none", "_", "unrated", "neutral", "no_feedback", "not_rated"}
# An emoji's skin tone and its variation selector.
_EMOJI_MODIFIER = re.compile("[\U0001f3fb-\U0001f3ff\ufe0f]")
# "4/5", "4 out of 5", "4 stars" and "80%" are read as the number that they start with.
_SCORE_UNIT = re.compile(r"((/|outof)\d+|stars?|%)$", re.IGNORECASE)
# A survey's "5 - Excellent" or "1 (poor)". A range such as "3-4" has no word.
_NAMED_STEP = re.compile(r"\s*(\d+)\s*[-\u2013=:(]\s*[^\W\d][^\d]*")
_STARS = re.compile("([★⭐]*)☆*")
_MAX_JUDGEMENT_LENGTH = 100  # characters
_TIE = re.compile(r"(tie|both|neither|draw|equal|same)(_.*|bad|good)?")
# How a column's name ends, or a winner is named: output_1, responseB, "Model A".
_SIDE = re.compile(r"(?:(?P<stem>.*?)_?)(?P<side>[012]|(?<![a-z])[ab]|(?<=response)[ab]|(?<=answer)[ab])")
# With one of these words, a cell compares or denies sides: "a over b", "not a", "minus 1".
_NOT_IN_A_NAME = {"a", "b", "not", "no", "minus", "neg", "negative", "plus", "than", "over", "worse"}
# As `data.winner_values`, these make the sign of a number decide.
_SIGNS = {"negative", "positive"}
_DASH = re.compile("[\u2010-\u2015\u2212]")
# A minus after a word, as in "score -2". The hyphen of "model-2" follows a letter directly.
_MINUS_IN_TEXT = re.compile(r"[\s_][-\u2010-\u2015\u2212]\d")
_NUMERAL = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def class_name_or_value(value: Any, values: Sequence[str] = ()) -> Any:
    """Return the name of a `ClassLabel`'s class, and any other cell as it is.

    A class gives its number if the user's `values`, such as `data.label_values`, list its number and not its name.
    """
    if not isinstance(value, ClassNumber):
        return value
    listed = set(map(judgement_text, values))
    if str(value) in listed and judgement_text(value.name) not in listed:
        return int(value)
    return value.name


def judgement_text(value: Any) -> str:
    """Return a label or a score as text that can be compared, so that "Thumbs Up" is "thumbs_up" and 1.0 is "1"."""
    return _normalize_judgement(str(class_name_or_value(value)).strip()[:_MAX_JUDGEMENT_LENGTH])


@lru_cache(maxsize=4096)
def _normalize_judgement(text: str) -> str:
    """Do the work of `judgement_text`. A file repeats a few labels in every row, so the results are kept."""
    return _normalize_winner(_EMOJI_MODIFIER.sub("", text))


def is_unjudged(value: Any) -> bool:
    """True for a label or a score that was not given: null, blank, "N/A" and the like."""
    return judgement_text(value) in _UNJUDGED


def as_boolean(value: Any) -> bool | None:
    """Return what a cell such as true, 0 or "yes" says, or None for any other cell."""
    said = judgement_text(value)
    if said not in _BOOLEANS and (number := _parse_number(said)) in (-1, 0, 1):  # such as 1.00E+00
        return number == 1
    return _BOOLEANS.get(said)


def as_label(value: Any) -> bool | None:
    """Return True for a cell that means desirable, False for one that means undesirable, and None for any other."""
    return VERDICTS.get(judgement_text(value), as_boolean(value))


def as_score(value: Any) -> float | None:
    """Return the finite number in a cell, or None if it holds none."""
    value = class_name_or_value(value)
    if isinstance(value, str) and len(value) <= _MAX_JUDGEMENT_LENGTH:
        number = _parse_written_score(value)
    elif isinstance(value, bool):
        number = float(value)
    else:
        number = _parse_number(str(value)[:_MAX_JUDGEMENT_LENGTH])
    if number is None or not math.isfinite(number):
        return None
    return number


def _parse_written_score(text: str) -> float | None:
    """Return the number in a text such as "4/5", "4 - Good" or "★★★★☆", or None if it holds none."""
    if step := _NAMED_STEP.fullmatch(text):
        return float(step[1])
    compact = _EMOJI_MODIFIER.sub("", "".join(text.split()))
    if compact and (stars := _STARS.fullmatch(compact)):
        return float(len(stars[1]))
    return _parse_number(_SCORE_UNIT.sub("", compact))


def parse_label(value: Any, values: Sequence[str] = ()) -> bool | None:
    """Return True for a label that means desirable, False for undesirable, and None if no label was given.

    `values` says what the cell holds for each, in place of the usual words. Any other label raises RowError or,
    if it is a number, AmbiguousValue.
    """
    value = class_name_or_value(value, values)
    if values:
        return _parse_named_label(value, values)
    label = as_label(value)
    if label is not None or is_unjudged(value):
        return label
    cause = f"the label {excerpt(value)} is neither true nor false, nor a word such as good, bad or thumbs_up"
    ignore = "if the column is no such label, set data.columns.label=null"
    # On a scale that goes on beyond 1, the rows that were read as desirable are among the worst.
    if as_score(value) is not None:
        raise AmbiguousValue(f"{cause}. If the column holds scores, name it with data.columns.score; {ignore}")
    fix = "Say what the column holds for a good and for a bad answer with 'data.label_values=[GOOD,BAD]'"
    raise RowError(f"{cause}. {fix}; {ignore}")


def parse_plain_label(value: Any) -> bool:
    """Return a label as a run with `compat.unread_feedback` reads it, which knows no thumbs. Raises RowError."""
    label = _PLAIN_LABELS.get(str(value).strip().casefold())
    if label is None:
        raise RowError(f"the label {excerpt(value)} is neither true nor false. Write true/false, 1/0 or yes/no")
    return label


def _parse_named_label(value: Any, values: Sequence[str]) -> bool | None:
    """Return whether a label is the first of `data.label_values` and not the second, or None if it was not given."""
    named = [judgement_text(name) for name in values]
    said = judgement_text(value)
    if said in named:
        return said == named[0]
    # A table may spell true as 1 or as "yes".
    booleans = [as_boolean(name) for name in values]
    if set(booleans) == {True, False} and as_boolean(value) is not None and "-1" not in (said, *named):
        return as_boolean(value) == booleans[0]
    if is_unjudged(value):
        return None
    raise RowError(f"the label {excerpt(value)} is neither of data.label_values. Correct it")


def parse_score(value: Any, role: str, label_values: Sequence[str]) -> float | None:
    """Return a score, a rank or a label as a number that is higher for a better answer, or None if it was not given.

    `role` says which of the three the cell is. Raises RowError.
    """
    if role == "label":
        label = parse_label(value, label_values)
        if label is None:
            return None
        return float(label)

    value = class_name_or_value(value)
    number = as_score(value)
    if number is None:
        if is_unjudged(value):
            return None
        raise RowError(f"the {role} {excerpt(value)} is not a number. Write it as in 4 or 0.5, or leave it empty")
    if role == "rank":
        return 0.0 - number  # Unlike -number, this gives no negative zero.
    return number


def parse_margin(value: Any) -> float | None:
    """Return the finite number in a cell, or None if the cell is empty. Raise RowError for anything else."""
    value = class_name_or_value(value)
    if value is None or not str(value).strip():
        return None
    with suppress(ValueError):
        margin = float(str(value))
        if math.isfinite(margin):
            return margin
    raise RowError(f"the margin {excerpt(value)} is not a number. Write it as in 1.5, or set data.columns.margin=null")


def split_side_suffix(name: str) -> tuple[str, str]:
    """Split a name such as output_1 or response_b into its stem and its side: 0, 1, 2, a, b, or "" for none."""
    found = _SIDE.fullmatch(name)
    if not found:
        return name, ""
    return found["stem"], found["side"]


def parse_winner(value: Any, columns: Sequence[str], values: Sequence[str]) -> int | None:
    """Return the index of the better of two columns, or None for a tie.

    `values` says what the cell holds for each, or that its sign decides. Without them, the cell must name a column
    or the end of its name, as a bare 0 or 1 could mean either side.
    """
    value = class_name_or_value(value, values)
    said = _normalize_winner(value)
    if not said:
        raise RowError("its winner is empty. Fill it in")
    number = _parse_number(value)
    named = list(columns)
    if values:
        named = [_normalize_winner(name) for name in values]

    if number is not None and set(named) == _SIGNS:
        if number == 0:
            return None
        if number < 0:
            return named.index("negative")
        return named.index("positive")

    if values:
        said = said.removeprefix("+")
        named = [name.removeprefix("+") for name in named]
    if said in named:
        return named.index(said)
    if _TIE.fullmatch(said):
        return None

    sides = [split_side_suffix(column)[1] for column in columns]
    if not values and not _MINUS_IN_TEXT.search(str(value)):
        side = _named_side(said, columns)
        if side and sides.count(side) == 1:
            return sides.index(side)

    is_signed = number is not None and said.startswith(("-", "+"))
    if is_signed or (number is not None and values and any(name.startswith("-") for name in named)):
        raise AmbiguousValue(
            f"the winner {excerpt(value)} is on a scale with signs, and names neither {columns[0]} nor {columns[1]}. "
            f"Set 'data.winner_values=[negative,positive]' if a number below 0 means that {columns[0]} is better, "
            f"and 'data.winner_values=[positive,negative]' if it means that {columns[1]} is"
        )
    if values:
        raise RowError(f"the winner {excerpt(value)} is neither of data.winner_values, nor a tie. Correct it")
    message = (
        f"the winner {excerpt(value)} names neither {columns[0]} nor {columns[1]}. Say what the column holds when "
        f"{columns[0]} is better and when {columns[1]} is, in that order, with 'data.winner_values=[FIRST,SECOND]'"
    )
    if number is None:
        raise RowError(message)
    # Another number suggests another way of counting, under which the rows that were understood are reversed.
    raise AmbiguousValue(message)


def _named_side(said: str, columns: Sequence[str]) -> str:
    """Return the side suffix that a winner such as `2`, `b` or `model_b` names, or "" if it names none.

    A last character is not enough, because `-2`, `0.2` and `a>b` also end in that of a side.
    """
    stem, side = split_side_suffix(said)
    if said == side or (stem and any(column.endswith(said) for column in columns)):
        return side
    words = stem.removesuffix("#").rstrip("_").split("_")
    if all(word.isalpha() and word not in _NOT_IN_A_NAME for word in words):
        return side
    return ""


def _normalize_number_text(value: Any) -> str:
    """Return a cell's text without spaces, with "-" for any dash and "." for a decimal comma."""
    text = unicodedata.normalize("NFKC", str(value))
    return re.sub(r"[\s\ufeff\u200b]", "", _DASH.sub("-", text)).replace(",", ".")


def _parse_number(value: Any) -> float | None:
    """Parse a cell as a float, or return None if it is not a number."""
    numeral = _normalize_number_text(value)
    if not _NUMERAL.fullmatch(numeral):
        return None
    return float(numeral)


def _normalize_winner(value: Any) -> str:
    """Return a winner as text that can be compared: a number without a trailing ".0", or else a normalized name."""
    if _parse_number(value) is None:
        return normalize_name(re.sub(r"(?<=\d)[.,]0+$", "", str(value).strip()))
    return re.sub(r"(?<=\d)\.0+$", "", _normalize_number_text(value))
