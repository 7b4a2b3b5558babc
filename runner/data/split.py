"""Decides which prompts are held out for evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from runner.data.encode import Encoded
from runner.data.sources import Source
from runner.specs.data import SplitSpec


class Split(ABC):
    """The encoded rows of a run's sources, divided into those that are held out and those that are trained on."""

    held_keys: set[int]  # of the training sources' prompts that are held out

    @abstractmethod
    def held_rows(self) -> Iterator[tuple[Source, Encoded]]:
        """Yield (source, row) for each usable held-out row, up to `max_eval_rows`."""

    @abstractmethod
    def training_sample(self, rows_per_source: int) -> Iterator[tuple[Source, Encoded]]:
        """Yield (source, row) for up to `rows_per_source` training rows of each source, whatever the seed or method."""


def held_out_keys(keys: np.ndarray, spec: SplitSpec) -> set[int]:
    """Return the keys of the prompts to hold out: the smallest, so no seed, method, tokenizer or row order matters.

    `keys` has one entry for each row. One prompt at least is held out, and one at least is not.
    """
    if not spec.eval_fraction:
        return set()
    distinct, rows_per_key = np.unique(keys, return_counts=True)
    within_fraction = round(len(distinct) * spec.eval_fraction)
    within_row_limit = int(np.searchsorted(np.cumsum(rows_per_key), spec.max_eval_rows, side="right"))
    wanted = max(min(within_fraction, within_row_limit), 1)
    return set(distinct[:-1][:wanted].tolist())
