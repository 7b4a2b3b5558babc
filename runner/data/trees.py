"""Joins the turns of a chat, each in its own context, into trees that share what those contexts have in common.

A template may rewrite earlier turns, as by dropping their reasoning, so one turn's context need not continue the last
one's. A tree is a `Group`: its prompt is the trunk that all turns share, and each completion is a branch.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from runner.core.group import Completion, Group
from runner.core.prompt import Prompt
from runner.core.row import shared_length


@dataclass(frozen=True)
class TurnInContext:
    """A trained turn, whose prompt is the first `kept` tokens of the prompt before it and then the `added` ones."""

    kept: int
    added: list[int]
    answer: Completion


def rows_per_turn(turns: Iterable[TurnInContext]) -> Iterator[Group]:
    """Yield a row for each turn, but for those that are labelled undesirable.

    All rows share one list as their prompt, which changes with each. Copy it in a row that is to be kept.
    """
    prompt: list[int] = []
    for turn in turns:
        prompt[turn.kept :] = turn.added
        if turn.answer.label is not False:
            yield Group(Prompt(prompt), [replace(turn.answer, label=None)])


def build_trees(turns: Sequence[Group], limit: int) -> list[Group]:
    """Merge consecutive per-turn groups into prefix trees of at most `limit` tokens, which train the same targets."""
    trees: list[Group] = []
    # The last tree's sequences in sorted order, where a new one shares the most with one of its neighbours.
    sequences: list[list[int]] = []
    tokens = 0  # of the last tree, in which shared tokens count once
    for turn in turns:
        sequence = turn.prompt.followed_by(turn.completions[0].ids).key
        if trees:
            place = bisect_left(sequences, sequence)
            neighbours = sequences[max(place - 1, 0) : place + 1]
            tokens += len(sequence) - max(shared_length(sequence, other) for other in neighbours)
            larger = _add_turn(trees[-1], turn)
            # Without a trunk, branches share nothing.
            size = tokens if larger.prompt else larger.tokens
            if size <= limit:
                trees[-1] = larger
                sequences.insert(place, sequence)
                continue

        trees.append(turn)
        sequences = [sequence]
        tokens = len(sequence)
    return trees


def _add_turn(tree: Group, turn: Group) -> Group:
    """Return the tree with one more turn. Its trunk shrinks to what it shares with the turn's prompt."""
    trunk_length = shared_length(tree.prompt.key, turn.prompt.key)
    trunk = Prompt(tree.prompt.ids[:trunk_length])
    rest_of_trunk = tree.prompt.ids[trunk_length:]
    *others, last = (branch.with_masked_prefix(rest_of_trunk) for branch in tree.completions)
    new = turn.completions[0].with_masked_prefix(turn.prompt.ids[trunk_length:])

    merged = _merge_branches(last, new)
    if merged is None:
        return Group(trunk, [*others, last, new])
    return Group(trunk, [*others, merged])


def _merge_branches(earlier: Completion, later: Completion) -> Completion | None:
    """Return one branch with the targets of both, or None if `later` does not continue `earlier` or shares a target.

    `later` continues `earlier` if the template leaves the earlier turn unchanged.
    """
    if later.ids[: len(earlier.ids)] != earlier.ids:
        return None
    earlier_mask = earlier.trained or [True] * len(earlier.ids)
    later_mask = later.trained or [True] * len(later.ids)

    # Only `earlier` has targets before this point, so a long chat's masks are not compared over and over.
    start = later_mask.index(True)
    both = list(zip_longest(earlier_mask[start:], later_mask[start:], fillvalue=False))
    if (True, True) in both:
        return None
    gap = [False] * (start - len(earlier_mask))
    return Completion(later.ids, None, earlier_mask[:start] + gap + [a or b for a, b in both])
