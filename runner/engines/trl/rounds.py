"""Splits a step's rows over processes and forward passes.

In a round every process makes one pass, and all on equally many rows, because TRL gathers per-row values.
"""

import math
from dataclasses import dataclass

from runner.specs.engines import MicroBatchSpec


@dataclass(frozen=True)
class Round:
    """The indices of the step's rows that are computed when every process makes one forward pass."""

    rows: range  # of all processes
    local_rows: range
    copies: int = 1  # how many processes compute `local_rows`, each for that fraction of its weight


def split_into_rounds(rows: int, processes: int, rank: int, micro_batch: int) -> list[Round]:
    """Return the rounds of a step that has this many rows, as process `rank` sees them."""
    rounds = []
    start = 0
    while rows - start >= processes:
        size = min((rows - start) // processes, micro_batch)
        first = start + rank * size
        rounds.append(Round(range(start, start + processes * size), range(first, first + size)))
        start += processes * size

    # Fewer rows are left than there are processes, so several processes compute the same one.
    left = rows - start
    if left:
        row = start + rank % left
        copies = len(range(rank % left, processes, left))
        rounds.append(Round(range(start, rows), range(row, row + 1), copies))
    return rounds


def max_rounds_per_step(batch_size: int, processes: int, micro_batch: int) -> int:
    """Return the most rounds that any step can have, short steps included."""
    sizes = range(max(batch_size - processes, 1), batch_size + 1)
    return max(len(split_into_rounds(rows, processes, 0, micro_batch)) for rows in sizes)


def padded_group_count(prompts: int, group_size: int, processes: int) -> int:
    """Return the fewest groups, from `prompts` up, whose completions divide evenly among the processes."""
    while prompts * group_size % processes:
        prompts += 1
    return prompts


def local_batch_size(spec: MicroBatchSpec) -> int:
    """Return how many rows each process has in a full step, or how many completions for a method that samples."""
    rows = spec.batch_size
    if spec.group_size is not None:
        rows = padded_group_count(rows, spec.group_size, spec.processes) * spec.group_size
    return math.ceil(rows / spec.processes)


def micro_batch_size(spec: MicroBatchSpec, padded_row: int, pairs: int = 0) -> int:
    """Return how many rows one forward pass takes, if each is padded to `padded_row` tokens.

    A step of lists has more `pairs` than rows, and each is a row to TRL. Unless a size is set, they take more passes.
    """
    share = local_batch_size(spec)
    most = max(share, math.ceil(pairs / spec.processes))
    if spec.fixed_rows is not None:
        return min(spec.fixed_rows, most)
    if spec.max_tokens is not None:
        return min(max(spec.max_tokens // padded_row, spec.min_rows), most)
    return share
