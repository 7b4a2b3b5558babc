"""Deals a step's rows out to processes and forward passes.

In a round every process makes one pass, and all on equally many rows, because TRL gathers per-row values.
"""

from dataclasses import dataclass

from runner.config.schema import RunConfig
from runner.methods.online import OnlineMethod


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


def share_of_step(config: RunConfig) -> int:
    """A process's rows, or its completions for a method that samples."""
    method, rows, processes = config.rl_method, config.train.batch_size, config.hardware.world_size
    if isinstance(method, OnlineMethod):
        rows = with_filler_groups(rows, method.num_generations, processes) * method.num_generations
    return -(-rows // processes)


def smallest_micro_batch(config: RunConfig) -> int:
    """TRL's KTO does not estimate its KL from one row."""
    return 2 if config.rl_method.has_statistic else 1


def micro_batch_for(config: RunConfig, padded_row: int) -> int:
    """`padded_row` is the tokens that one row takes in a forward pass."""
    share, budget = share_of_step(config), config.train.pack_tokens
    if config.engine.micro_batch is not None:
        return min(config.engine.micro_batch, share)
    if isinstance(budget, int):
        return min(max(budget // padded_row, smallest_micro_batch(config)), share)
    return share
