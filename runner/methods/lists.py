"""Lets any method on pairs train on lists of answers, with each answer computed once and each prompt weighing the same.

A method sees only pairs. It builds a row for each pair of a list, and those rows are merged into one. Its loss is a sum
over pairs, so the engine weighs a list's P pairs by calling it on them and multiplying the result by 1/P.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice

from runner.core.errors import Refusal
from runner.core.group import Group
from runner.core.row import Branch, Row
from runner.methods.base import Method


def build_rows(method: Method, groups: Sequence[Group], max_length: int) -> list[Row]:
    """Return the method's row for each group. That of a list holds all its pairs."""
    if method.row_kind != "pairs" or all(group.pairs is None for group in groups):
        return method.rows(groups, max_length)

    pairs = [
        Group(group.prompt, [group.completions[better], group.completions[worse]], group.extras)
        for group in groups
        for better, worse in group.preference_pairs
    ]
    pair_rows = method.rows(pairs, max_length)
    if len(pairs) == len(groups):  # no list has a second pair, so there is nothing to merge
        return pair_rows
    if len(pair_rows) != len(pairs):
        raise _cannot_merge(method, "does not build one row for each pair")

    rows = []
    remaining = iter(pair_rows)
    for group in groups:
        of_group = list(islice(remaining, len(group.preference_pairs)))
        if any(row.prompt != of_group[0].prompt for row in of_group):
            raise _cannot_merge(method, "gives the pairs of one list different prompts")
        rows.append(_merge(of_group))
    return rows


def pairs_by_list_size(rows: Sequence[Row]) -> dict[int, list[Row]]:
    """Return a row for each pair, by the number of pairs in its list. Rows that are no lists stand under 1."""
    by_list_size: dict[int, list[Row]] = defaultdict(list)
    for row in rows:
        by_list_size[row.pair_count] += row.split_pairs()
    return by_list_size


def step_counts(method: Method, rows: Sequence[Row]) -> Mapping[str, float]:
    """Return the denominators of the method's loss, in which each of a list's P pairs counts 1/P."""
    if all(row.pairs is None for row in rows):
        return method.counts(rows)

    counts: dict[str, float] = defaultdict(float)
    for size, pair_rows in pairs_by_list_size(rows).items():
        for name, count in method.counts(pair_rows).items():
            counts[name] += count / size
    return counts


def can_split_lists(method: Method) -> bool:
    """True if a list that is too long for a pack can be trained in parts. Not where a loss waits for a statistic."""
    return method.row_kind == "pairs" and not method.has_statistic


def smallest_pack(method: Method, longest_row: int, longest_sequence: int) -> int:
    """Return the fewest tokens that a pack must hold: the longest row, or where lists can be split, any one pair."""
    if can_split_lists(method):
        return min(longest_row, 2 * longest_sequence)
    return longest_row


def _merge(pair_rows: Sequence[Row]) -> Row:
    """Return one row for the pairs of a prompt, in which a branch that several pairs have stands once."""
    if len(pair_rows) == 1:
        return pair_rows[0]
    branches: list[Branch] = []
    indices: dict[Hashable, int] = {}
    pairs = []
    for row in pair_rows:
        members = []
        for branch in row.branches:
            index = indices.setdefault(_identity(branch), len(branches))
            if index == len(branches):
                branches.append(branch)
            members.append(index)
        pairs.append(tuple(members))
    return Row(pair_rows[0].prompt, branches, pairs=tuple(pairs))


def _identity(branch: Branch) -> Hashable:
    """Return a key that two branches share only if either can stand for the other.

    Lists are compared by identity, which does not read their tokens. Equal copies still share their tokens in a pack.
    """
    values = tuple(branch.values.items())
    token_values = tuple((name, id(per_token)) for name, per_token in branch.token_values.items())
    return branch.role, id(branch.ids), id(branch.trained), branch.scores_prompt, branch.detached, values, token_values


def _cannot_merge(method: Method, why: str) -> Refusal:
    """Return the refusal for a plugin's method whose rows cannot be merged into lists."""
    return Refusal(
        f"rl_method={method.name} cannot train on lists of answers, because its `rows` {why}.\n"
        "  Fix: data.pairs=best_worst"
    )
