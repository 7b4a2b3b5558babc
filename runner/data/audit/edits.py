"""Lists the edits between two normalized texts, and decides whether they leave a row the same row.

The split asks whether two prompts are related, and errs towards yes. A duplicate may be deleted, so this errs towards
no. In return it sees the answers too: if they are the same, a changed word in the prompt probably changed nothing.

A typo or an added or missing word costs 1, and a replaced word costs 2. The prompt and each answer may cost 2, plus 1
for every ten words, up to 6 for a prompt and 100 for an answer. A word may be replaced in an answer of at least 12
words, and in a prompt that has at least 20 words or whose answers have at least four.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from rapidfuzz.distance import OSA, Levenshtein

from runner.data.audit.evidence import RowTexts
from runner.data.similarity.comparison import MIN_WORDS

# A text may differ by two typos or added words, and by one more in each ten words. A replaced word counts as two.
_BASE_COST = 2
_WORDS_PER_COST = 10
_MAX_COST = 100  # which keeps the comparison of very long texts linear
# A long prompt is mostly a passage, and a handful of words can make another question of it.
_MAX_PROMPT_COST = 6
# In fewer words than this, each one matters, so none may be replaced.
_WORDS_FOR_REPLACING = 12
# Without an answer that vouches for it, a prompt must be this long to have a word replaced.
_WORDS_FOR_REPLACING_ALONE = 20

# One of these more or less makes another statement. A number or an operator does so too.
_DECISIVE = re.compile(
    r"yes|no|true|false|not|never|none|without|except|cannot|(ca|wo|do|does|did|is|are|was|should|would|could)nt"
    r"|.*\d.*|[-+*/=<>^%]"
)


class Replacement(NamedTuple):
    """One word that stands in the place of another."""

    before: str  # the word in front of both
    first: str
    second: str


@dataclass
class Edits:
    """The small differences between two texts."""

    cost: int = 0
    replacements: list[Replacement] = field(default_factory=list)


def row_replacements(first: RowTexts, second: RowTexts) -> list[Replacement] | None:
    """Return the replaced words of two rows that differ by a few edits, or None if they differ by more."""
    is_vouched_for = sum(answer.count(" ") + 1 for answer in first.answers) >= MIN_WORDS
    edits = text_edits(first.prompt, second.prompt, is_vouched_for=is_vouched_for)
    if edits is None or edits.cost > _MAX_PROMPT_COST:
        return None
    prompt_words = first.prompt.count(" ") + 1
    if edits.replacements and not is_vouched_for:
        if prompt_words < _WORDS_FOR_REPLACING_ALONE or edits.cost > _BASE_COST:
            return None

    replacements = edits.replacements
    for answer, other in zip(first.answers, second.answers, strict=True):
        if answer != other and (answer in second.answers or other in first.answers):
            return None  # the answers resemble each other, and have changed places
        edits = text_edits(answer, other, is_vouched_for=True)
        if edits is None or (edits.replacements and answer.count(" ") + 1 < _WORDS_FOR_REPLACING):
            return None
        replacements += edits.replacements
    return replacements


def text_edits(first: str, second: str, *, is_vouched_for: bool) -> Edits | None:
    """Return the edits between two texts, or None if there are too many or one changes the meaning.

    Unless the rest of the row vouches for it, another letter in a short word makes another word, as in Iran and Iraq.
    """
    edits = Edits()
    if first == second:
        return edits
    words = first.split(" ")
    other_words = second.split(" ")
    length = min(len(words), len(other_words))
    budget = min(_BASE_COST + length // _WORDS_PER_COST, _MAX_COST)
    if length < MIN_WORDS or Levenshtein.distance(words, other_words, score_cutoff=2 * budget) > 2 * budget:
        return None

    for start, removed, added in _differing_stretches(words, other_words):
        if "".join(removed) == "".join(added) and not any(map(str.isdigit, removed + added)):
            edits.cost += 1  # a stray or missing space
            continue
        if len(removed) != len(added):
            if any(map(_DECISIVE.fullmatch, removed + added)):
                return None
            edits.cost += abs(len(removed) - len(added))
        for position, (word, other) in enumerate(zip(removed, added, strict=False), start):
            if _is_typo(word, other, is_vouched_for):
                edits.cost += 1
                continue
            are_letters = len(word) == len(other) == 1 and word.isascii()  # as in "plan A" and "plan B"
            if are_letters or _DECISIVE.fullmatch(word) or _DECISIVE.fullmatch(other):
                return None
            edits.cost += 2
            edits.replacements.append(Replacement("".join(words[max(position - 1, 0) : position]), word, other))
    if edits.cost > budget:
        return None
    return edits


def _differing_stretches(words: list[str], other_words: list[str]) -> list[tuple[int, list[str], list[str]]]:
    """Return, for each stretch between words that match, its start in `words` and the words of either side."""
    stretches = []
    start = other_start = 0
    for match in Levenshtein.editops(words, other_words, score_hint=_MAX_COST).as_matching_blocks():
        if match.a > start or match.b > other_start:
            stretches.append((start, words[start : match.a], other_words[other_start : match.b]))
        start = match.a + match.size
        other_start = match.b + match.size
    return stretches


def _is_typo(word: str, other: str, is_vouched_for: bool) -> bool:
    """True if two words differ by one letter, or by two that changed places."""
    length = max(len(word), len(other))
    if length < 2 or OSA.distance(word, other, score_cutoff=1) > 1:
        return False
    if any(map(str.isdigit, word + other)):
        return False
    return is_vouched_for or length >= 5 or sorted(word) == sorted(other)
