"""Finds the rows that repeat another, exactly or nearly.

A row repeats another only if its prompt, its answers and its judgement all do. So different answers to one prompt are
no duplicates, and neither are copies that contradict each other.
"""

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runner.data.audit.arrays import first_of_equals, recurs
from runner.data.audit.edits import Replacement, row_replacements
from runner.data.audit.evidence import (
    ANSWER_ORDER,
    ANSWER_SET,
    EXACT,
    EXACT_PROMPT,
    FRAME,
    NORMALIZED,
    PROMPT,
    SCALE,
    SCORES,
    EvidenceTable,
    RowTexts,
    Scale,
)
from runner.data.similarity.clusters import Clusters
from runner.data.similarity.minhash import Sketcher, all_signatures, candidate_pairs, combine_hashes
from runner.data.similarity.spelling import text_hash

# Raw text of this many words is a document, in which whole sentences may differ. Anything shorter is a sentence.
_DOCUMENT_WORDS = 50
_WORD_WITHIN_SENTENCE = re.compile(r"\b(\w+),? (?=(\w\w+))")
_SAMPLED_ROWS = 2000
_SAMPLED_CHARACTERS = 500


@dataclass(frozen=True)
class Duplicates:
    """Which rows repeat which. Each array has an entry for each row."""

    first_exact: np.ndarray  # the first row that equals it, which may be itself
    original: np.ndarray  # the row to keep of its cluster of equal and nearly equal ones
    prompts: np.ndarray  # a hash of its prompt, which the prompts of nearly equal rows share


def find_duplicates(evidence: EvidenceTable) -> Duplicates:
    """Return which rows repeat which. A row that is not audited repeats none."""
    rows = np.arange(len(evidence))
    is_used = evidence.column(SCALE) != Scale.UNUSED
    first_exact = np.where(is_used, first_of_equals(evidence.column(EXACT)), rows)
    first_normalized = np.where(is_used, first_of_equals(evidence.column(NORMALIZED)), rows)
    links, rivals = _near_links(evidence, np.flatnonzero(is_used & (first_normalized == rows)))

    prompt_hashes = evidence.column(PROMPT)
    first_prompt = first_of_equals(prompt_hashes)
    copies = Clusters(len(rows))
    prompts = Clusters(len(rows))
    for first, second, is_copy in _without_bridges(links, rivals, len(rows)):
        prompts.join(int(first_prompt[first]), int(first_prompt[second]))
        if is_copy:
            copies.join(first, second)
    original = _originals(evidence, copies.labels()[first_normalized])
    return Duplicates(first_exact, original, prompt_hashes[prompts.labels()[first_prompt]])


def _originals(evidence: EvidenceTable, clusters: np.ndarray) -> np.ndarray:
    """Return for each row the one to keep of its cluster, which is usually the first.

    Labelled and scored rows pair up only if their prompts are spelled alike. Of those, the spelling that has the most
    different answers is kept, or removing a near-duplicate would leave the other answers without their rival.
    """
    spellings = first_of_equals(evidence.column(EXACT_PROMPT))
    _, distinct = np.unique(combine_hashes(spellings, clusters), return_index=True)
    answers = np.bincount(spellings[distinct], minlength=len(clusters))[spellings]
    pairs_up = (evidence.column(SCALE) >= Scale.LABEL) & (answers > 1)
    # Ties go to the spelling that came first, so that all answers to a prompt agree on one.
    order = np.lexsort((spellings * pairs_up, -answers * pairs_up))
    originals = np.empty_like(order)
    originals[order] = order[first_of_equals(clusters[order])]
    return originals


def _near_links(evidence: EvidenceTable, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (row, row, is a copy) for the nearly equal pairs among `rows`, the most alike first.

    Those that are no copies disagree in their judgement. Also return the pairs that differ only in their subject.
    """
    frames = evidence.column(FRAME)
    rows = rows[recurs(frames[rows])]

    def whole_text(row: int) -> str:
        """Return a row's normalized prompt and answers as one text."""
        prompt, answers = evidence.normalized(row)
        return " ".join(filter(None, [prompt, *answers]))

    sample = np.random.default_rng(0).permutation(rows)[:_SAMPLED_ROWS]
    sketcher = Sketcher(map(whole_text, sample), "documents")
    owners, signatures = all_signatures(sketcher, map(whole_text, rows), len(rows))
    owners = rows[owners]

    links = array("q")
    replaced = _ReplacedWords(evidence, sample)
    for left, right in candidate_pairs(signatures, frames[owners]):
        first, second = int(owners[left]), int(owners[right])
        if first == second:
            continue
        numbers = evidence.numbers(first)
        other_numbers = evidence.numbers(second)
        has_same_answers = numbers[ANSWER_SET] == other_numbers[ANSWER_SET]
        is_reordered = has_same_answers and numbers[ANSWER_ORDER] != other_numbers[ANSWER_ORDER]
        is_copy = numbers[SCORES] == other_numbers[SCORES] and not is_reordered
        if not is_copy and not has_same_answers:
            continue

        texts = evidence.normalized(first)
        other_texts = evidence.normalized(second)
        if has_same_answers:
            other_texts = RowTexts(other_texts.prompt, texts.answers)
        replacements = _replacements(texts, other_texts, sketcher, is_raw=numbers[SCALE] == Scale.RAW_TEXT)
        if replacements is None:
            continue
        # Where the judgement differs, a replaced word is the likely reason, as in "turn on" and "turn off".
        if replacements and not is_copy:
            continue
        if replacements:
            replaced.add(len(links) // 3, (first, second), replacements)
        links.extend([first, second, is_copy])
    table = np.array(links, np.int64).reshape(-1, 3)
    between_subjects = replaced.links_between_subjects()
    return np.delete(table, between_subjects, axis=0), table[between_subjects, :2]


def _without_bridges(links: np.ndarray, rivals: np.ndarray, row_count: int) -> Iterator[tuple[int, int, bool]]:
    """Yield the links that join no two rivals, as a row about "Acme Mal" would those about "Mail" and "Cal"."""
    rivals_of: dict[int, list[int]] = {}  # by cluster
    for first, second in rivals[np.isin(rivals, links[:, :2]).all(axis=1)].tolist():
        rivals_of.setdefault(first, []).append(second)
        rivals_of.setdefault(second, []).append(first)

    clusters = Clusters(row_count)
    for link in links:
        first, second, is_copy = link.tolist()
        fewer, more = sorted(map(clusters.find, (first, second)), key=lambda root: len(rivals_of.get(root, ())))
        if any(clusters.find(rival) == more for rival in rivals_of.get(fewer, ())):
            continue
        clusters.join(first, second)
        if more in rivals_of:
            joined = rivals_of.pop(more)
            joined += rivals_of.pop(fewer, [])
            rivals_of[clusters.find(first)] = joined
        yield first, second, bool(is_copy)


def _replacements(first: RowTexts, second: RowTexts, sketcher: Sketcher, *, is_raw: bool) -> list[Replacement] | None:
    """Return the replaced words of two rows that are nearly equal, or None if they are not."""
    if not is_raw or first.answers[0].count(" ") + 1 < _DOCUMENT_WORDS:
        return row_replacements(first, second)
    if sketcher.is_near_duplicate(first.answers[0], second.answers[0]):
        return []
    return None


class _ReplacedWords:
    """Collects the replaced words of all links, to tell a reworded row from a row about another subject.

    A word in its place, such as "mail" after "acme", is a subject if it is a name, or if some row has several rivals
    with other words there, as the rows of a template do. Putting one subject for another makes another question.
    """

    def __init__(self, evidence: EvidenceTable, sample: np.ndarray) -> None:
        """Names are learned from the prompts of `sample` too, since a row may write all its own in lower case."""
        self._evidence = evidence
        self._sample = sample
        # For each replacement: the link, and for either side the row and a hash of the word in its place.
        self._entries = array("q")
        self._names = array("q")

    def add(self, link: int, rows: tuple[int, int], replacements: list[Replacement]) -> None:
        """Record the replacements of the link with this index, which joins these rows."""
        names: set[int] = set()
        for prompt, answers in map(self._evidence.written, rows):
            names |= _names("\n".join([prompt, *answers]))
        for before, *words in replacements:
            first, second = (text_hash(f"{before} {word}") for word in words)
            self._entries.extend([link, rows[0], first, rows[1], second])
            self._names.extend(names & {first, second})

    def links_between_subjects(self) -> np.ndarray:
        """Return the indices of the links in which one subject replaces another."""
        links, rows, words, other_rows, other_words = np.array(self._entries, np.int64).reshape(-1, 5).T
        if not len(links):
            return links
        for row in self._sample:
            self._names.extend(_names(self._evidence.written(row).prompt[:_SAMPLED_CHARACTERS]))

        both_ways = np.concatenate([[rows, words, other_words], [other_rows, other_words, words]], axis=1)
        row_of, word_of, _ = np.unique(both_ways, axis=1)
        subjects = np.concatenate([np.array(self._names, np.int64), word_of[recurs(combine_hashes(word_of, row_of))]])
        return links[np.isin(words, subjects) & np.isin(other_words, subjects)]


def _names(text: str) -> set[int]:
    """Return a hash of each word that is capitalized within a sentence, together with the word before it."""
    words = _WORD_WITHIN_SENTENCE.findall(text)
    return {text_hash(f"{before} {word}".casefold()) for before, word in words if word[0].isupper()}
