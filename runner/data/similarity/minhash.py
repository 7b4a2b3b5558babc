"""Finds near-duplicates among many texts, without comparing every text with every other.

Each text gets a MinHash signature of its word pairs. Texts whose signatures agree in a whole band are candidates, and
comparison.py has the last word on those. Texts that are mostly a shared template all have about the same signature, so
they get a second one, of what they hold beside the template.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from itertools import chain
from typing import NamedTuple

import numpy as np
import xxhash

from runner.data.similarity.clusters import Clusters
from runner.data.similarity.comparison import (
    MIN_WORDS,
    Bigram,
    Tolerance,
    bigrams,
    is_near_duplicate,
    numbers_in,
    with_blank,
    without_courtesies,
)
from runner.data.similarity.spelling import text_hash

_PERMUTATIONS = 48
# Narrow bands also find a short text with a typo, but among many texts their buckets fill with unrelated ones.
_NARROW_BAND = 2
_WIDE_BAND = 3
_MAX_TEXTS_IN_NARROW_BANDS = 20_000
# Multiplying by an odd number permutes the 32-bit integers.
_MULTIPLIERS = np.array([xxhash.xxh32_intdigest(b"", seed) | 1 for seed in range(_PERMUTATIONS)], np.uint32)
_MIN_AGREEMENT = _PERMUTATIONS // 3
_BATCH_CHARACTERS = 2**18

# A word pair belongs to a template if one in a hundred texts of a sample has it, and this many or a third at least.
_MIN_TEMPLATE_TEXTS = 32
# Fewer texts than this may as well be versions of one text.
_FEW_TEXTS = 8
_SAMPLE_TEXTS = 4000
_SAMPLE_CHARACTERS = 2**21

# However many texts are alike, only the likeliest pairs are compared: this many, or else one for each text.
_MIN_COMPARISONS = 30_000
_MAX_NEIGHBORS = 16

# Questions that differ in one word are rewordings, unless more words than this take its place, as in a template.
_MAX_REWORDINGS = 3


class NearDuplicates(NamedTuple):
    """What `near_duplicate_clusters` finds."""

    labels: np.ndarray  # for each text; equal texts and chains of near-duplicates share one
    template_blanks: Set[
        int
    ]  # the `Sketcher.blank` of texts that differ in one word, but are too many to be rewordings


class Sketcher:
    """Makes the signatures of normalized texts, knowing which word pairs of the data belong to templates."""

    def __init__(self, sample: Iterable[str], tolerance: Tolerance) -> None:
        """Learn the templates from the first texts of `sample`, which must differ and be in no meaningful order."""
        self.tolerance = tolerance
        counts: Counter[Bigram] = Counter()
        texts = 0
        characters = 0
        for text in sample:
            text = text[: _SAMPLE_CHARACTERS // (4 * _MIN_TEMPLATE_TEXTS)]
            counts.update(bigrams(text.split()))
            texts += 1
            characters += len(text)
            if texts == _SAMPLE_TEXTS or characters > _SAMPLE_CHARACTERS:
                break
        least = max(texts // 100, min(_MIN_TEMPLATE_TEXTS, texts // 3), _FEW_TEXTS)
        self.template = frozenset(pair for pair, count in counts.items() if count >= least)
        template_words = map(str.encode, chain.from_iterable(self.template))
        self._template_hashes = _pair_hashes(_word_hashes(template_words))[::2]

    def is_near_duplicate(self, first: str, second: str) -> bool:
        """True if two normalized texts are near-duplicates in this data."""
        return is_near_duplicate(first, second, self.tolerance, self.template)

    def blank(self, first: str, second: str) -> int | None:
        """Return a hash of all but the one word in which two questions differ, or None. See `with_blank`."""
        if self.tolerance == "wording" and (shared := with_blank(first, second, self.template)):
            return text_hash(shared)
        return None

    def signatures(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each signature's text, and the signatures. A text has none, one or two."""
        indices = np.array([index for index, text in enumerate(texts) if text.count(" ") + 1 >= MIN_WORDS], np.int64)
        if len(indices) == 0:
            return indices, np.empty((0, _PERMUTATIONS), np.uint16)
        texts = [without_courtesies(texts[index]) for index in indices]
        # Two spaces give the empty word that ends one text and starts the next.
        hashes = _pair_hashes(_word_hashes(f" {'  '.join(texts)} ".encode().split(b" ")))
        counts = np.array([text.count(" ") + 2 for text in texts])
        signatures = _min_hashes(hashes, counts)

        is_own = ~np.isin(hashes, self._template_hashes)
        own_counts = np.add.reduceat(is_own.astype(np.int64), np.cumsum(counts) - counts)
        is_templated = (own_counts >= MIN_WORDS) & (own_counts < counts / 2)
        own_signatures = _min_hashes(hashes[is_own & np.repeat(is_templated, counts)], own_counts[is_templated])

        # Where the second signature is sure to find a text's near-duplicates, the first would only add false ones.
        is_told_apart = (own_counts >= 3 * MIN_WORDS) & (own_counts >= counts / 20) & (own_counts < counts / 3)
        owners = np.concatenate([np.flatnonzero(~is_told_apart), np.flatnonzero(is_templated)])
        signatures = np.concatenate([signatures[~is_told_apart], own_signatures])
        if self.tolerance != "documents":  # questions with other numbers then never become candidates
            numbers = _word_hashes(numbers_in(text).encode() for text in texts)
            signatures ^= numbers[owners, None] * _MULTIPLIERS >> 16
        # The high bits of a minimum are mostly zero, so the low ones are what is worth keeping.
        return indices[owners], signatures.astype(np.uint16)


def near_duplicate_clusters(hashes: np.ndarray, text_at: Callable[[int], str], tolerance: Tolerance) -> NearDuplicates:
    """Join equal texts and chains of near-duplicates into clusters. The order of the texts plays no part.

    `text_at(i)` gives a normalized text, and `hashes[i]` is its `text_hash`. Memory is about 300 bytes for each
    distinct text.
    """
    _, firsts, distinct_of = np.unique(hashes, return_index=True, return_inverse=True)
    sketcher = Sketcher(map(text_at, firsts[:_SAMPLE_TEXTS].tolist()), tolerance)

    owners, signatures = all_signatures(sketcher, (text_at(int(first)) for first in firsts), len(firsts))
    clusters = Clusters(len(firsts))
    blanks = array("q")  # for each pair that differs in one word: a hash of the rest, and the two texts
    for left, right in candidate_pairs(signatures, np.zeros(len(owners), np.int64)):
        first, second = int(owners[left]), int(owners[right])
        if clusters.find(first) == clusters.find(second):
            continue
        text, other = text_at(int(firsts[first])), text_at(int(firsts[second]))
        if sketcher.is_near_duplicate(text, other):
            clusters.join(first, second)
        elif (blank := sketcher.blank(text, other)) is not None:
            blanks.extend([blank, first, second])

    table = np.frombuffer(blanks, np.int64).reshape(-1, 3)
    template_blanks = _template_blanks(table)
    for first, second in table[~np.isin(table[:, 0], template_blanks), 1:].tolist():
        clusters.join(first, second)
    return NearDuplicates(clusters.labels()[distinct_of], set(template_blanks.tolist()))


def _template_blanks(blanks: np.ndarray) -> np.ndarray:
    """Take (blank, text, text) for pairs that differ in one word, and return the blanks that many texts fill."""
    fillings = np.unique(np.concatenate([blanks[:, [0, 1]], blanks[:, [0, 2]]]), axis=0)
    distinct, counts = np.unique(fillings[:, 0], return_counts=True)
    return distinct[counts > _MAX_REWORDINGS]


class NearDuplicateIndex:
    """Holds some thousands of texts in memory, and tells which of any number of other texts nearly repeat one."""

    def __init__(self, texts: Sequence[str], sketcher: Sketcher, template_blanks: Set[int]) -> None:
        """`template_blanks` are those that `near_duplicate_clusters` found in a sample of the data."""
        self._texts = texts
        self._template_blanks = template_blanks
        self._sketcher = sketcher
        self._buckets: dict[int, list[int]] = {}
        for owner, keys in self._band_keys(texts):
            for key in keys:
                self._buckets.setdefault(key, []).append(owner)

    def matches(self, texts: Sequence[str]) -> set[int]:
        """Return the indices of those of these normalized texts that are near-duplicates of a text in the index."""
        found: set[int] = set()
        if not self._buckets:
            return found
        for owner, keys in self._band_keys(texts):
            buckets = [self._buckets[key][:_MAX_NEIGHBORS] for key in keys if key in self._buckets]
            if not buckets:
                continue
            for candidate, _ in Counter(chain.from_iterable(buckets)).most_common(3):
                if self._is_match(texts[owner], self._texts[candidate]):
                    found.add(owner)
                    break
        return found

    def _is_match(self, text: str, other: str) -> bool:
        """True if two texts are near-duplicates, or differ in one word that is not the blank of a template."""
        if self._sketcher.is_near_duplicate(text, other):
            return True
        blank = self._sketcher.blank(text, other)
        return blank is not None and blank not in self._template_blanks

    def _band_keys(self, texts: Sequence[str]) -> Iterator[tuple[int, list[int]]]:
        """Yield the index of each signature's text, with the key of each of its bands."""
        owners, signatures = all_signatures(self._sketcher, texts, len(texts))
        keys = np.stack(list(_keys_by_band(signatures, _NARROW_BAND)), axis=1)
        return zip(owners.tolist(), keys.tolist(), strict=True)


def combine_hashes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return one 64-bit hash for each pair of 64-bit integers."""
    mixed = first.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    return ((mixed + second.astype(np.uint64)) * np.uint64(0xBF58476D1CE4E5B9)).view(np.int64)


def _word_hashes(words: Iterable[bytes]) -> np.ndarray:
    """Return a 32-bit hash of each word."""
    return np.fromiter(map(xxhash.xxh32_intdigest, words), np.uint32)


def _pair_hashes(word_hashes: np.ndarray) -> np.ndarray:
    """Return a hash of each word together with the next."""
    mixed = word_hashes[:-1] * np.uint32(0x9E3779B1) + word_hashes[1:]
    return mixed ^ (mixed >> 15)


def _min_hashes(hashes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the least hash of each text under each permutation. The texts have `counts` of the `hashes` in turn."""
    signatures = np.empty((len(counts), _PERMUTATIONS), np.uint32)
    starts = np.cumsum(counts) - counts
    for index, multiplier in enumerate(_MULTIPLIERS):
        signatures[:, index] = np.minimum.reduceat(hashes * multiplier, starts)
    return signatures


def all_signatures(sketcher: Sketcher, texts: Iterable[str], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `sketcher.signatures` of `count` texts, of which only one batch is in memory at a time."""
    # The pages that stay unwritten take no memory.
    owners = np.empty(2 * count, np.int64)
    signatures = np.empty((2 * count, _PERMUTATIONS), np.uint16)
    written = 0
    batch: list[str] = []
    characters = 0
    for number, text in enumerate(texts, start=1):
        batch.append(text)
        characters += len(text)
        if characters >= _BATCH_CHARACTERS or number == count:
            batch_owners, batch_signatures = sketcher.signatures(batch)
            end = written + len(batch_owners)
            owners[written:end] = batch_owners + number - len(batch)
            signatures[written:end] = batch_signatures
            written = end
            batch = []
            characters = 0
    return owners[:written], signatures[:written]


def _keys_by_band(signatures: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Yield for each band one integer for each signature, which holds the band's position and its `width` values."""
    for start in range(0, _PERMUTATIONS, width):
        keys = np.full(len(signatures), start, np.int64)
        for column in range(start, start + width):
            keys = keys << 16 | signatures[:, column]
        yield keys


def candidate_pairs(signatures: np.ndarray, within: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the indices of pairs of signatures that share a band and their value of `within`, the most alike first."""
    count = len(signatures)
    budget = max(_MIN_COMPARISONS, count)
    # A signature is paired with the next few in its bucket only, so a bucket of any size costs linear time.
    neighbors = min(max(4 * _MIN_COMPARISONS // max(count, 1), 1), _MAX_NEIGHBORS)
    width = _WIDE_BAND
    if count <= _MAX_TEXTS_IN_NARROW_BANDS:
        width = _NARROW_BAND

    # A pair is one integer, which sorts by the number of values in which its signatures differ.
    pairs: np.ndarray = np.empty(0, np.int64)
    for band_keys in _keys_by_band(signatures, width):
        keys = combine_hashes(band_keys, within)
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        found = [pairs]
        for distance in range(1, neighbors + 1):
            positions = np.flatnonzero(keys[:-distance] == keys[distance:])
            for part in np.array_split(positions, len(positions) // 2**16 + 1):
                left, right = order[part], order[part + distance]
                differences = (signatures[left] != signatures[right]).sum(axis=1)
                packed = (differences * count + left) * count + right
                found.append(packed[differences <= _PERMUTATIONS - _MIN_AGREEMENT])
        pairs = np.unique(np.concatenate(found))[:budget]
    for pair in pairs:
        yield divmod(int(pair) % count**2, count)
