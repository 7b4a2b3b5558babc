"""The default score of an answer, which needs nothing but the data.

It is a weighted mean of two parts, each about 0 for a poor answer and 1 for the chosen one:

- *match*: how much the answer shares with this prompt's chosen answer, beyond what any answer would share by chance.
  Filler and stock phrases earn nothing here, and a wrong fact or order loses. It serves tasks with one right answer.
- *preference*: how a linear reward model, fitted to the training rows, rates the answer beside the chosen one. It
  serves tasks with many good answers, of which the chosen one is only an example. Data without rejected answers has
  plain overlap with the chosen answer in its place.

scripts/study_race.py lets each candidate score pick a run from each of its grids, among the runs that kept a second
skill. This is the mean true quality of those picks, with tiny models on a CPU:

    task            match alone   reward model alone     both
    one-answer            71.8%                71.3%    71.8%
    many-answers         100.0%               100.0%   100.0%
    length-habit          98.9%                98.2%    98.9%
    style-habit           50.6%                47.7%    50.6%
    no-signal             40.2%                41.5%    40.2%

The reward model alone picks worse runs where one answer is right. The match alone does as well as both parts here, but
it would not credit a run for learning a style that the data prefers throughout. So the score has both.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

Words = list[str]

# Scripts that are written without spaces count each character as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|\S")
# No text splits into one of these three words.
START = "<start>"
END = "<end>"
COPIED = "<copied>"  # the reward model's feature for the share of an answer's words that are in the prompt
NGRAM_SIZES = (1, 2, 3, 4)  # that a match is counted in


@dataclass(frozen=True)
class Grade:
    """An answer's score, and the part of it that is the match."""

    score: float
    match: float


@dataclass
class Grader:
    """Scores an answer by n-gram overlap and a linear reward model. `fit_grader` fits one to the training rows."""

    by_character: bool = False  # for data whose answers are single words, such as numbers
    # The share of the chosen answers that hold each common n-gram, which is the chance of matching it by luck.
    chance: dict[str, float] = field(default_factory=dict)
    # Words that tell chosen answers from rejected ones whatever the prompt. Only the reward model counts them.
    style_words: list[str] = field(default_factory=list)
    has_reward_model: bool = False
    preference_weight: float = 0.5  # the match has the rest
    weights: dict[str, float] = field(default_factory=dict)  # of `answer_features`
    # For a word of the prompt, the weight of each word of the answer.
    prompt_weights: dict[str, dict[str, float]] = field(default_factory=dict)

    def words(self, text: str) -> Words:
        """Split a text into the units that this grader counts: words, or single characters."""
        if self.by_character:
            return list("".join(text.split()))
        return split_words(text)

    def grade(self, prompt: str, answer: str, chosen: Sequence[str], *, has_ended: bool = True) -> Grade:
        """Grade an answer against the nearest of its prompt's chosen answers."""
        words = self.words(answer)
        if not words:
            return Grade(0.0, 0.0)
        references = [self.words(text) for text in chosen]
        match = max(self.match(words, reference, has_ended) for reference in references)

        if self.has_reward_model:
            prompt_words = set(self.words(prompt))
            chosen_reward = min(self.reward(prompt_words, reference) for reference in references)
            margin = self.reward(prompt_words, words, has_ended=has_ended) - chosen_reward
            # The cap leaves nothing to gain by piling up the words that the reward model likes.
            preference = min(1 + math.tanh(margin / 2), 1.0)
        else:
            preference = max(_overlap(words, reference, has_ended) for reference in references)
        return Grade(match + self.preference_weight * (preference - match), match)

    def reward(self, prompt: Collection[str], words: Words, *, has_ended: bool = True) -> float:
        """Return the reward model's score, whose differences are log-odds of being preferred at equal length."""
        features = answer_features(prompt, words, has_ended=has_ended)
        total = sum(self.weights.get(name, 0.0) * value for name, value in features.items())
        distinct_words = sorted(set(words))
        for prompt_word in sorted(prompt):
            if weights := self.prompt_weights.get(prompt_word):
                total += sum(weights.get(word, 0.0) for word in distinct_words)
        return total

    def content_ngrams(self, words: Words, *, has_ended: bool = True) -> Counter[str]:
        """Count the n-grams of `words`, after removing the style words."""
        style_words = set(self.style_words)
        content_words = [word for word in words if word not in style_words]
        return Counter(ngrams(content_words, NGRAM_SIZES, has_ended=has_ended))

    def match(self, words: Words, reference: Words, has_ended: bool = True) -> float:
        """Return the overlap corrected for chance, like Cohen's kappa, with rare n-grams weighing more."""
        written = self.content_ngrams(words, has_ended=has_ended)
        wanted = self.content_ngrams(reference)
        full_credit = self._credit(wanted, wanted)
        if not full_credit:  # all chosen answers are this one, so chance explains all of it
            return _overlap(words, reference, has_ended)
        return self._credit(written, wanted) / max(self._credit(written, written), full_credit)

    def _credit(self, written: Counter[str], wanted: Counter[str]) -> float:
        """Return the weighted number of n-grams in both `written` and `wanted`, minus that expected by chance."""
        total = 0.0
        for ngram, count in written.items():
            chance = self.chance.get(ngram, 0.0)
            shared = min(count, wanted[ngram])
            total += (1 - chance) * (shared - chance)
        return total


def split_words(text: str) -> Words:
    """Split a text into words and single punctuation marks."""
    return _WORD.findall(text)


def ngrams(words: Words, sizes: Iterable[int], *, has_ended: bool = True) -> list[str]:
    """Return the n-grams of these sizes. Sizes above 1 include a start marker, and an end marker if `has_ended`."""
    bounded = [START, *words]
    if has_ended:
        bounded.append(END)

    found = []
    for size in sizes:
        if size == 1:
            found += words
        else:
            found += [" ".join(bounded[first : first + size]) for first in range(len(bounded) - size + 1)]
    return found


def answer_features(prompt: Collection[str], words: Words, *, has_ended: bool = True) -> dict[str, float]:
    """Return the reward model's features of an answer. A repeated word counts once, so a loop earns nothing."""
    features = dict.fromkeys(ngrams(words, (1, 2), has_ended=has_ended), 1.0)
    features[COPIED] = sum(word in prompt for word in words) / max(len(words), 1)
    return features


def _overlap(words: Words, reference: Words, has_ended: bool) -> float:
    """Return the share of the longer text's n-grams that both texts have."""
    written = Counter(ngrams(words, NGRAM_SIZES, has_ended=has_ended))
    wanted = Counter(ngrams(reference, NGRAM_SIZES))
    return (written & wanted).total() / max(written.total(), wanted.total())
