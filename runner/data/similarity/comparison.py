"""Decides whether two normalized texts are near-duplicates.

The share of text that two questions have in common says little, since a long passage or template may hold nearly all
of it. So questions are judged by the words in which they differ.
"""

import re
from collections import Counter
from collections.abc import Set
from itertools import pairwise
from typing import Literal

from rapidfuzz.distance import OSA

# How much two texts may differ:
#   wording:    in typing errors, in spaces, and in a few added or replaced words, but in no number.
#   documents:  in up to a quarter of their word pairs, numbers included.
Tolerance = Literal["wording", "documents"]

Bigram = tuple[str, str]

# A shorter text is a near-duplicate only of itself.
MIN_WORDS = 4
_WORDS_PER_ADDITION = 3
_WORDS_PER_TYPO = 5
_WORDS_PER_REPLACEMENT = 10
# In a shorter question, a replaced word may be what it is about. `with_blank` helps to tell, down to the second length.
_WORDS_FOR_REPLACING = 16
_WORDS_AROUND_BLANK = 8
_WORDS_BETWEEN_REPLACEMENTS = 6
_MAX_TYPO_CANDIDATES = 32
_DOCUMENT_SIMILARITY = 0.75

_DIGIT = re.compile(r"\d")
_NUMBER = re.compile(r"(?:[-+*/=<>^\xd7\xf7] )?\.?\d[\d.]*")
# One of these words more or less makes another question, and one of the next does not.
_DECISIVE_WORDS = frozenset(
    """no not never without except cannot cant dont doesnt isnt zero one two three four five six seven eight nine ten
    eleven twelve twenty hundred thousand million half twice""".split()  # noqa: SIM905
)
_FILLER_WORDS = frozenset({"please", "kindly", "thanks", "thank", "you", "hi", "hello", "hey", "the"})


def numbers_in(text: str) -> str:
    """Return the numbers of a normalized text in order, each with the operator before it."""
    if not _DIGIT.search(text):  # which is several times as fast
        return ""
    return " ".join(_NUMBER.findall(text))


def without_courtesies(text: str) -> str:
    """Return a normalized text without the greetings and thanks at its ends. One word at least is left."""
    # Few texts have any, and splitting all of a long one is slow.
    if text.partition(" ")[0] not in _FILLER_WORDS and text.rpartition(" ")[2] not in _FILLER_WORDS:
        return text
    words = text.split(" ")
    start = 0
    while start + 1 < len(words) and words[start] in _FILLER_WORDS:
        start += 1
    while start + 1 < len(words) and words[-1] in _FILLER_WORDS:
        words.pop()
    return " ".join(words[start:])


def bigrams(words: list[str]) -> set[Bigram]:
    """Return the pairs of neighboring words. The first and the last word also pair with an empty one."""
    return set(pairwise(["", *words, ""]))


def is_near_duplicate(first: str, second: str, tolerance: Tolerance, template: Set[Bigram] = frozenset()) -> bool:
    """True if two normalized texts differ by no more than `tolerance` allows.

    `template` holds the word pairs that many texts of the data share. Having those in common counts for nothing.
    """
    if first == second:
        return True
    shorter, longer = sorted([first.split(), second.split()], key=lambda words: (len(words), words))
    if len(shorter) < MIN_WORDS:
        return False
    if tolerance == "documents":
        return _is_same_document(bigrams(shorter), bigrams(longer), template)
    if _is_wrapped(shorter, longer, template):
        return True
    is_alike = "".join(shorter) == "".join(longer) or _is_same_question(shorter, longer, template)
    return is_alike and numbers_in(first) == numbers_in(second)  # the slowest test comes last


def with_blank(first: str, second: str, template: Set[Bigram]) -> str | None:
    """Return the text that two questions share if they differ in one word alone, with a blank for that word.

    Return None if they differ in more, if that word is decisive, or if too few words are not those of a template.
    """
    words = first.split(" ")
    others = second.split(" ")
    if len(words) != len(others):
        return None
    positions = [index for index, word in enumerate(words) if word != others[index]]
    if len(positions) != 1:
        return None
    (position,) = positions
    if not all(word.isalpha() and word not in _DECISIVE_WORDS for word in (words[position], others[position])):
        return None
    words[position] = "_"
    if sum(pair not in template for pair in pairwise(["", *words])) < _WORDS_AROUND_BLANK:
        return None
    return " ".join(words)


def _is_same_document(first: set[Bigram], second: set[Bigram], template: Set[Bigram]) -> bool:
    """True if two documents share most of their word pairs, and not only those of a template."""
    shared = first & second
    either = first | second
    if len(shared) < _DOCUMENT_SIMILARITY * len(either):
        return False
    own = len(either - template)
    is_all_template = own < 0.05 * len(either)  # one document in many copies, each with its own date or id
    return is_all_template or len(shared - template) >= own / 2


def _is_wrapped(shorter: list[str], longer: list[str], template: Set[Bigram]) -> bool:
    """True if the longer text is the shorter one within an instruction that many texts have."""
    if len(longer) - len(shorter) < MIN_WORDS:
        return False
    before, found, after = f" {' '.join(longer)} ".partition(f" {' '.join(shorter)} ")
    if not found or sum(pair not in template for pair in pairwise(shorter)) < MIN_WORDS:
        return False
    return all(pair in template for pair in [*pairwise(["", *before.split()]), *pairwise([*after.split(), ""])])


def _is_same_question(shorter: list[str], longer: list[str], template: Set[Bigram]) -> bool:
    """True if few enough words were mistyped, added and replaced to turn one list of words into the other."""
    before, after = _differing_stretches(shorter, longer)
    removed = _surplus_words(before, after)
    added = _surplus_words(after, before)
    if not _DECISIVE_WORDS.isdisjoint(removed + added):
        return False
    # An edit breaks up to two word pairs. Any more were broken by words that changed places.
    moved = max(len(bigrams(before) - bigrams(after)) - 2 * len(removed) - len(added) + 1, 0) // 2

    removed = [word for word in removed if word not in _FILLER_WORDS]
    added = [word for word in added if word not in _FILLER_WORDS]
    typos = _count_typos(removed, added)
    replaced = min(len(removed), len(added)) - typos + moved
    inserted = abs(len(added) - len(removed))
    if typos > max(len(shorter) // _WORDS_PER_TYPO, 1):
        return False
    # Replacements that stand close together are another question about the same passage.
    if replaced > 1 + len(before) // _WORDS_BETWEEN_REPLACEMENTS:
        return False

    own_words = sum(pair not in template for pair in pairwise(["", *shorter]))
    if replaced and own_words < _WORDS_FOR_REPLACING:
        return False
    return replaced <= own_words // _WORDS_PER_REPLACEMENT and inserted <= own_words // _WORDS_PER_ADDITION


def _differing_stretches(shorter: list[str], longer: list[str]) -> tuple[list[str], list[str]]:
    """Return both lists without the words that they both start with and end with."""
    start = 0
    while start < len(shorter) and shorter[start] == longer[start]:
        start += 1
    tail = 0
    while start + tail < len(shorter) and shorter[-1 - tail] == longer[-1 - tail]:
        tail += 1
    return shorter[start : len(shorter) - tail], longer[start : len(longer) - tail]


def _surplus_words(words: list[str], others: list[str]) -> list[str]:
    """Return the words that are left of `words` when one is taken out for each equal word of `others`."""
    if set(words).isdisjoint(others):
        return words
    return list((Counter(words) - Counter(others)).elements())


def _count_typos(removed: list[str], added: list[str]) -> int:
    """Return how many of the removed words came back among the added ones with a typing error."""
    unmatched = added[:_MAX_TYPO_CANDIDATES]
    typos = 0
    for word in removed[:_MAX_TYPO_CANDIDATES]:
        for other in unmatched:
            if _is_typo(word, other):
                unmatched.remove(other)
                typos += 1
                break
    return typos


def _is_typo(word: str, other: str) -> bool:
    """True if one letter was left out or replaced, or two changed places, in a word long enough to stay itself."""
    if OSA.distance(word, other, score_cutoff=1) > 1:
        return False
    length = max(len(word), len(other))
    if len(word) != len(other):
        return length >= 4
    if sorted(word) == sorted(other):
        return length >= 3
    return length >= 5  # "Iran" is not "Iraq"
