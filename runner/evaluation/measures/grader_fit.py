"""Fits a `Grader` to a sample of the training rows. That takes seconds on a CPU, and no language model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
import torch
import torch.nn.functional as F

from runner.evaluation.measures.grader import Grader, Words, answer_features, words_of

COMMON_SHARE = 0.01  # a rarer n-gram is taken to match by no luck at all
# A style word is in this much more of one side's answers, and by this many standard errors.
STYLE_GAP, STYLE_ERRORS = 0.1, 5
CONTENT_CORRELATION = 0.15
MOST_FEATURES = 4000
MOST_CROSSED_WORDS = 128  # of the prompts, and of the answers
PENALTIES = (1000.0, 100.0, 10.0, 1.0)  # on the squared weights, strongest first
FOLDS = 4
LEAST_SAVING = 0.01  # nats a pair
LEAST_PREFERENCE_WEIGHT = 0.1


@dataclass(frozen=True)
class Comparison:
    """A better and a worse answer, as words. Labelled answers may be to different prompts."""

    better_prompt: Words
    better: Words
    worse_prompt: Words
    worse: Words

    @property
    def is_of_one_prompt(self) -> bool:
        return self.better_prompt == self.worse_prompt


@dataclass(frozen=True)
class TextRow:
    prompt: str
    good: list[str]
    bad: list[str]


def fit_grader(rows: Sequence[TextRow]) -> Grader:
    lengths = [len(words_of(text)) for row in rows for text in row.good]
    grader = Grader(by_character=bool(lengths) and median(lengths) <= 1)
    comparisons = _comparisons(rows, grader)
    grader.style_words = _style_words(comparisons)
    chosen = [grader.words(text) for row in rows for text in row.good]
    counts = Counter(ngram for words in chosen for ngram in grader.content(words))
    fewest = max(COMMON_SHARE * len(chosen), 2)
    grader.chance = {ngram: count / len(chosen) for ngram, count in sorted(counts.items()) if count >= fewest}
    if comparisons:
        _fit_reward_model(grader, comparisons)
        # Where two answers to one prompt agree, the prompt decides the answer, and style must not outweigh an error.
        agreement = [grader.match(each.worse, each.better) for each in comparisons if each.is_of_one_prompt]
        grader.preference_weight = round(max(0.5 - max(fmean(agreement or [0]), 0), LEAST_PREFERENCE_WEIGHT), 3)
    return grader


def _comparisons(rows: Sequence[TextRow], grader: Grader) -> list[Comparison]:
    """Pair the answers of each prompt. Labelled answers that are left over are paired across prompts."""
    good: dict[str, list[str]] = {}
    bad: dict[str, list[str]] = {}
    for row in rows:
        good.setdefault(row.prompt, []).extend(row.good)
        bad.setdefault(row.prompt, []).extend(row.bad)
    pairs = [(prompt, a, prompt, b) for prompt in good for a, b in zip(good[prompt], bad[prompt], strict=False)]
    lone_good = [(prompt, text) for prompt in good for text in good[prompt][len(bad[prompt]) :]]
    lone_bad = [(prompt, text) for prompt in bad for text in bad[prompt][len(good[prompt]) :]]
    pairs += [(*better, *worse) for better, worse in zip(lone_good, lone_bad, strict=False)]
    return [Comparison(*map(grader.words, pair)) for pair in pairs]


def _style_words(comparisons: Sequence[Comparison]) -> list[str]:
    """Return the words that one side uses far more than the other, by McNemar's test, whatever the prompt."""
    more_in_better = Counter(word for each in comparisons for word in Counter(each.better) - Counter(each.worse))
    more_in_worse = Counter(word for each in comparisons for word in Counter(each.worse) - Counter(each.better))
    lopsided = []
    for word, differing in sorted((more_in_better + more_in_worse).items()):
        gap = abs(more_in_better[word] - more_in_worse[word])
        if gap >= STYLE_GAP * len(comparisons) and gap >= STYLE_ERRORS * math.sqrt(differing):
            lopsided.append(word)
    # Where the rejected answers are refusals, the words of a right answer are lopsided too.
    content = _set_by_the_prompt(lopsided, comparisons)
    return [word for word in lopsided if word not in content and not word.isdigit()]


def _set_by_the_prompt(words: Sequence[str], comparisons: Sequence[Comparison]) -> set[str]:
    """Return those words whose presence in the better answer is correlated with that of some word in its prompt."""
    prompts = [each.better_prompt for each in comparisons]
    prompt_words = _most_common(prompts, MOST_CROSSED_WORDS)
    if not (words and prompt_words):
        return set()
    in_prompt = _table([dict.fromkeys(prompt, 1.0) for prompt in prompts], prompt_words)
    in_answer = _table([dict.fromkeys(each.better, 1.0) for each in comparisons], words)
    in_prompt, in_answer = (F.normalize(table - table.mean(0), dim=0) for table in (in_prompt, in_answer))
    strongest = (in_prompt.T @ in_answer).abs().amax(0).tolist()
    least = max(STYLE_ERRORS / math.sqrt(len(comparisons)), CONTENT_CORRELATION)
    return {word for word, correlation in zip(words, strongest, strict=True) if correlation >= least}


def _most_common(documents: Sequence[Sequence[str]], count: int) -> list[str]:
    frequency = Counter(name for document in documents for name in dict.fromkeys(document))
    return [name for name, seen in frequency.most_common(count) if seen > 2]


def _table(rows: Sequence[dict[str, float]], names: Sequence[str]) -> torch.Tensor:
    columns = {name: index for index, name in enumerate(names)}
    table = np.zeros((len(rows), len(names)), np.float32)
    for index, row in enumerate(rows):
        for name in row.keys() & columns.keys():
            table[index, columns[name]] = row[name]
    return torch.from_numpy(table)


class _BradleyTerry:
    """Logistic regression on the difference between the features of the better and the worse answer.

    Being the longer one is a feature too, which costs no penalty and is left out of the reward. So it takes the credit
    for whatever length explains, and the words of a filler get little.
    """

    def __init__(self, comparisons: Sequence[Comparison]) -> None:
        prompts = [each.better_prompt for each in comparisons] + [each.worse_prompt for each in comparisons]
        answers = [each.better for each in comparisons] + [each.worse for each in comparisons]
        features = [answer_features(set(prompt), words) for prompt, words in zip(prompts, answers, strict=True)]
        self.names = _most_common([list(own) for own in features], MOST_FEATURES)
        self.prompt_words, self.answer_words = (_most_common(side, MOST_CROSSED_WORDS) for side in (prompts, answers))
        better, worse = _table(features, self.names).chunk(2)
        self.differences = better - worse
        self.prompts = _table([dict.fromkeys(words, 1.0) for words in prompts], self.prompt_words)
        self.answers = _table(features, self.answer_words)
        extra = torch.tensor([float(len(each.better) - len(each.worse)) for each in comparisons])
        self.lengths = torch.stack([extra.sign(), extra / extra.abs().mean().clamp(min=1)], 1)
        if self.lengths[:, 0].sum() <= 0:  # a taste for brevity is no shortcut, as the match pays for what is left out
            self.lengths.zero_()

    def margins(self, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        plain, crossed, of_length = weights
        better, worse = ((self.prompts @ crossed) * self.answers).sum(1).chunk(2)
        return self.differences @ plain + better - worse + self.lengths @ of_length

    def fit(self, used: torch.Tensor, penalty: float, crossed_penalty: float) -> list[torch.Tensor]:
        shapes = [(len(self.names),), (len(self.prompt_words), len(self.answer_words)), (2,)]
        weights = [torch.zeros(shape, requires_grad=True) for shape in shapes]
        # Each part is scaled so that its penalty is the same, which keeps the optimizer quick.
        scales = [penalty**-0.5, crossed_penalty**-0.5, 3.0]
        optimizer = torch.optim.LBFGS(weights, max_iter=40, tolerance_change=1e-3, line_search_fn="strong_wolfe")

        def scaled() -> list[torch.Tensor]:
            return [weight * scale for weight, scale in zip(weights, scales, strict=True)]

        def loss() -> torch.Tensor:
            optimizer.zero_grad()
            total = F.softplus(-self.margins(scaled()))[used].sum() + sum(w.square().sum() for w in weights) / 2
            total.backward()
            return total.detach()

        optimizer.step(loss)
        return [weight.detach() for weight in scaled()]


@torch.enable_grad()
def _fit_reward_model(grader: Grader, comparisons: Sequence[Comparison]) -> None:
    """Choose the penalties on a quarter of the rows. Where the rows hold no signal, the weights stay at zero."""
    model = _BradleyTerry(comparisons)
    # The quarter has its share of the rows where length misleads, or it would favour whatever stands in for length.
    is_checked = torch.zeros(len(comparisons), dtype=torch.bool)
    is_checked[model.lengths[:, 0].argsort(stable=True)[::FOLDS]] = True

    def losses(penalties: tuple[float, float]) -> torch.Tensor:
        return F.softplus(-model.margins(model.fit(~is_checked, *penalties)))[is_checked]

    chosen, chosen_losses = (math.inf, math.inf), losses((math.inf, math.inf))
    for crossed in (math.inf, *PENALTIES):
        for penalty in PENALTIES if math.isinf(crossed) else [chosen[0]]:
            own = losses((penalty, crossed))
            saved = chosen_losses - own
            # A looser fit has to be better by two standard errors, and by more than a trifle.
            if len(saved) > 1 and saved.mean() > max(2 * float(saved.std()) / math.sqrt(len(saved)), LEAST_SAVING):
                chosen, chosen_losses = (penalty, crossed), own
    plain, crossed_weights, _ = model.fit(torch.ones_like(is_checked), *chosen)
    grader.has_reward_model = True
    grader.weights = _rounded(model.names, plain)
    by_prompt_word = zip(model.prompt_words, crossed_weights, strict=True)
    grader.prompt_weights = {
        word: weights for word, row in by_prompt_word if (weights := _rounded(model.answer_words, row))
    }


def _rounded(names: Sequence[str], weights: torch.Tensor) -> dict[str, float]:
    return {name: own for name, weight in zip(names, weights.tolist(), strict=True) if (own := round(weight, 3))}
