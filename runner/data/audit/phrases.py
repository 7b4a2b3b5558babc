"""Finds the phrases that give a label away: those that far more good answers hold than bad ones, or the reverse.

Runs of up to three words are tested on a sample, with one trial for each prompt and a Bonferroni correction for the
number of runs. Each run that passes is grown into the whole phrase that it is part of.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runner.data.audit.evidence import EvidenceTable
from runner.data.audit.judgements import Answers, Contrast

_SAMPLE_ANSWERS = 6000
_SAMPLE_TOKENS = 300_000
_EDGE_CHARACTERS = 2000  # a longer answer is read at its two ends, where stock phrases stand
_MAX_RUN = 3
_MAX_SEEDS = 100
_MAX_PHRASES = 8
_MAX_PHRASE_TOKENS = 24
# The chance that any phrase is named when the labels are random.
_FALSE_ALARM_RATE = 0.001
# To matter, a phrase must be in this share of one side's answers, and this many times as common as on the other side.
_MIN_SHARE = 0.01
_MIN_RATIO = 4
_MIN_ANSWERS = 5
# A phrase grows by a word that stands beside this share of its occurrences.
_GROWTH_SHARE = 0.9
_GROWTH_CONTEXTS = 200  # how many occurrences are looked at

# Unlike the words that duplicates are compared by, these keep punctuation, since "**" or "!" may be the giveaway.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Japanese and Chinese, in which each character is a token
_TOKEN = re.compile(rf"[^\W{_UNSPACED}]+(?:['’][^\W{_UNSPACED}]+)*|\*+|#+|`+|\S")
_SENTENCE_ENDS = frozenset(".!?。！？")
# It stands where an answer ends and where a phrase has been cut out. No token holds whitespace.
_GAP = "\n"


@dataclass(frozen=True)
class Phrase:
    """A phrase that tells good answers from bad ones."""

    text: str  # as one of the answers spells it
    pattern: str  # a regular expression that finds it in an answer in lower case
    good_share: float  # of the sample's good answers, those that hold it
    bad_share: float

    @property
    def is_good(self) -> bool:
        """True if it is the good answers that hold the phrase."""
        return self.good_share > self.bad_share


@dataclass
class _Sample:
    """Good and bad answers, each as its tokens in lower case, with a space before and after every token."""

    good: list[str]
    bad: list[str]
    is_paired: bool
    originals: list[str]

    def surprise(self, in_good: int, in_bad: int, in_both: int) -> float:
        """Return minus the log of a bound on the chance of counts so uneven, or 0 if they are too even to matter.

        `in_both` counts the prompts whose two answers both hold the phrase. Chernoff's bound is valid for the sign
        test on paired answers and for Fisher's test on others.
        """
        low, high = sorted([in_good / len(self.good), in_bad / len(self.bad)])
        if high < _MIN_SHARE or high < _MIN_RATIO * low:
            return 0.0
        trials = in_good + in_bad - 2 * in_both
        answers = len(self.good) + len(self.bad)
        surprise = 0.0
        for count, side in ((in_good - in_both, self.good), (in_bad - in_both, self.bad)):
            if count:
                surprise += count * math.log(count / (trials * len(side) / answers))
        return surprise

    def count(self, phrase: str) -> tuple[int, int, int]:
        """Return how many good answers hold a phrase, how many bad ones, and how many pairs hold it on both sides."""
        good = [phrase in answer for answer in self.good]
        bad = [phrase in answer for answer in self.bad]
        in_both = 0
        if self.is_paired:
            in_both = int(np.logical_and(good, bad).sum())
        return sum(good), sum(bad), in_both

    def shares(self, phrase: str) -> tuple[float, float]:
        """Return the share of the good answers that hold a phrase, and that of the bad ones."""
        in_good, in_bad, _ = self.count(phrase)
        return in_good / len(self.good), in_bad / len(self.bad)

    def cut(self, phrase: str) -> None:
        """Remove a phrase from every answer, so that its parts are not named again."""
        self.good = [answer.replace(phrase, f" {_GAP} ") for answer in self.good]
        self.bad = [answer.replace(phrase, f" {_GAP} ") for answer in self.bad]


def giveaway_phrases(evidence: EvidenceTable, answers: Answers, contrasts: list[Contrast]) -> list[Phrase]:
    """Return the phrases that give the label away in any of the contrasts, the most telling first."""
    samples = [_draw_sample(evidence, answers, contrast) for contrast in contrasts]
    samples = [sample for sample in samples if sample.good and sample.bad]
    found = []
    for sample in samples:
        for tokens in _telling_phrases(sample, _FALSE_ALARM_RATE / len(samples)):
            pattern = _pattern(tokens.split())
            spellings = (re.search(pattern, original, re.IGNORECASE) for original in sample.originals)
            text = next((match[0] for match in spellings if match), tokens)
            found.append(Phrase(" ".join(text.split()), pattern, *sample.shares(tokens)))
            for other in samples:
                other.cut(tokens)
    return found[:_MAX_PHRASES]


def _draw_sample(evidence: EvidenceTable, answers: Answers, contrast: Contrast) -> _Sample:
    """Read and tokenize answers of both sides in turn, in a random but fixed order, until the sample is full."""
    sample = _Sample([], [], contrast.is_paired, [])
    # Paired sides are of one length, so the same seed keeps their answers together.
    good, bad = (np.random.default_rng(0).permutation(side) for side in (contrast.good, contrast.bad))
    token_count = 0
    for turn in range(max(len(good), len(bad))):
        if token_count >= _SAMPLE_TOKENS or len(sample.originals) >= _SAMPLE_ANSWERS:
            break
        for indices, side in ((good, sample.good), (bad, sample.bad)):
            if turn >= len(indices):
                continue
            index = indices[turn]
            text = evidence.written(answers.row[index]).answers[answers.position[index]]
            if len(text) > 2 * _EDGE_CHARACTERS:
                text = f"{text[:_EDGE_CHARACTERS]} … {text[-_EDGE_CHARACTERS:]}"
            tokens = _TOKEN.findall(text.lower())
            token_count += len(tokens)
            side.append(_spaced([_GAP, *tokens, _GAP]))
            sample.originals.append(text)
    return sample


def _telling_phrases(sample: _Sample, false_alarm_rate: float) -> Iterator[str]:
    """Yield each telling phrase, the most telling first. The caller cuts it from the sample in between."""
    seeds, needed_surprise = _telling_runs(sample, false_alarm_rate)
    candidates = list(dict.fromkeys(_grown(seed, sample) for seed in seeds))
    for _ in range(_MAX_PHRASES):
        surprises = {phrase: sample.surprise(*sample.count(phrase)) for phrase in candidates}
        candidates = [phrase for phrase in candidates if surprises[phrase] > needed_surprise]
        if not candidates:
            return
        # Length counts, or else a word that three stock sentences share would be named in place of them.
        best = max(candidates, key=lambda phrase: surprises[phrase] * len(phrase.split()))
        candidates.remove(best)
        yield best


def _telling_runs(sample: _Sample, false_alarm_rate: float) -> tuple[list[str], float]:
    """Return the most telling runs of tokens that hold no shorter telling run, and the surprise that they exceed."""
    in_good: Counter[tuple[str, ...]] = Counter()
    in_bad: Counter[tuple[str, ...]] = Counter()
    in_both: Counter[tuple[str, ...]] = Counter()
    for index in range(max(len(sample.good), len(sample.bad))):
        good_runs = _runs("".join(sample.good[index : index + 1]))
        bad_runs = _runs("".join(sample.bad[index : index + 1]))
        in_good.update(good_runs)
        in_bad.update(bad_runs)
        if sample.is_paired:
            in_both.update(good_runs & bad_runs)

    tested = [run for run, count in (in_good + in_bad).items() if count >= _MIN_ANSWERS]
    needed_surprise = math.log(2 * max(len(tested), 1) / false_alarm_rate)  # either side may be the one
    surprises = {run: sample.surprise(in_good[run], in_bad[run], in_both[run]) for run in tested}
    telling = {run for run in tested if surprises[run] > needed_surprise}
    shortest = [run for run in telling if run[1:] not in telling and run[:-1] not in telling]
    seeds = sorted(shortest, key=lambda run: (-surprises[run], run))
    return [_spaced(list(run)) for run in seeds[:_MAX_SEEDS]], needed_surprise


def _runs(answer: str) -> set[tuple[str, ...]]:
    """Return the runs of up to `_MAX_RUN` tokens in an answer of the sample."""
    tokens = answer.split()
    runs: set[tuple[str, ...]] = set()
    for size in range(1, _MAX_RUN + 1):
        runs.update(zip(*(tokens[start:] for start in range(size)), strict=False))
    return runs


def _grown(phrase: str, sample: _Sample) -> str:
    """Return a phrase with the tokens that nearly always stand before and after it, within its sentence."""
    good_share, bad_share = sample.shares(phrase)
    side = sample.good if good_share > bad_share else sample.bad
    contexts = [answer.partition(phrase) for answer in side if phrase in answer][:_GROWTH_CONTEXTS]
    before = _usual_opening([context[0].split(" ")[::-1] for context in contexts])
    after = _usual_opening([context[2].split(" ") for context in contexts])
    tokens = phrase.split()
    for token in before:
        if token in _SENTENCE_ENDS or len(tokens) >= _MAX_PHRASE_TOKENS:
            break
        tokens.insert(0, token)
    for token in after:
        if tokens[-1] in _SENTENCE_ENDS or len(tokens) >= _MAX_PHRASE_TOKENS:
            break
        tokens.append(token)
    return _spaced(tokens)


def _usual_opening(sequences: list[list[str]]) -> list[str]:
    """Return the tokens that nearly all the sequences start with, up to the first gap."""
    needed = _GROWTH_SHARE * len(sequences)
    opening: list[str] = []
    while sequences and len(opening) < _MAX_PHRASE_TOKENS:
        position = len(opening)
        ((token, count),) = Counter(sequence[position] for sequence in sequences).most_common(1)
        if token == _GAP or count < needed:
            break
        opening.append(token)
        sequences = [sequence for sequence in sequences if sequence[position] == token]
    return opening


def _spaced(tokens: list[str]) -> str:
    """Return tokens as one string in which a search for other tokens finds only whole ones."""
    return f" {' '.join(tokens)} "


def _pattern(tokens: list[str]) -> str:
    """Return a regular expression for these tokens in a text as it was written."""
    pattern = r"\s*".join(map(re.escape, tokens))
    letter = rf"[^\W{_UNSPACED}]"
    if re.match(letter, tokens[0]):
        # Looking back only after the first token lets `re` search for that as plain text, which is far faster.
        first = re.escape(tokens[0])
        pattern = f"{first}(?<!{letter}{first}){pattern.removeprefix(first)}"
    if re.match(letter, tokens[-1]):
        pattern = f"{pattern}(?!{letter})"
    return pattern
