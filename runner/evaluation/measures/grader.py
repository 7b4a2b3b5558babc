"""The default score of an answer, which needs nothing but the data.

It is a weighted mean of two parts, each about 0 for a poor answer and 1 for the chosen one:

- *match*: how much the answer shares with this prompt's chosen answer, beyond what any answer would share by chance.
  Filler and stock phrases earn nothing here, and a wrong fact or order loses. It serves tasks with one right answer.
- *preference*: how a linear reward model, fitted to the training rows, rates the answer beside the chosen one. It
  serves tasks with many good answers, of which the chosen one is only an example. Data without rejected answers has
  plain overlap with the chosen answer in its place.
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
START, END = "<start>", "<end>"  # no text splits into such a word
LONGEST_NGRAM = 4
COPIED = "<copied>"  # the reward model's feature for the share of an answer's words that are in the prompt


def words_of(text: str, *, by_character: bool = False) -> Words:
    return list("".join(text.split())) if by_character else _WORD.findall(text)


def ngrams(words: Words, sizes: Iterable[int], *, has_ended: bool = True) -> list[str]:
    """Return the runs of words of these sizes. Those of several words also mark where the answer starts and ends."""
    marked = [START, *words, *[END] * has_ended]
    found = []
    for size in sizes:
        source = words if size == 1 else marked
        found += [" ".join(source[first : first + size]) for first in range(len(source) - size + 1)]
    return found


def answer_features(prompt: Collection[str], words: Words, *, has_ended: bool = True) -> dict[str, float]:
    """Return the reward model's features of an answer. A repeated word counts once, so a loop earns nothing."""
    features = dict.fromkeys(ngrams(words, (1, 2), has_ended=has_ended), 1.0)
    features[COPIED] = sum(word in prompt for word in words) / max(len(words), 1)
    return features


@dataclass(frozen=True)
class Grade:
    score: float
    match: float


@dataclass
class Grader:
    """What the training rows say about good answers. `fit_grader` makes one."""

    by_character: bool = False  # for data whose answers are single words, such as numbers
    # The share of the chosen answers that hold each common n-gram, which is the chance of matching it by luck.
    chance: dict[str, float] = field(default_factory=dict)
    # Words that tell chosen answers from rejected ones whatever the prompt. They are the reward model's business.
    style_words: list[str] = field(default_factory=list)
    has_reward_model: bool = False
    preference_weight: float = 0.5  # the match has the rest
    weights: dict[str, float] = field(default_factory=dict)  # of `answer_features`
    # For a word of the prompt, the weight of each word of the answer.
    prompt_weights: dict[str, dict[str, float]] = field(default_factory=dict)

    def words(self, text: str) -> Words:
        return words_of(text, by_character=self.by_character)

    def grade(self, prompt: str, answer: str, chosen: Sequence[str], *, has_ended: bool = True) -> Grade:
        """Grade an answer against the nearest of its prompt's chosen answers."""
        words, references = self.words(answer), [self.words(text) for text in chosen]
        if not words:
            return Grade(0.0, 0.0)
        match = max(self.match(words, reference, has_ended) for reference in references)
        if self.has_reward_model:
            asked = set(self.words(prompt))
            bar = min(self.reward(asked, reference) for reference in references)
            # The cap leaves nothing to gain by piling up the words that the reward model likes.
            second = min(1 + math.tanh((self.reward(asked, words, has_ended=has_ended) - bar) / 2), 1.0)
        else:
            second = max(_overlap(words, reference, has_ended) for reference in references)
        return Grade(match + self.preference_weight * (second - match), match)

    def reward(self, prompt: Collection[str], words: Words, *, has_ended: bool = True) -> float:
        """Return the reward model's score, whose differences are log-odds of being preferred at equal length."""
        features = answer_features(prompt, words, has_ended=has_ended)
        total = sum(self.weights.get(name, 0.0) * value for name, value in features.items())
        distinct = sorted(set(words))
        for weights in filter(None, map(self.prompt_weights.get, sorted(prompt))):
            total += sum(weights.get(word, 0.0) for word in distinct)
        return total

    def content(self, words: Words, *, has_ended: bool = True) -> Counter[str]:
        """Return the n-grams that a match is counted in. Style words do not interrupt them or add to them."""
        style = set(self.style_words)
        plain = [word for word in words if word not in style]
        return Counter(ngrams(plain, range(1, LONGEST_NGRAM + 1), has_ended=has_ended))

    def match(self, words: Words, reference: Words, has_ended: bool = True) -> float:
        """Return the overlap corrected for chance, like Cohen's kappa, with rare n-grams weighing more."""
        own, wanted = self.content(words, has_ended=has_ended), self.content(reference)

        def credit(given: Counter[str], target: Counter[str]) -> float:
            total = 0.0
            for ngram, count in given.items():
                chance = self.chance.get(ngram, 0.0)
                shared = min(count, target[ngram])
                total += (1 - chance) * (shared - chance)
            return total

        if not (whole := credit(wanted, wanted)):  # all chosen answers are this one, so chance explains all of it
            return _overlap(words, reference, has_ended)
        return credit(own, wanted) / max(credit(own, own), whole)


def _overlap(words: Words, reference: Words, has_ended: bool) -> float:
    sizes = range(1, LONGEST_NGRAM + 1)
    own, wanted = Counter(ngrams(words, sizes, has_ended=has_ended)), Counter(ngrams(reference, sizes))
    return (own & wanted).total() / max(own.total(), wanted.total())
