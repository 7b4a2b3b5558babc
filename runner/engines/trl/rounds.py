"""Deals a step's rows out to processes and forward passes.

In a round every process makes one pass, and all on equally many rows, because TRL gathers per-row values.
"""

import math
from dataclasses import dataclass

from runner.specs.engines import MicroBatchSpec


@dataclass(frozen=True)
class Deal:
    rows: range  # of all processes
    mine: range
    copies: int = 1  # how many processes compute `mine`, each for that fraction of its weight


def deal(rows: int, processes: int, rank: int, micro_batch: int) -> list[Deal]:
    deals, start = [], 0
    while each := min((rows - start) // processes, micro_batch):
        first = start + rank * each
        deals.append(Deal(range(start, start + processes * each), range(first, first + each)))
        start += processes * each
    if left := rows - start:
        row = start + rank % left
        deals.append(Deal(range(start, rows), range(row, row + 1), len(range(rank % left, processes, left))))
    return deals


def most_rounds(batch_size: int, processes: int, micro_batch: int) -> int:
    """Of any step, short ones included."""
    sizes = range(max(batch_size - processes, 1), batch_size + 1)
    return max(len(deal(rows, processes, 0, micro_batch)) for rows in sizes)


def with_filler_groups(prompts: int, group_size: int, processes: int) -> int:
    """The fewest groups, from `prompts` up, whose completions divide evenly among the processes."""
    while prompts * group_size % processes:
        prompts += 1
    return prompts


def share_of_step(spec: MicroBatchSpec) -> int:
    """Return a process's rows in a full step, or its completions for a method that samples."""
    rows = spec.batch_size
    if spec.group_size is not None:
        rows = with_filler_groups(rows, spec.group_size, spec.processes) * spec.group_size
    return math.ceil(rows / spec.processes)


def micro_batch_for(spec: MicroBatchSpec, padded_row: int) -> int:
    """Return the rows of a forward pass, in which each row takes `padded_row` tokens."""
    share = share_of_step(spec)
    if spec.fixed_rows is not None:
        return min(spec.fixed_rows, share)
    if spec.max_tokens is not None:
        return min(max(spec.max_tokens // padded_row, spec.min_rows), share)
    return share
