"""Orders the cached rows of an epoch, and draws them from each source of a mix by its weight."""

from collections.abc import Sequence

import numpy as np


def rows_per_source(weights: Sequence[float], rows: int) -> list[int]:
    """Share out `rows` by weight, with one at least for each source."""
    edges = np.round(np.cumsum([0, *weights]) / sum(weights) * rows)
    return [max(int(share), 1) for share in np.diff(edges)]


def epoch_order(
    sources: Sequence[np.ndarray], shares: Sequence[int] | None, epoch: int, seed: int | None
) -> np.ndarray:
    """Return the rows of one epoch in order, given the rows of each source. Without a seed, nothing is shuffled.

    With `shares`, each source gives that many rows, going on from where the last epoch stopped and round again.
    """
    if shares is not None:
        sources = [
            _draw(rows, epoch * share, share, seed, index)
            for index, (rows, share) in enumerate(zip(sources, shares, strict=True))
        ]
    rows = np.concatenate(sources)
    if seed is not None:
        return np.random.default_rng([seed, epoch]).permutation(rows)
    if shares is None:
        return rows
    # Spread each source's rows evenly over the epoch.
    progress = np.concatenate([(np.arange(share) + 0.5) / share for share in shares])
    return rows[np.argsort(progress, kind="stable")]


def _draw(rows: np.ndarray, start: int, count: int, seed: int | None, source_index: int) -> np.ndarray:
    """Return `count` rows from position `start` of a source that repeats without end, shuffled anew in each round."""
    first_round, offset = divmod(start, len(rows))
    last_round = (start + count - 1) // len(rows)
    rounds = []
    for number in range(first_round, last_round + 1):
        if seed is None:
            rounds.append(rows)
        else:
            rounds.append(np.random.default_rng([seed, number, source_index + 1]).permutation(rows))
    return np.concatenate(rounds)[offset : offset + count]
