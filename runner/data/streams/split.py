"""Decides which prompts of a stream are held out, from its first rows."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from runner.data.encode import Encoded
from runner.data.layouts.examples import Example
from runner.data.pipeline import Pipeline
from runner.data.records import Place, Tally
from runner.data.sources import Source
from runner.data.split import Split, held_out_keys

_MAX_HEAD_ROWS = 100_000


class StreamSplit(Split):
    """Holds out prompts from the first rows of each source. Later rows with those prompts are not trained on."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.tallies = {source: Tally() for source in pipeline.sources}  # of the held-out rows that have been read
        self.held_keys = set()
        self._head_rows = 0

        spec = pipeline.spec.split
        if pipeline.eval_source is None and spec.eval_fraction:
            self._head_rows = min(math.ceil(spec.max_eval_rows / spec.eval_fraction), _MAX_HEAD_ROWS)
            keys: list[int] = []
            for source in pipeline.sources:
                keys += [example.key for _, example in self._first_examples(source)]
            self.held_keys = held_out_keys(np.array(keys, dtype=np.int64), spec)

    def held_rows(self) -> Iterator[tuple[Source, Encoded]]:
        """Yield (source, row) for each usable held-out row, up to `max_eval_rows`."""
        return islice(self._all_held_rows(), self._pipeline.spec.split.max_eval_rows)

    def training_sample(self, rows_per_source: int) -> Iterator[tuple[Source, Encoded]]:
        """Yield (source, row) for the usable ones among each source's first `rows_per_source` training rows."""
        for source in self._pipeline.train_sources:
            examples = self._pipeline.examples(source, Tally())
            trained = ((place, example) for place, example in examples if example.key not in self.held_keys)
            yield from self._usable_rows(source, islice(trained, rows_per_source), Tally())

    def _first_examples(self, source: Source) -> Iterator[tuple[Place, Example]]:
        """Return a source's first examples, from which the held-out prompts are chosen.

        Nothing is tallied, because training reads the same rows and counts the malformed ones.
        """
        return islice(self._pipeline.examples(source, Tally()), self._head_rows)

    def _all_held_rows(self) -> Iterator[tuple[Source, Encoded]]:
        """Yield (source, row) for each usable held-out row, however many there are."""
        for source, tally in self.tallies.items():
            if source is self._pipeline.eval_source:
                examples = self._pipeline.examples(source, tally)
            else:
                examples = (
                    (place, example) for place, example in self._first_examples(source) if example.key in self.held_keys
                )
            yield from self._usable_rows(source, examples, tally)

    def _usable_rows(
        self, source: Source, examples: Iterable[tuple[Place, Example]], tally: Tally
    ) -> Iterator[tuple[Source, Encoded]]:
        """Tokenize the examples, and yield (source, row) for each that is not dropped."""
        for row in self._pipeline.encoder.encode(source, examples, tally):
            if row.group is not None:
                yield source, row
