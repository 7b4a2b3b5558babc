"""Tokenizes each source once, into a cache entry that every method reads, and splits those rows."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from runner.core.errors import counted
from runner.data.audit.evidence import AUDIT_EVIDENCE
from runner.data.cache.store import RowFile, RowWriter, load_or_build_entry
from runner.data.cache.workers import map_in_workers
from runner.data.encode import Encoded
from runner.data.evidence import Evidence, EvidenceKind
from runner.data.layouts.examples import Example
from runner.data.pipeline import Pipeline
from runner.data.records import Place, Tally
from runner.data.serialization import encoded_from_bytes, encoded_to_bytes
from runner.data.sources import Chunk, Source
from runner.data.split import Split, held_out_keys

_PROGRESS_SECONDS = 15

# What is taken from each example while it is tokenized, so that no file has to be read again.
_EVIDENCE_KINDS: list[EvidenceKind] = [AUDIT_EVIDENCE]

# A row's key, its place, its serialized tokens, and its evidence of each kind.
_StoredRow = tuple[int, Place, bytes, list[Evidence]]

logger = logging.getLogger(__name__)


class CachedTokens:
    """One source's tokenized rows, in a cache entry that is shared by all methods that do not sample."""

    def __init__(self, pipeline: Pipeline, source: Source, identity: list[object]) -> None:
        self._pipeline = pipeline
        self.source = source
        key = [pipeline.tokenizer_identity, identity, [kind.folder_name for kind in _EVIDENCE_KINDS]]
        folder, summary = load_or_build_entry(pipeline.spec.cache_dir, "tokens", key, self._build)
        self.tally = Tally(**summary)
        self._file = RowFile(folder, 3)
        self._evidence = {kind: RowFile(folder / kind.folder_name, kind.width) for kind in _EVIDENCE_KINDS}
        # These have an entry for each row, also for those that are not used.
        self.keys = self._file.numbers[:, 0]
        self.places = self._file.numbers[:, 1:]

    def evidence(self, kind: EvidenceKind) -> RowFile:
        """Return what `kind.describe` gave for each row, in the order of `keys`."""
        return self._evidence[kind]

    def rows(self, only_keys: set[int] | None = None) -> Iterator[Encoded]:
        """Yield the usable rows, or those among them that have one of `only_keys`."""
        indices: Iterable[int] = range(len(self.keys))
        if only_keys is not None:
            indices = np.flatnonzero(np.isin(self.keys, list(only_keys))).tolist()
        for index in indices:
            blob = self._file.blob(index)
            if blob:
                yield encoded_from_bytes(int(self.keys[index]), blob)

    def _build(self, folder: Path) -> dict[str, Any]:
        """Tokenize the source into this folder, and return its tally."""
        tally = Tally()
        done = 0
        last_report = time.monotonic()
        with ExitStack() as files:
            writer = files.enter_context(RowWriter(folder, 3))
            evidence_writers = [
                files.enter_context(RowWriter(folder / kind.folder_name, kind.width)) for kind in _EVIDENCE_KINDS
            ]
            for rows, chunk_tally in map_in_workers(self._encode_chunk, self._pipeline.chunks(self.source, tally)):
                tally.update(chunk_tally)
                for key, place, blob, evidence in rows:
                    writer.add(blob, key, *place)
                    for evidence_writer, (text, numbers) in zip(evidence_writers, evidence, strict=True):
                        evidence_writer.add(text, *numbers)
                done += len(rows)
                if time.monotonic() > last_report + _PROGRESS_SECONDS:
                    logger.info("Tokenized %s of %s", counted(done, "row"), self.source.name)
                    last_report = time.monotonic()
        return tally.as_data()

    def _encode_chunk(self, chunk: Chunk) -> tuple[list[_StoredRow], Tally]:
        """Tokenize, describe and serialize a chunk. Return what is stored of each row, and the chunk's tally.

        Serializing here leaves the parent process only the writing.
        """
        tally = Tally()
        evidence = []

        def described_examples() -> Iterator[tuple[Place, Example]]:
            """Yield the chunk's examples, and collect their evidence on the way."""
            for place, example in self.source.parse_chunk(chunk, tally):
                evidence.append([kind.describe(example) for kind in _EVIDENCE_KINDS])
                yield place, example

        rows = list(self._pipeline.encoder.encode(self.source, described_examples(), tally))
        stored = [(row.key, row.place, encoded_to_bytes(row), found) for row, found in zip(rows, evidence, strict=True)]
        return stored, tally


class CachedSplit(Split):
    """Holds out prompts from among all the rows of the training sources."""

    def __init__(self, pipeline: Pipeline, identities: list[list[object]]) -> None:
        """Tokenize each source that is not cached yet, and choose the prompts to hold out.

        `identities` are the pipeline's `source_identities`, passed in because they cost a reading of every file.
        """
        self._pipeline = pipeline
        self.tokens = [
            CachedTokens(pipeline, source, identity)
            for source, identity in zip(pipeline.sources, identities, strict=True)
        ]
        self._train_tokens = self.tokens[: len(pipeline.train_sources)]
        self._train_keys = np.concatenate([tokens.keys for tokens in self._train_tokens])
        self.held_keys = set()
        if pipeline.eval_source is None:
            self.held_keys = held_out_keys(self._train_keys, pipeline.spec.split)

    def rows(self, *, only_held: bool = False) -> Iterator[tuple[int, Encoded, bool]]:
        """Yield (source index, row, is held out) for each usable row, without held-out rows over `max_eval_rows`."""
        held_count = 0
        for index, tokens in enumerate(self.tokens):
            is_eval_source = tokens.source is self._pipeline.eval_source
            only_keys = None
            if only_held and not is_eval_source:
                only_keys = self.held_keys
            for row in tokens.rows(only_keys):
                is_held = is_eval_source or row.key in self.held_keys
                held_count += is_held
                if is_held and held_count > self._pipeline.spec.split.max_eval_rows:
                    tokens.tally.add("Left out {rows} of the held-out data, beyond data.max_eval_rows", row.place)
                else:
                    yield index, row, is_held

    def held_rows(self) -> Iterator[tuple[Source, Encoded]]:
        """Yield (source, row) for each usable held-out row, up to `max_eval_rows`."""
        for index, row, _ in self.rows(only_held=True):
            yield self.tokens[index].source, row

    def training_sample(self, rows_per_source: int) -> Iterator[tuple[Source, Encoded]]:
        """Yield (source, row) for up to `rows_per_source` training rows of each source, chosen by smallest key."""
        for tokens in self._train_tokens:
            trained_keys = np.setdiff1d(tokens.keys, np.array(list(self.held_keys), tokens.keys.dtype))
            smallest = set(trained_keys[:rows_per_source].tolist())
            for row in islice(tokens.rows(smallest), rows_per_source):
                yield tokens.source, row

    def count_leaked_rows(self) -> int:
        """Return how many rows of the evaluation source have a prompt that is also in the training data."""
        if self._pipeline.eval_source is None:
            return 0
        return int(np.isin(self.tokens[-1].keys, self._train_keys).sum())
