"""Decides from their scores which answers to one prompt are desirable, and which is better than which."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import mean

from runner.data.encode import Encoded
from runner.data.records import Place, Tally


@dataclass(frozen=True)
class Answer:
    """One judged answer."""

    row: Encoded  # its tokens, as in a row of its own
    score: float  # higher is better
    places: list[Place]  # of the rows that hold it


def answers_of(rows: Iterable[Encoded]) -> list[Answer]:
    """Return the answers of scored or labelled rows, in file order."""
    answers = []
    for row in rows:
        for each in row.answers or [row]:
            assert each.score is not None
            answers.append(Answer(replace(each, extras=row.extras), each.score, [row.place]))
    return answers


def merge_identical(answers: Iterable[Answer], tally: Tally, *, are_labels: bool) -> list[Answer]:
    """Return each distinct answer once, with the mean of its scores, or with the label that most of its copies have.

    An answer that is as often liked as disliked is left out. Adds to `tally`.
    """
    copies_by_tokens = defaultdict(list)
    for answer in answers:
        copies_by_tokens[_tokens(answer.row)].append(answer)

    merged = []
    for first, *others in copies_by_tokens.values():
        scores = [answer.score for answer in (first, *others)]
        score = first.score
        if len(set(scores)) > 1:
            score = mean(scores)
            if are_labels and score == 0.5:
                tally.add("Left out {answers} labelled good as often as bad", first.places[0])
                continue
            if are_labels:
                score = float(score > 0.5)
                tally.add("Took the more frequent of the contradictory labels of {answers}", first.places[0])
            else:
                tally.add("Took the mean of the different scores of {answers}", first.places[0])
        for other in others:
            tally.add("Merged {answers} with an identical answer to the same prompt", other.places[0])
        places = [place for answer in (first, *others) for place in answer.places]
        merged.append(replace(first, score=score, places=places))
    return merged


def _tokens(row: Encoded) -> Hashable:
    """Return a key that is equal for two answers to one prompt if they are trained as the same tokens."""
    assert row.group is not None
    whole = [tuple(row.group.prompt.ids + completion.ids) for completion in row.group.completions]
    turns = [(tuple(turn.added), tuple(turn.answer.ids)) for turn in row.turns]
    return (*whole, *turns)


def best_first(answers: Iterable[Answer]) -> list[Answer]:
    """Return the answers sorted by falling score. Those that tie stay in file order."""
    return sorted(answers, key=lambda answer: -answer.score)


def untied_pairs(scores: Sequence[float]) -> tuple[tuple[int, int], ...]:
    """Return the indices (better, worse) of every two scores that differ. `scores` must be sorted best first."""
    pairs = combinations(range(len(scores)), 2)
    return tuple((better, worse) for better, worse in pairs if scores[better] > scores[worse])


def labels_by_threshold(scores: Sequence[float], threshold: float) -> list[bool | None]:
    """Return whether each score reaches the threshold."""
    return [score >= threshold for score in scores]


def labels_by_midpoint(scores: Sequence[float], midpoint: float) -> list[bool | None]:
    """Return whether each score is above the midpoint, with None for one that is on it."""
    labels: list[bool | None] = []
    for score in scores:
        if math.isclose(score, midpoint, rel_tol=1e-12):  # the mean of 0.1, 0.2 and 0.3 need not be exactly 0.2
            labels.append(None)
        else:
            labels.append(score > midpoint)
    return labels
