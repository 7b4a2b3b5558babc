"""Data that is read and tokenized as it is needed, in memory that does not grow with it."""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from runner.core.group import Group
from runner.core.hashing import digest
from runner.core.wording import counted
from runner.data.base import Pipeline, PreparedData
from runner.data.cache.store import from_bytes
from runner.data.chunks import decoded, encode_chunk
from runner.data.encode import Encoded
from runner.data.fit import longest_sequence
from runner.data.layouts.examples import Example
from runner.data.records import Place, Tally
from runner.data.sources import Source
from runner.data.split import held_out_keys
from runner.data.streams.contents import content_marks
from runner.data.streams.passes import Epoch, Grouper, Pass, State, Team
from runner.data.streams.position import read_position, write_position

_MAX_HEAD_ROWS = 100_000
# How many batches an engine may have drawn beyond the step that it saves.
_LOOKAHEAD = 3
# Run folders store the fingerprint, so raising this stops every streamed run from resuming.
_FINGERPRINT_VERSION = 2

logger = logging.getLogger(__name__)


class StreamSplit:
    """Holds out prompts from the start of each source, and keeps them from training wherever they come again."""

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
    """A run's rows, read from their sources anew in each epoch."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, data = pipeline, pipeline.data
        split = StreamSplit(pipeline)
        self._held, self._team = split.held, Team()
        self._stored: State | None = None
        self._recent: deque[State] = deque(maxlen=_LOOKAHEAD + 1)
        self._eval_tallies = [Tally() for _ in pipeline.sources]
        self._tallies = [Tally() for _ in pipeline.train_sources]
        rows = ((row, pipeline.sources[i], self._eval_tallies[i]) for i, row in split.held_rows(self._eval_tallies))
        self.eval = list(self._groups(rows, sides_apart=True))
        # A source that cannot give a row is refused now, before a model loads.
        for index, source in enumerate(pipeline.train_sources):
            if not any(
                any(pipeline.fitter.fit(*each)) for each in self._fittable(index, self._tallies[index], self._held)
            ):
                raise pipeline.no_rows(source.name, source.notes(self._tallies[index]))
        self.longest_sequence = max(
            [data.max_length - pipeline.fitter.reserved_tokens, *map(longest_sequence, self.eval)]
        )
        is_tree = pipeline.kind == "pairs" or data.history == "per_turn"
        self.longest_row = 2 * data.max_length - 1 if is_tree else self.longest_sequence
        self.fingerprint = self._fingerprint(is_lasting=True)

    def _fingerprint(self, *, is_lasting: bool) -> str:
        pipeline = self._pipeline
        identities = [source.identity(is_lasting=is_lasting) for source in pipeline.sources]
        return digest([_FINGERPRINT_VERSION, pipeline.settings, identities, pipeline.weights])

    def has_fingerprint(self, stored: object) -> bool:
        """Earlier releases stored one that depends on a URL's credentials and on the revision's name."""
        return stored == self.fingerprint or stored == self._fingerprint(is_lasting=False)

    @cached_property
    def stream_marks(self) -> dict[str, str]:
        return content_marks(self._pipeline.sources)

    def _fittable(self, index: int, tally: Tally, held: Collection[int]) -> Iterator[tuple[Encoded, Source, Tally]]:
        source, encoder = self._pipeline.sources[index], self._pipeline.encoder
        for chunk in source.chunks(encoder.has_template, tally):
            rows, own = encode_chunk(encoder, source, chunk, held)
            tally.update(own)
            yield from ((decoded(key, blob), source, tally) for key, blob in rows if blob)

    def _groups(self, rows: Iterable[tuple[Encoded, Source, Tally]], *, sides_apart: bool) -> Iterator[Group]:
        grouper = Grouper(self._pipeline, sides_apart=sides_apart)
        for each in rows:
            yield from grouper.add(*each)
        yield from grouper.flush()

    def _epoch(self, lane: int, number: int) -> Epoch:
        """Sources with weights each go round in a lane of their own. Otherwise one lane has them all."""
        pipeline, data = self._pipeline, self._pipeline.data
        indices = [lane] if pipeline.weights else list(range(len(pipeline.train_sources)))
        passes = [Pass(pipeline, index, number, self._held, self._team) for index in indices]
        for index, each in zip(indices, passes if number == 0 else (), strict=False):
            self._tallies[index] = each.tally
        rng = np.random.default_rng([pipeline.config.train.seed, number, lane, 2]) if data.shuffle else None
        return Epoch(number, passes, data.shuffle_buffer, rng)

    def _step(self, epochs: list[Epoch], drawn: list[float]) -> list[bytes]:
        """With weights, the source furthest behind its share is next. Without, an epoch's last step may be short."""
        weights, rows = self._pipeline.weights or [1.0], list[bytes]()
        while len(rows) < self._pipeline.config.train.batch_size:
            lane = min(range(len(weights)), key=lambda i: drawn[i] / weights[i])
            if (row := epochs[lane].take()) is not None:
                rows.append(row)
                drawn[lane] += 1
                continue
            epochs[lane] = self._epoch(lane, epochs[lane].number + 1)
            if rows and not self._pipeline.weights:
                break
        return rows

    def batches(self, start_step: int = 0) -> Iterator[list[Group]]:
        lanes = range(len(self._pipeline.weights or [1]))
        if (stored := self._stored) and stored["batches"] <= start_step:
            done, drawn = stored["batches"], list(stored["drawn"])
            epochs = [self._epoch(lane, stored["epochs"][lane]["number"]) for lane in lanes]
            for epoch, state in zip(epochs, stored["epochs"], strict=True):
                epoch.restore(state)
        else:
            done, drawn, epochs = 0, [0.5 for _ in lanes], [self._epoch(lane, 0) for lane in lanes]
        for number in count(done + 1):
            rows = self._step(epochs, drawn)
            if number >= start_step:
                self._recent.append({"batches": number, "drawn": [*drawn], "epochs": [e.state() for e in epochs]})
            if number > start_step:
                yield [from_bytes(row)[0] for row in rows]

    def share_reading(self, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> None:
        self._team = Team(rank, size, gather)

    def save_position(self, batches: int, folder: Path) -> None:
        # A copy, as another thread may be drawing the next batch.
        known = [*self._recent.copy(), *([self._stored] if self._stored else [])]
        if state := next((state for state in known if state["batches"] == batches), None):
            write_position(folder, self._order, state)

    def load_position(self, folder: Path) -> None:
        self._stored = read_position(folder, self._order)
        if self._stored is None:
            logger.info("The checkpoint has no position in the stream, which is read again up to its step.")

    @property
    def _order(self) -> list[object]:
        train, data = self._pipeline.config.train, self._pipeline.data
        return [self.fingerprint, train.seed, train.batch_size, data.shuffle, data.shuffle_buffer]

    def rows(self) -> Iterator[Group]:
        pipeline = self._pipeline
        self._tallies = [Tally() for _ in pipeline.train_sources]
        if not pipeline.eval_source:
            self._eval_tallies = [Tally() for _ in pipeline.sources]
        for index, tally in enumerate(self._tallies):
            yield from self._groups(self._fittable(index, tally, ()), sides_apart=False)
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
