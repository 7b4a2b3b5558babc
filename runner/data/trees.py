"""The turns of a chat, each in its own context, as branches of one tree."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from runner.core.group import Completion, Group
from runner.core.prompt import Prompt
from runner.core.row import shared_length


@dataclass(frozen=True)
class OwnTurn:
    """A trained turn, whose prompt is the first `kept` tokens of the prompt before it and then the `added` ones."""

    kept: int
    added: list[int]
    answer: Completion


def turns_apart(turns: Iterable[OwnTurn]) -> Iterator[Group]:
    """Yield a row for each turn. An undesirable chat has none.

    All rows share one list as their prompt, which changes with each. Copy it in a row that is to be kept.
    """
    prompt: list[int] = []
    for turn in turns:
        prompt[turn.kept :] = turn.added
        if turn.answer.label is not False:
            yield Group(Prompt(prompt), [replace(turn.answer, label=None)])


def trees(turns: Sequence[Group], limit: int) -> list[Group]:
    """The same targets in the same contexts, in as few rows of at most `limit` tokens as their order allows."""
    grown: list[Group] = []
    # The last tree's sequences in sorted order, where a new one shares the most with one of its neighbours.
    sequences: list[list[int]] = []
    tokens = 0
    for turn in turns:
        sequence = turn.prompt.followed_by(turn.completions[0].ids).key
        place = bisect_left(sequences, sequence)
        neighbours = sequences[max(place - 1, 0) : place + 1]
        tokens += len(sequence) - max((shared_length(sequence, other) for other in neighbours), default=0)
        larger = _grafted(grown[-1], turn) if grown else None
        # Without a trunk, branches share nothing.
        if larger and (tokens if larger.prompt else larger.tokens) <= limit:
            grown[-1] = larger
            sequences.insert(place, sequence)
        else:
            grown.append(turn)
            sequences, tokens = [sequence], len(sequence)
    return grown


def _grafted(tree: Group, turn: Group) -> Group:
    trunk = shared_length(tree.prompt.key, turn.prompt.key)
    rest_of_trunk = tree.prompt.ids[trunk:]
    *others, last = (branch.after(rest_of_trunk) for branch in tree.completions)
    new = turn.completions[0].after(turn.prompt.ids[trunk:])
    # Where the template leaves the earlier turn as it was, one sequence serves both.
    if new.ids[: len(last.ids)] == last.ids:
        earlier, own = (branch.trained or [True] * len(branch.ids) for branch in (last, new))
        first = own.index(True)
        both = list(zip_longest(earlier[first:], own[first:], fillvalue=False))
        if (True, True) not in both:
            mask = earlier[:first] + [False] * (first - len(earlier)) + [a or b for a, b in both]
            return Group(Prompt(tree.prompt.ids[:trunk]), [*others, Completion(new.ids, None, mask)])
    return Group(Prompt(tree.prompt.ids[:trunk]), [*others, last, new])
