"""Fits a `Grader` to a sample of the training rows. That takes seconds on a CPU, and no language model.

The reward model reads an answer's words, its word pairs, and their relation to the prompt's words. It is fitted with a
length term that is then dropped, so that it pays nothing for length. Of a list of answers, it is fitted to the best
and the worst.

The preference has a weight of 50% if chosen and rejected answers have nothing in common. The more they overlap, the
more the prompt decides the answer, and the weight falls towards `MIN_PREFERENCE_WEIGHT`.

The match counts sequences of one to four words. It ignores the words that mark an answer as chosen or rejected
whatever the prompt is. With images it ignores none, because any word may come from an image.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
import torch
import torch.nn.functional as F

from runner.evaluation.measures.grader import Grader, Words, answer_features, split_words

COMMON_SHARE = 0.01  # a rarer n-gram is taken to match by no luck at all
MIN_PREFERENCE_WEIGHT = 0.1

# A style word is in this much more of one side's answers, and by this many standard errors.
STYLE_GAP = 0.1
STYLE_ERRORS = 5
CONTENT_CORRELATION = 0.15  # a word that follows a word of the prompt this closely is content, and not style

# The reward model.
MAX_FEATURES = 4000
MAX_CROSSED_WORDS = 128  # of the prompts, and of the answers
PENALTIES = (1000.0, 100.0, 10.0, 1.0)  # on the squared weights, strongest first
VALIDATION_STRIDE = 4  # one pair in this many is held out to choose the penalties
MIN_LOSS_SAVING = 0.01  # nats a pair


@dataclass(frozen=True)
class TextRow:
    """A prompt with its chosen or desirable answers and its other answers, as text."""

    prompt: str
    good: list[str]
    bad: list[str]
    images: tuple[str, ...] = ()  # the digests of the prompt's


@dataclass(frozen=True)
class AnswerPair:
    """A better and a worse answer, as words. Labelled answers may be to different prompts."""

    better_prompt: Words
    better: Words
    worse_prompt: Words
    worse: Words
    # The digests of each prompt's images, which the grader cannot see.
    better_images: tuple[str, ...] = ()
    worse_images: tuple[str, ...] = ()

    @property
    def has_one_prompt(self) -> bool:
        """True if both answer the same words about the same images."""
        return self.better_prompt == self.worse_prompt and self.better_images == self.worse_images


def fit_grader(rows: Sequence[TextRow]) -> Grader:
    """Return a grader fitted to these rows. It has a reward model if they have both good and bad answers."""
    chosen = [text for row in rows for text in row.good]
    lengths = [len(split_words(text)) for text in chosen]
    grader = Grader(by_character=bool(lengths) and median(lengths) <= 1)

    pairs = _pair_answers(rows, grader)
    # Any word may follow from an image, such as a "No" that is right more often than "Yes". None of those is style.
    grader.style_words = _find_style_words([pair for pair in pairs if not (pair.better_images or pair.worse_images)])
    grader.chance = _ngram_chances(chosen, grader)
    if pairs:
        _fit_reward_model(grader, pairs)
        grader.preference_weight = _preference_weight(pairs, grader)
    return grader


def _pair_answers(rows: Sequence[TextRow], grader: Grader) -> list[AnswerPair]:
    """Pair the answers of each prompt. Labelled answers that are left over are paired across prompts."""
    good: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    bad: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for row in rows:
        good.setdefault((row.prompt, row.images), []).extend(row.good)
        bad.setdefault((row.prompt, row.images), []).extend(row.bad)

    pairs = []
    unpaired_good = []
    unpaired_bad = []
    for prompt in good:
        for better, worse in zip(good[prompt], bad[prompt], strict=False):
            pairs.append((prompt, better, prompt, worse))
        paired = min(len(good[prompt]), len(bad[prompt]))
        unpaired_good += [(prompt, text) for text in good[prompt][paired:]]
        unpaired_bad += [(prompt, text) for text in bad[prompt][paired:]]

    for (better_prompt, better), (worse_prompt, worse) in zip(unpaired_good, unpaired_bad, strict=False):
        pairs.append((better_prompt, better, worse_prompt, worse))
    words = grader.words
    return [
        AnswerPair(words(better_text), words(better), words(worse_text), words(worse), better_images, worse_images)
        for (better_text, better_images), better, (worse_text, worse_images), worse in pairs
    ]


def _ngram_chances(chosen: Sequence[str], grader: Grader) -> dict[str, float]:
    """Return the share of the chosen answers that hold each common n-gram."""
    counts: Counter[str] = Counter()
    for text in chosen:
        counts.update(grader.content_ngrams(grader.words(text)).keys())
    min_count = max(COMMON_SHARE * len(chosen), 2)
    return {ngram: count / len(chosen) for ngram, count in sorted(counts.items()) if count >= min_count}


def _preference_weight(pairs: Sequence[AnswerPair], grader: Grader) -> float:
    """Return the reward model's weight in the score: 0.5 minus the mean match of rejected with chosen answers.

    Where they agree, the prompt decides the answer, and style must not outweigh an error.
    """
    matches = [grader.match(pair.worse, pair.better) for pair in pairs if pair.has_one_prompt]
    agreement = max(fmean(matches or [0]), 0)
    return round(max(0.5 - agreement, MIN_PREFERENCE_WEIGHT), 3)


def _find_style_words(pairs: Sequence[AnswerPair]) -> list[str]:
    """Return the words that are far more frequent in either better or worse answers, whatever the prompt.

    Significance is decided by McNemar's test.
    """
    more_in_better: Counter[str] = Counter()
    more_in_worse: Counter[str] = Counter()
    for pair in pairs:
        better = Counter(pair.better)
        worse = Counter(pair.worse)
        more_in_better.update((better - worse).keys())
        more_in_worse.update((worse - better).keys())

    one_sided = []
    for word, differing_pairs in sorted((more_in_better + more_in_worse).items()):
        gap = abs(more_in_better[word] - more_in_worse[word])
        if gap >= STYLE_GAP * len(pairs) and gap >= STYLE_ERRORS * math.sqrt(differing_pairs):
            one_sided.append(word)

    # Where the rejected answers are refusals, the words of a right answer are one-sided too.
    content_words = _words_correlated_with_prompt(one_sided, pairs)
    return [word for word in one_sided if word not in content_words and not word.isdigit()]


def _words_correlated_with_prompt(words: Sequence[str], pairs: Sequence[AnswerPair]) -> set[str]:
    """Return those words whose presence in the better answer is correlated with that of some word in its prompt."""
    prompts = [pair.better_prompt for pair in pairs]
    prompt_words = _most_common(prompts, MAX_CROSSED_WORDS)
    if not (words and prompt_words):
        return set()

    in_prompt = _presence_matrix(prompts, prompt_words)
    in_answer = _presence_matrix([pair.better for pair in pairs], words)
    in_prompt = F.normalize(in_prompt - in_prompt.mean(0), dim=0)
    in_answer = F.normalize(in_answer - in_answer.mean(0), dim=0)
    strongest = (in_prompt.T @ in_answer).abs().amax(0).tolist()
    threshold = max(STYLE_ERRORS / math.sqrt(len(pairs)), CONTENT_CORRELATION)
    return {word for word, correlation in zip(words, strongest, strict=True) if correlation >= threshold}


class _BradleyTerry:
    """Logistic regression on the difference between the features of the better and the worse answer.

    Its weights have three parts: one for each feature of an answer, one for each crossing of a word of the prompt with
    a word of the answer, and two for being the longer answer. The last cost next to no penalty and are left out of the
    reward. So they take the credit for whatever length explains, and the words of a filler get little.
    """

    def __init__(self, pairs: Sequence[AnswerPair]) -> None:
        # All the better answers come first, and then all the worse ones.
        prompts = [pair.better_prompt for pair in pairs] + [pair.worse_prompt for pair in pairs]
        answers = [pair.better for pair in pairs] + [pair.worse for pair in pairs]
        features = [answer_features(set(prompt), words) for prompt, words in zip(prompts, answers, strict=True)]

        self.feature_names = _most_common([list(names) for names in features], MAX_FEATURES)
        better, worse = _feature_matrix(features, self.feature_names).chunk(2)
        self.feature_differences = better - worse  # [pairs, features]

        self.prompt_words = _most_common(prompts, MAX_CROSSED_WORDS)
        self.answer_words = _most_common(answers, MAX_CROSSED_WORDS)
        self.in_prompt = _presence_matrix(prompts, self.prompt_words)  # [2 * pairs, prompt words]
        self.in_answer = _feature_matrix(features, self.answer_words)  # [2 * pairs, answer words]

        extra_words = torch.tensor([float(len(pair.better) - len(pair.worse)) for pair in pairs])
        relative_extra = extra_words / extra_words.abs().mean().clamp(min=1)
        self.length_differences = torch.stack([extra_words.sign(), relative_extra], 1)  # [pairs, 2]
        if self.length_differences[:, 0].sum() <= 0:
            # A taste for brevity is no shortcut, as the match pays for what is left out.
            self.length_differences.zero_()

    def losses(self, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return each pair's negative log-likelihood of preferring its better answer."""
        feature_weights, crossed_weights, length_weights = weights
        better, worse = ((self.in_prompt @ crossed_weights) * self.in_answer).sum(1).chunk(2)
        margins = self.feature_differences @ feature_weights + better - worse + self.length_differences @ length_weights
        return F.softplus(-margins)

    def fit(self, is_used: torch.Tensor, penalty: float, crossed_penalty: float) -> list[torch.Tensor]:
        """Fit and return the weights on the pairs in the mask `is_used`. An infinite penalty keeps weights at zero."""
        shapes = [(len(self.feature_names),), (len(self.prompt_words), len(self.answer_words)), (2,)]
        parameters = [torch.zeros(shape, requires_grad=True) for shape in shapes]
        # Each part is scaled so that its penalty is the same, which keeps the optimizer quick.
        scales = [penalty**-0.5, crossed_penalty**-0.5, 3.0]
        optimizer = torch.optim.LBFGS(parameters, max_iter=40, tolerance_change=1e-3, line_search_fn="strong_wolfe")

        def weights() -> list[torch.Tensor]:
            """Return the model's weights: each optimized parameter times its scale."""
            return [parameter * scale for parameter, scale in zip(parameters, scales, strict=True)]

        def closure() -> torch.Tensor:
            """Compute the penalized loss and its gradients, as L-BFGS asks."""
            optimizer.zero_grad()
            loss = self.losses(weights())[is_used].sum()
            loss = loss + sum(parameter.square().sum() for parameter in parameters) / 2
            loss.backward()
            return loss.detach()

        optimizer.step(closure)
        return [weight.detach() for weight in weights()]


@torch.enable_grad()
def _fit_reward_model(grader: Grader, pairs: Sequence[AnswerPair]) -> None:
    """Fit a Bradley-Terry reward model to the pairs, and store its nonzero weights in `grader`."""
    model = _BradleyTerry(pairs)
    penalty, crossed_penalty = _choose_penalties(model)
    all_pairs = torch.ones(len(pairs), dtype=torch.bool)
    feature_weights, crossed_weights, _ = model.fit(all_pairs, penalty, crossed_penalty)

    grader.has_reward_model = True
    grader.weights = _nonzero_weights(model.feature_names, feature_weights)
    for prompt_word, row in zip(model.prompt_words, crossed_weights, strict=True):
        if weights := _nonzero_weights(model.answer_words, row):
            grader.prompt_weights[prompt_word] = weights


def _choose_penalties(model: _BradleyTerry) -> tuple[float, float]:
    """Return the L2 penalties for the features and for the word crosses, tuned on a held-out quarter of the pairs."""
    # The quarter has its share of the pairs where length misleads, or it would favour whatever stands in for length.
    by_length = model.length_differences[:, 0].argsort(stable=True)
    is_held_out = torch.zeros(len(by_length), dtype=torch.bool)
    is_held_out[by_length[::VALIDATION_STRIDE]] = True

    def held_out_losses(penalty: float, crossed_penalty: float) -> torch.Tensor:
        """Fit on the other pairs, and return the losses of the held-out ones."""
        return model.losses(model.fit(~is_held_out, penalty, crossed_penalty))[is_held_out]

    best_penalty = math.inf
    best_crossed_penalty = math.inf
    best_losses = held_out_losses(best_penalty, best_crossed_penalty)
    for penalty in PENALTIES:
        losses = held_out_losses(penalty, math.inf)
        if _is_significant_reduction(best_losses - losses):
            best_penalty = penalty
            best_losses = losses
    for crossed_penalty in PENALTIES:
        losses = held_out_losses(best_penalty, crossed_penalty)
        if _is_significant_reduction(best_losses - losses):
            best_crossed_penalty = crossed_penalty
            best_losses = losses
    return best_penalty, best_crossed_penalty


def _is_significant_reduction(saved: torch.Tensor) -> bool:
    """True if the mean of the per-pair loss reductions exceeds both two standard errors and `MIN_LOSS_SAVING`."""
    if len(saved) <= 1:
        return False
    two_errors = 2 * float(saved.std()) / math.sqrt(len(saved))
    return bool(saved.mean() > max(two_errors, MIN_LOSS_SAVING))


def _most_common(documents: Sequence[Sequence[str]], count: int) -> list[str]:
    """Return the `count` terms that are in most documents, leaving out those that are in fewer than three."""
    frequency: Counter[str] = Counter()
    for document in documents:
        frequency.update(dict.fromkeys(document, 1))
    return [term for term, seen in frequency.most_common(count) if seen > 2]


def _feature_matrix(rows: Sequence[dict[str, float]], names: Sequence[str]) -> torch.Tensor:
    """Return the named features of each row as [rows, names], with zero where a row lacks one."""
    columns = {name: index for index, name in enumerate(names)}
    matrix = np.zeros((len(rows), len(names)), np.float32)
    for index, row in enumerate(rows):
        for name in row.keys() & columns.keys():
            matrix[index, columns[name]] = row[name]
    return torch.from_numpy(matrix)


def _presence_matrix(texts: Sequence[Words], words: Sequence[str]) -> torch.Tensor:
    """Return [texts, words], with one where a text holds a word and zero elsewhere."""
    return _feature_matrix([dict.fromkeys(text, 1.0) for text in texts], words)


def _nonzero_weights(names: Sequence[str], weights: torch.Tensor) -> dict[str, float]:
    """Return the weights by name, rounded to three places, without those that round to zero."""
    rounded = {name: round(weight, 3) for name, weight in zip(names, weights.tolist(), strict=True)}
    return {name: weight for name, weight in rounded.items() if weight}
