"""Which prompts are held out, and the order of the rest."""

from collections.abc import Sequence

import numpy as np

from runner.config.sections.data import DataConfig

# Pairs are unpaired in blocks of this many, chosen sides first, as TRL does.
UNPAIR_BLOCK = 1000


def held_out_keys(keys: np.ndarray, data: DataConfig) -> set[int]:
    """The prompts with the smallest hashes, which no seed, method, tokenizer or order of rows changes.

    `keys` has one entry for each row. One prompt at least is held out, and one at least is not.
    """
    if not data.eval_fraction:
        return set()
    distinct, rows = np.unique(keys, return_counts=True)
    within_limit = int(np.searchsorted(np.cumsum(rows), data.max_eval_rows, side="right"))
    count = min(max(min(round(len(distinct) * data.eval_fraction), within_limit), 1), len(distinct) - 1)
    return set(distinct[: max(count, 0)].tolist())


def quotas(weights: Sequence[float], rows: int) -> list[int]:
    """`rows` shared out by weight, with one at least for each."""
    edges = np.round(np.cumsum([0, *weights]) / sum(weights) * rows)
    return [max(int(share), 1) for share in np.diff(edges)]


def epoch_order(parts: Sequence[np.ndarray], shares: Sequence[int] | None, epoch: int, seed: int | None) -> np.ndarray:
    """The rows of one epoch, in order; with no seed, unshuffled.

    With `shares`, each part gives that many rows, going on from where the last epoch stopped and round again.
    """
    if shares is not None:
        parts = [_draw(part, epoch * n, n, seed, i) for i, (part, n) in enumerate(zip(parts, shares, strict=True))]
    rows = np.concatenate(parts)
    if seed is not None:
        return np.random.default_rng([seed, epoch]).permutation(rows)
    if shares is None:
        return rows
    return rows[np.argsort(np.concatenate([(np.arange(n) + 0.5) / n for n in shares]), kind="stable")]


def _draw(rows: np.ndarray, start: int, count: int, seed: int | None, part: int) -> np.ndarray:
    first, offset = divmod(start, len(rows))
    rounds = range(first, (start + count - 1) // len(rows) + 1)
    orders = [rows if seed is None else np.random.default_rng([seed, n, part + 1]).permutation(rows) for n in rounds]
    return np.concatenate(orders)[offset : offset + count]
