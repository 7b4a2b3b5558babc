"""Cuts a list of answers that is too long for one pack into parts that each fit."""

from itertools import groupby

from runner.core.pack import tokens_in_pack
from runner.core.row import Row

# Where each answer needs its own copy of the prompt, even a plain pair can take this many times its budget.
UNSHARED_ALLOWANCE = 2


def is_long_list(row: Row, budget: int, *, shared: bool = True) -> bool:
    """True if the row is a list that does not fit in a pack of `budget` tokens."""
    if row.pairs is None:
        return False
    return row.tokens > budget or tokens_in_pack(row, shared) > UNSHARED_ALLOWANCE * budget


def sort_answers(row: Row) -> Row:
    """Return a list's row with its branches sorted by their tokens, so that those of one answer follow each other."""
    return row.with_branches(sorted(range(len(row.branches)), key=lambda index: row.branches[index].ids))


def split_list(row: Row, budget: int, *, shared: bool = True) -> list[Row]:
    """Return a list's parts, each of which has the prompt and some whole answers, and no pairs.

    Their branches, one part after another, are those of `sort_answers(row)`.
    """
    parts: list[Row] = []
    answer_tokens = 0
    answers = 0
    for ids, branches in groupby(sort_answers(row).branches, key=lambda branch: branch.ids):
        answer_tokens += len(ids)
        answers += 1
        is_full = len(row.prompt) + answer_tokens > budget
        if not shared:
            is_full = is_full or answers * len(row.prompt) + answer_tokens > UNSHARED_ALLOWANCE * budget
        if is_full or not parts:
            parts.append(Row(row.prompt, [], row.longest, pairs=()))
            answer_tokens = len(ids)
            answers = 1
        parts[-1].branches.extend(branches)
    return parts
