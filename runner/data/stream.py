"""Data that is read and tokenized as it is needed, in memory that does not grow with it."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice

import numpy as np

from runner.data.base import Pipeline, PreparedData, is_second_side
from runner.data.encode import Encoded
from runner.data.examples import Example
from runner.data.fit import longest_sequence
from runner.data.records import Place, Tally, counted
from runner.data.sources import Source
from runner.data.split import UNPAIR_BLOCK, held_out_keys, shuffled
from runner.data.store import FORMAT_VERSION, digest, from_bytes, to_bytes
from runner.data.windows import BinPacker
from runner.group import Group

_MAX_HEAD_ROWS = 100_000


class StreamSplit:
    """Prompts are held out from the start of each source, and kept from training wherever they come again."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, data = pipeline, pipeline.data
        self.held: set[int] = set()
        self._head = 0
        if not pipeline.eval_source and data.eval_fraction:
            self._head = min(math.ceil(data.max_eval_rows / data.eval_fraction), _MAX_HEAD_ROWS)
            keys = (example.key for source in pipeline.sources for _, example in self._start(source, Tally()))
            self.held = held_out_keys(np.fromiter(keys, dtype=np.int64), data)

    def _start(self, source: Source, tally: Tally) -> Iterator[tuple[Place, Example]]:
        return islice(source.examples(self._pipeline.encoder.has_template, tally), self._head)

    def held_rows(self, tallies: list[Tally]) -> Iterator[tuple[int, Encoded]]:
        """Each held-out row after its source's index."""
        pipeline = self._pipeline

        def every() -> Iterator[tuple[int, Encoded]]:
            for index, (source, tally) in enumerate(zip(pipeline.sources, tallies, strict=True)):
                # Training reads the same rows, and counts the malformed ones.
                examples: Iterable[tuple[Place, Example]] = (
                    each for each in self._start(source, Tally()) if each[1].key in self.held
                )
                if source is pipeline.eval_source:
                    examples = source.examples(pipeline.encoder.has_template, tally)
                yield from ((index, row) for row in pipeline.encoder.encode(source, examples, tally) if row.group)

        return islice(every(), pipeline.data.max_eval_rows)


class StreamedData(PreparedData):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, data = pipeline, pipeline.data
        split = StreamSplit(pipeline)
        self._held = split.held
        self._eval_tallies = [Tally() for _ in pipeline.sources]
        self._tallies = [Tally() for _ in pipeline.train_sources]
        rows = ((row, pipeline.sources[i], self._eval_tallies[i]) for i, row in split.held_rows(self._eval_tallies))
        self.eval = list(self._groups(rows, sides_apart=True))
        # A source that cannot give a row is refused now, before a model loads.
        for index, source in enumerate(pipeline.train_sources):
            if not any(any(pipeline.fitter.fit(*each)) for each in self._fittable(index, self._tallies[index], None)):
                raise pipeline.no_rows(source.name, source.notes(self._tallies[index]))
        self.longest_sequence = max(
            [data.max_length - pipeline.fitter.reserved_tokens, *map(longest_sequence, self.eval)]
        )
        self.longest_row = 2 * data.max_length - 1 if pipeline.kind == "pairs" else self.longest_sequence
        identities = [source.identity() for source in pipeline.sources]
        self.fingerprint = digest([FORMAT_VERSION, pipeline.settings, identities, pipeline.weights])

    def _fittable(
        self, index: int, tally: Tally, order: list[int] | None, *, with_held: bool = False
    ) -> Iterator[tuple[Encoded, Source, Tally]]:
        source, encoder = self._pipeline.sources[index], self._pipeline.encoder

        def examples() -> Iterator[tuple[Place, Example]]:
            for place, example in source.examples(encoder.has_template, tally, order):
                if with_held or example.key not in self._held:
                    yield place, example
                else:
                    tally.add("Set aside {rows} whose prompt is held out", place)

        return ((row, source, tally) for row in encoder.encode(source, examples(), tally))

    def _groups(self, rows: Iterable[tuple[Encoded, Source, Tally]], *, sides_apart: bool) -> Iterator[Group]:
        pipeline, packer = self._pipeline, BinPacker(self._pipeline.data.max_length)
        later: list[Group] = []
        seen = 0
        for row, source, tally in rows:
            groups = list(pipeline.fitter.fit(row, source, tally))
            for group in groups:
                if pipeline.kind == "text":
                    yield from packer.add(group.completions[0])
                elif sides_apart and is_second_side(row, group):
                    later.append(group)
                else:
                    yield group
            seen += bool(groups)
            if seen % UNPAIR_BLOCK == 0:
                yield from later
                later.clear()
        yield from chain(later, packer.flush())

    def _one_pass(self, index: int, epoch: int) -> Iterator[Group]:
        config, source, tally = self._pipeline.config, self._pipeline.sources[index], Tally()
        if epoch == 0:
            self._tallies[index] = tally
        order = None
        if config.data.shuffle:
            order = np.random.default_rng([config.train.seed, epoch, index, 1]).permutation(len(source.parts)).tolist()
        return self._groups(self._fittable(index, tally, order), sides_apart=not config.data.shuffle)

    def _shuffled(self, groups: Iterator[Group], epoch: int, index: int = 0) -> Iterator[Group]:
        config = self._pipeline.config
        if not config.data.shuffle:
            return groups
        # As bytes, the buffer takes a tenth of the memory.
        rng = np.random.default_rng([config.train.seed, epoch, index, 2])
        return (from_bytes(blob)[0] for blob in shuffled(map(to_bytes, groups), config.data.shuffle_buffer, rng))

    def _mixed(self, weights: list[float]) -> Iterator[Group]:
        """Each source goes round without end, and the one furthest behind its share is next."""

        def endless(index: int) -> Iterator[Group]:
            return chain.from_iterable(self._shuffled(self._one_pass(index, n), n, index) for n in count())

        streams, drawn = [endless(index) for index in range(len(weights))], [0.5] * len(weights)
        while True:
            index = min(range(len(weights)), key=lambda i: drawn[i] / weights[i])
            drawn[index] += 1
            yield next(streams[index])

    def _steps(self) -> Iterator[list[Group]]:
        pipeline = self._pipeline
        for epoch in count():
            passes = [self._one_pass(index, epoch) for index in range(len(pipeline.train_sources))]
            rows = self._mixed(pipeline.weights) if pipeline.weights else self._shuffled(chain(*passes), epoch)
            while step := list(islice(rows, pipeline.config.train.batch_size)):
                yield step

    def batches(self, start_step: int = 0) -> Iterator[list[Group]]:
        return islice(self._steps(), start_step, None)

    def rows(self) -> Iterator[Group]:
        pipeline = self._pipeline
        self._tallies = [Tally() for _ in pipeline.train_sources]
        if not pipeline.eval_source:
            self._eval_tallies = [Tally() for _ in pipeline.sources]
        for index, tally in enumerate(self._tallies):
            yield from self._groups(self._fittable(index, tally, None, with_held=True), sides_apart=False)
        yield from self.eval if pipeline.eval_source else ()

    @property
    def notes(self) -> list[str]:
        pipeline = self._pipeline
        notes = [
            note for each in zip(pipeline.train_sources, self._tallies, strict=True) for note in each[0].notes(each[1])
        ]
        for source, tally in zip(pipeline.sources, self._eval_tallies, strict=True):
            notes += [f"Held out: {note}" for note in source.notes(tally) if note not in notes]
        held = counted(len(self.eval), "bin" if pipeline.kind == "text" else "row")
        notes.append(f"Streaming, with {held} for evaluation; counts cover what the first pass has read so far.")
        if pipeline.data.evaluates and not self.eval:
            notes.append(
                "There is no evaluation: the stream starts with one prompt only, or no held-out row is usable."
            )
        return notes
