"""Encoding a source a chunk at a time, so that several processes can share the work."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice

from runner.core.errors import Refusal, RunFailed
from runner.core.group import Completion
from runner.core.machine import usable_cpus
from runner.data.cache.store import from_bytes, to_bytes
from runner.data.encode import Encoded, Encoder
from runner.data.layouts.examples import Example
from runner.data.records import Place, Tally
from runner.data.sources import Chunk, Source
from runner.data.trees import OwnTurn

# Each row's key and bytes, which are empty if the row is not used, and what there is to tell about the rows.
EncodedChunk = tuple[list[tuple[int, bytes]], Tally]

# One process reads the file, and cannot keep more than these busy.
_MAX_WORKERS = 16
# Less data is done before processes would have started.
_CHUNKS_ALONE = 4

_work: Callable[[Chunk], EncodedChunk]


def encode_chunk(encoder: Encoder, source: Source, chunk: Chunk, held: Collection[int] = ()) -> EncodedChunk:
    """Without the rows whose key is in `held`."""
    tally = Tally()

    def examples() -> Iterator[tuple[Place, Example]]:
        for place, example in source.parsed(chunk, tally):
            if example.key in held:
                tally.add("Set aside {rows} whose prompt is held out", place)
            else:
                yield place, example

    rows = encoder.encode(source, examples(), tally)
    return [(row.key, _blob(row)) for row in rows], tally


def _blob(row: Encoded) -> bytes:
    """Each of the turns is stored as two more completions: what its prompt adds, and its answer."""
    if row.group is None:
        return b""
    own = [part for turn in row.turns for part in (Completion(turn.added), turn.answer)]
    note = [row.place, row.form, row.leads, [turn.kept for turn in row.turns], row.loses]
    return to_bytes(replace(row.group, completions=row.group.completions + own) if own else row.group, note, row.extras)


def decoded(key: int, blob: bytes) -> Encoded:
    group, (place, form, leads, kept, loses), extras = from_bytes(blob)
    count = len(group.completions) - 2 * len(kept)
    own = group.completions[count:]
    del group.completions[count:]
    turns = [OwnTurn(each, added.ids, answer) for each, added, answer in zip(kept, own[::2], own[1::2], strict=True)]
    return Encoded(tuple(place), key, form, group, leads, extras, turns, loses)


def on_every_core(work: Callable[[Chunk], EncodedChunk], chunks: Iterable[Chunk]) -> Iterator[EncodedChunk]:
    """`work` on each chunk, in order."""
    rest, workers = iter(chunks), min(usable_cpus(), _MAX_WORKERS)
    yield from map(work, islice(rest, _CHUNKS_ALONE))
    # A fork has the tokenizer loaded already. It is safe on Linux only.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if workers == 1 or not can_fork or (first := next(rest, None)) is None:
        yield from map(work, rest)
        return
    with _pool(work, workers) as pool:
        waiting: deque[Future[EncodedChunk]] = deque()
        unread = chain([first], rest)
        while True:
            try:
                waiting.extend(pool.submit(_run, chunk) for chunk in islice(unread, 2 * workers - len(waiting)))
            except Refusal:
                for earlier in waiting:  # a fault further up in the file is the one to report
                    earlier.result()
                raise
            if not waiting:
                return
            yield waiting.popleft().result()


@contextmanager
def _pool(work: Callable[[Chunk], EncodedChunk], workers: int) -> Iterator[ProcessPoolExecutor]:
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads do not survive a fork
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (work,))
    try:
        yield pool
    except BrokenProcessPool:
        raise RunFailed("A process that was tokenizing the data was killed, perhaps for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)
        del os.environ["TOKENIZERS_PARALLELISM"]
        os.environ.update({} if before is None else {"TOKENIZERS_PARALLELISM": before})


def _start(work: Callable[[Chunk], EncodedChunk]) -> None:
    global _work
    _work = work
    # Rows make many short-lived objects and no cycles. Walking the parent's objects would also copy their pages.
    gc.freeze()
    gc.set_threshold(100_000)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would keep the cache entry's lock."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(chunk: Chunk) -> EncodedChunk:
    return _work(chunk)
