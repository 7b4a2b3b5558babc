"""Orders the contestants. The start is one of them, and a tie goes to the model that has changed least."""

from collections.abc import Sequence

from runner.evaluation.measures.flags import gets_answers_right
from runner.evaluation.verdict.contestants import Contestant, Line


def beats_start(contestant: Contestant, by: str) -> bool:
    """True if it is ahead of its start on all the held-out prompts by more than a tie, or if it has no start.

    Of many runs that have learned nothing, one is usually a standard error ahead. That does no harm where the measure
    would also show damage. Where it would not, the gain has to be clear.
    """
    if (start := contestant.start) is None:
        return True
    gain = contestant.overall(by).mean - start.measures[by]
    shows_damage = by == "reward" or (by == "score" and gets_answers_right(start.measures))
    return gain.exceeds(1 if shows_damage else 2)


def is_tied(top: Contestant, other: Contestant, by: str, errors: float = 1.0) -> bool:
    """True if `other` is within this many standard errors of `top` on the choosing prompts."""
    return not (top.choosing(by).mean - other.choosing(by).mean).exceeds(errors)


def change(line: Line) -> tuple[float, float, float]:
    """Return how far a model has moved, for sorting. A reward model has only its learning rate to go by."""
    drift, run = line.measures.get("drift"), line.entry and line.entry.run
    return line.forgetting or 0.0, drift.value if drift else 0.0, run.optimizer.learning_rate if run else 0.0


def least_changed_of_the_best(contestants: Sequence[Contestant], by: str, errors: float = 1.0) -> Contestant:
    top = max(contestants, key=lambda each: each.choosing(by).value)
    tied = [each for each in contestants if is_tied(top, each, by, errors)]
    return min(tied, key=lambda each: max(map(change, each.lines)))


def in_order(contestants: Sequence[Contestant], by: str, *, allow_flagged: bool) -> list[Contestant]:
    """Return them best first: those that beat their start, then those that do not, and last the flagged ones."""
    classes: list[list[Contestant]] = [[], [], []]
    for each in contestants:
        if each.flags and not allow_flagged:
            classes[2].append(each)
        else:
            classes[0 if beats_start(each, by) else 1].append(each)
    ordered = []
    for left in classes:
        while left:
            ordered.append(least_changed_of_the_best(left, by))
            left.remove(ordered[-1])
    return ordered


def chosen_line(first: Contestant, by: str, *, allow_flagged: bool) -> Line | None:
    """Return the best seed of the first contestant, or None where the start is the better choice."""
    if (first.flags and not allow_flagged) or not beats_start(first, by):
        return None
    allowed = [line for line in first.lines if allow_flagged or not line.flags]
    return max(allowed, key=lambda line: line.choosing[by].value)
