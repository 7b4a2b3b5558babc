from collections import Counter
from fractions import Fraction
from itertools import product

from runner.engines.trl.rounds import max_rounds_per_step, split_into_rounds


def test_every_row_counts_once_and_processes_keep_step():
    for rows, processes, micro_batch in product(range(1, 20), (1, 2, 3, 8), (1, 2, 5)):
        dealt = [split_into_rounds(rows, processes, rank, micro_batch) for rank in range(processes)]
        weights = Counter()
        for one in (one for own in dealt for one in own):
            for row in one.local_rows:
                weights[row] += Fraction(1, one.copies)
        assert weights == dict.fromkeys(range(rows), 1)
        sizes = {tuple(len(one.local_rows) for one in own) for own in dealt}
        assert len(sizes) == 1 and max(*sizes) <= micro_batch
        assert all(len(dealt[0]) <= max_rounds_per_step(full, processes, micro_batch) for full in range(rows, 30))
