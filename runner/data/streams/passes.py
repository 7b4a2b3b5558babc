"""The stages of a stream, each with a state that can be stored and taken up again.

A `state` is plain data and bytes. It shares nothing that its stage goes on to change, and is cheap enough to take at
every step.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from runner.core.errors import Refusal, RunFailed
from runner.core.group import Group
from runner.core.prompt import Prompt
from runner.data.base import Pipeline, is_second_side
from runner.data.cache.store import from_bytes, to_bytes
from runner.data.chunks import EncodedChunk, decoded, encode_chunk
from runner.data.encode import Encoded
from runner.data.overlong import STREAM_SAMPLE_ROWS, LengthCount, refuse_if_many_are_overlong
from runner.data.records import Tally
from runner.data.sources import Chunk, Source
from runner.data.split import UNPAIR_BLOCK
from runner.data.windows import BinPacker

State = dict[str, Any]


@dataclass(frozen=True)
class Team:
    """The processes that read a stream in step with each other."""

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]


class Grouper:
    """Encoded rows as a method's rows: fitted, and then packed into bins or unpaired in blocks."""

    def __init__(self, pipeline: Pipeline, *, sides_apart: bool) -> None:
        self._pipeline, self._sides_apart = pipeline, sides_apart
        self._packer = BinPacker(pipeline.data.max_length)
        self._second_sides: list[Group] = []
        self._seen = 0
        self.lengths = LengthCount()

    def add(self, row: Encoded, source: Source, tally: Tally) -> Iterator[Group]:
        groups = list(self._pipeline.fitter.fit(row, source, tally, self.lengths))
        for group in groups:
            if self._pipeline.kind == "text":
                yield from self._packer.add(group.completions[0])
            elif self._sides_apart and is_second_side(row, group):
                self._second_sides.append(group)
            else:
                yield group
        self._seen += bool(groups)
        if self._seen % UNPAIR_BLOCK == 0:
            yield from self._take_second_sides()

    def flush(self) -> Iterator[Group]:
        yield from self._take_second_sides()
        yield from self._packer.flush()

    def _take_second_sides(self) -> list[Group]:
        taken, self._second_sides = self._second_sides, []
        return taken

    def state(self) -> State:
        waiting = to_bytes(Group(Prompt([]), self._packer.waiting))
        second_sides = [*map(to_bytes, self._second_sides)]
        return {"windows": waiting, "second_sides": second_sides, "seen": self._seen, "lengths": self.lengths.as_data()}

    def restore(self, state: State) -> None:
        for window in from_bytes(state["windows"])[0].completions:
            self._packer.hold(window)
        self._second_sides, self._seen = [from_bytes(blob)[0] for blob in state["second_sides"]], state["seen"]
        if "lengths" in state:  # a run that was stored with data.overlong=drop may have none
            self.lengths = LengthCount.from_data(state["lengths"])


class Pass:
    """One reading of one source. Each process of the team encodes a part of it, and all get every row."""

    def __init__(self, pipeline: Pipeline, index: int, epoch: int, held: Collection[int], team: Team) -> None:
        self._pipeline, self._source, self._held, self._team = pipeline, pipeline.sources[index], held, team
        self._order = list(range(len(self._source.parts)))
        if pipeline.data.shuffle:
            rng = np.random.default_rng([pipeline.config.train.seed, epoch, index, 1])
            self._order = rng.permutation(len(self._order)).tolist()
        self.tally = Tally()
        self._grouper = Grouper(pipeline, sides_apart=not pipeline.data.shuffle)
        self._ready: deque[bytes] = deque()
        self._chunks: Iterator[Chunk] | None = None
        # The files that are done, the records read of the next, and whether all are.
        self._files, self._records, self._is_over = 0, 0, False
        self._settled: State | None = None  # the part of the state that changes only with a chunk

    def take(self) -> bytes | None:
        while not self._ready and not self._is_over:
            self._read()
        return self._ready.popleft() if self._ready else None

    def _read(self) -> None:
        pipeline, team, self._settled = self._pipeline, self._team, None
        if self._chunks is None:
            has_template, unread = pipeline.encoder.has_template, self._order[self._files :]
            self._chunks = self._source.chunks(has_template, self.tally, unread, self._records)
        chunks: list[Chunk] = []
        own: EncodedChunk | Exception | None = None
        try:
            chunks = list(islice(self._chunks, team.size))
            for chunk in chunks[team.rank :][:1]:
                own = encode_chunk(pipeline.encoder, self._source, chunk, self._held)
        except (Refusal, RunFailed) as error:
            own = error
        for result in filter(None, team.gather(own)):
            if isinstance(result, Exception):
                raise result
            rows, tally = result
            self.tally.update(tally)
            for key, blob in rows:
                groups = self._grouper.add(decoded(key, blob), self._source, self.tally) if blob else ()
                self._ready.extend(map(to_bytes, groups))
        # Fewer rows would give a noisy share, and `prepare` has judged those.
        if (lengths := self._grouper.lengths).rows > STREAM_SAMPLE_ROWS:
            refuse_if_many_are_overlong(pipeline.data, pipeline.fitter.reserved_tokens, [self._source], [lengths])
        if chunks:
            self._files, self._records = self._order.index(chunks[-1].part), chunks[-1].end
        else:
            self._is_over = True
            self._ready.extend(map(to_bytes, self._grouper.flush()))

    def state(self) -> State:
        if self._settled is None:
            position = [self._files, self._records, self._is_over]
            self._settled = {"position": position, "grouper": self._grouper.state(), "tally": self.tally.as_data()}
        return {**self._settled, "ready": list(self._ready)}

    def restore(self, state: State) -> None:
        self._files, self._records, self._is_over = state["position"]
        self._grouper.restore(state["grouper"])
        self.tally.update(Tally(**state["tally"]))
        self._ready = deque(state["ready"])


class Epoch:
    """Passes one after another, shuffled within a buffer of `size` rows if there is an `rng`."""

    def __init__(self, number: int, passes: Sequence[Pass], size: int, rng: np.random.Generator | None) -> None:
        self.number, self.passes, self._size, self._rng = number, passes, size, rng
        self._buffer: list[bytes] = []
        self._is_draining = False

    def take(self) -> bytes | None:
        if self._rng is None:
            return self._next()
        while not self._is_draining:
            if (item := self._next()) is None:
                self._buffer = [self._buffer[index] for index in self._rng.permutation(len(self._buffer))[::-1]]
                self._is_draining = True
            elif len(self._buffer) < self._size:
                self._buffer.append(item)
            else:
                index = self._rng.integers(self._size)
                item, self._buffer[index] = self._buffer[index], item
                return item
        return self._buffer.pop() if self._buffer else None

    def _next(self) -> bytes | None:
        return next((item for each in self.passes if (item := each.take()) is not None), None)

    def state(self) -> State:
        return {
            "number": self.number,
            "passes": [each.state() for each in self.passes],
            "buffer": list(self._buffer),
            "is_draining": self._is_draining,
            "rng": self._rng and self._rng.bit_generator.state,
        }

    def restore(self, state: State) -> None:
        for each, own in zip(self.passes, state["passes"], strict=True):
            each.restore(own)
        self._buffer, self._is_draining = list(state["buffer"]), state["is_draining"]
        if self._rng is not None:
            self._rng.bit_generator.state = state["rng"]
