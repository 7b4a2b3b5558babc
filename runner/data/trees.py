"""`data.history=per_turn`: the turns of a chat, each in its own context, as branches of one tree."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from runner.core.group import Completion, Group
from runner.core.row import shared_length


def turns_apart(group: Group, leads: Sequence[int]) -> list[Group]:
    """A row for each of the sequences that the encoder made of a chat. An undesirable chat has none."""
    each = zip(group.completions, leads, strict=True)
    kept = [(replace(whole, label=None), lead) for whole, lead in each if whole.label is not False]
    return [Group(whole.ids[:lead], [whole.beyond(lead)]) for whole, lead in kept]


def trees(turns: Sequence[Group], limit: int) -> list[Group]:
    """The same targets in the same contexts, in as few rows of at most `limit` tokens as their order allows."""
    grown: list[Group] = []
    for turn in turns:
        if grown and (larger := _grafted(grown[-1], turn)).tokens <= limit:
            grown[-1] = larger
        else:
            grown.append(turn)
    return grown


def _grafted(tree: Group, turn: Group) -> Group:
    trunk = shared_length(tree.prompt_ids, turn.prompt_ids)
    *others, last = (branch.after(tree.prompt_ids[trunk:]) for branch in tree.completions)
    new = turn.completions[0].after(turn.prompt_ids[trunk:])
    masks = [branch.trained or [True] * len(branch.ids) for branch in (last, new)]
    both = list(zip_longest(*masks, fillvalue=False))
    # Where the template leaves the earlier turn as it was, one sequence serves both.
    if new.ids[: len(last.ids)] == last.ids and (True, True) not in both:
        return Group(tree.prompt_ids[:trunk], [*others, Completion(new.ids, None, [a or b for a, b in both])])
    return Group(tree.prompt_ids[:trunk], [*others, last, new])
