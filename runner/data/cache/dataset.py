"""Data that is tokenized once, in two cache entries: the tokens of a source, and from them the rows of a method."""

import logging
import time
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from runner.core.group import Group
from runner.core.hashing import digest, file_digest
from runner.core.wording import counted
from runner.data.base import Pipeline, PreparedData, is_second_side
from runner.data.cache.store import Groups, RowFile, RowWriter, cached, to_bytes
from runner.data.chunks import decoded, encode_chunk, on_every_core
from runner.data.encode import Encoded
from runner.data.fit import longest_sequence
from runner.data.overlong import LengthCount, refuse_if_many_are_overlong
from runner.data.records import Tally
from runner.data.sources import Source
from runner.data.split import UNPAIR_BLOCK, epoch_order, held_out_keys, quotas
from runner.data.windows import BinPacker

# The numbers kept beside each of a method's rows. RANK is its turn when nothing is shuffled.
SOURCE, IS_HELD, RANK, TOKENS, SEQUENCE, LABEL = range(6)
_PROGRESS_SECONDS = 15

logger = logging.getLogger(__name__)


class Tokens:
    """A source's rows in their richest form, which every method but those that sample reads from one entry."""

    def __init__(self, pipeline: Pipeline, source: Source, identity: list[object]) -> None:
        self._pipeline, self._source = pipeline, source
        folder, summary = cached(
            pipeline.config.cache_path, "tokens", [pipeline.tokenizer_identity, identity], self._build
        )
        self.tally = Tally(**summary)
        self._file = RowFile(folder, 1)
        self.keys = self._file.numbers[:, 0]

    def _build(self, folder: Path) -> dict[str, Any]:
        encoder, tally, reported = self._pipeline.encoder, Tally(), time.monotonic()
        chunks, done = self._source.chunks(encoder.has_template, tally), 0
        with RowWriter(folder, 1) as writer:
            for rows, own in on_every_core(partial(encode_chunk, encoder, self._source), chunks):
                tally.update(own)
                for key, blob in rows:
                    writer.add(blob, key)
                done += len(rows)
                if time.monotonic() > reported + _PROGRESS_SECONDS:
                    logger.info("Tokenized %s of %s", counted(done, "row"), self._source.name)
                    reported = time.monotonic()
        return tally.as_data()

    def rows(self, only: set[int] | None = None) -> Iterator[Encoded]:
        """The usable rows, or those among them that have one of the keys in `only`."""
        for index in range(len(self.keys)) if only is None else np.flatnonzero(np.isin(self.keys, [*only])).tolist():
            if blob := self._file.blob(index):
                yield decoded(int(self.keys[index]), blob)


class Split:
    """Every source's tokens, and the prompts that are held out of them."""

    def __init__(self, pipeline: Pipeline, identities: list[list[object]]) -> None:
        self._pipeline = pipeline
        self.tokens = [Tokens(pipeline, *each) for each in zip(pipeline.sources, identities, strict=True)]
        self.train_keys = np.concatenate([each.keys for each in self.tokens[: len(pipeline.train_sources)]])
        self.held = set() if pipeline.eval_source else held_out_keys(self.train_keys, pipeline.data)

    def rows(self, *, only_held: bool = False) -> Iterator[tuple[int, Encoded, bool]]:
        """Each row after its source's index, with whether it is held out."""
        room = self._pipeline.data.max_eval_rows
        for index, (source, tokens) in enumerate(zip(self._pipeline.sources, self.tokens, strict=True)):
            is_eval = source is self._pipeline.eval_source
            for row in tokens.rows(self.held if only_held and not is_eval else None):
                is_held = is_eval or row.key in self.held
                room -= is_held
                if is_held and room < 0:
                    tokens.tally.add("Left out {rows} of the held-out data, beyond data.max_eval_rows", row.place)
                else:
                    yield index, row, is_held


class CachedData(PreparedData):
    """A run's rows, read from the cache in any order."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, config = pipeline, pipeline.config
        self._identities = [source.identity() for source in pipeline.sources]
        folder, self._summary = cached(config.cache_path, "rows", [pipeline.settings, self._identities], self._build)
        lengths = [*map(LengthCount.from_data, self._summary["lengths"])]
        refuse_if_many_are_overlong(pipeline.data, pipeline.fitter.reserved_tokens, pipeline.sources, lengths)
        self._file = RowFile(folder, 6)
        numbers = self._file.numbers
        order = np.lexsort((numbers[:, RANK], numbers[:, SOURCE]))
        is_held = numbers[order, IS_HELD] == 1
        self.eval = Groups(self._file, order[is_held])
        train = order[~is_held]
        self._parts = [train[numbers[train, SOURCE] == index] for index in range(len(pipeline.train_sources))]
        self._shares = quotas(pipeline.weights, len(train)) if pipeline.weights else None
        for source, part, tally in zip(pipeline.train_sources, self._parts, self._summary["tallies"], strict=False):
            if not len(part):
                held = ["Its other rows are held out; data.eval_fraction=0 trains on them."] if len(self.eval) else []
                raise pipeline.no_rows(source.name, source.notes(Tally(**tally)) + held)

        epoch = epoch_order(self._parts, self._shares, 0, None)
        self.train_rows: int = len(epoch)
        self.steps_per_epoch: int = -(-len(epoch) // config.train.batch_size)
        self.train_tokens: int = int(numbers[epoch, TOKENS].sum())
        self.longest_row, self.longest_sequence = int(numbers[:, TOKENS].max()), int(numbers[:, SEQUENCE].max())
        if pipeline.kind == "labels":
            desirable = int(numbers[epoch, LABEL].sum())
            self.label_counts = (desirable, len(epoch) - desirable)
        self.fingerprint = digest([self._summary["content"], self._shares])

    def _build(self, folder: Path) -> dict[str, Any]:
        pipeline = self._pipeline
        for source in pipeline.sources:
            source.check_layouts()
        split = Split(pipeline, self._identities)
        packers: dict[tuple[int, bool], BinPacker] = {}
        seen = [[0, 0] for _ in pipeline.sources]
        lengths = [LengthCount() for _ in pipeline.sources]
        with RowWriter(folder, 6) as writer:

            def write(group: Group, index: int, is_held: bool, rank: int = 0) -> None:
                label = bool(group.completions and group.completions[0].label)
                # A pair's count is a bound, as the fingerprints of stored runs hold it.
                tokens = group.stored_tokens if pipeline.kind == "pairs" else group.tokens
                writer.add(to_bytes(group), index, is_held, rank, tokens, longest_sequence(group), label)

            for index, row, is_held in split.rows():
                source, tally = pipeline.sources[index], split.tokens[index].tally
                groups = list(pipeline.fitter.fit(row, source, tally, lengths[index]))
                for group in groups:
                    if pipeline.kind != "text":
                        rank = seen[index][is_held] // UNPAIR_BLOCK * 2 + is_second_side(row, group)
                        write(group, index, is_held, rank)
                        continue
                    if (index, is_held) not in packers:
                        packers[index, is_held] = BinPacker(pipeline.data.max_length)
                    for full in packers[index, is_held].add(group.completions[0]):
                        write(full, index, is_held)
                seen[index][is_held] += bool(groups)
            for (index, is_held), packer in packers.items():
                for last in packer.flush():
                    write(last, index, is_held)
        leaked = int(np.isin(split.tokens[-1].keys, split.train_keys).sum()) if pipeline.eval_source else 0
        return {
            "tallies": [tokens.tally.as_data() for tokens in split.tokens],
            "lengths": [each.as_data() for each in lengths],
            "read": sum(len(tokens.keys) for tokens in split.tokens),
            "leaked": leaked,
            "one_prompt": not pipeline.eval_source and not split.held,
            "content": [file_digest(folder / name) for name in ("rows.bin", "index.bin")],
        }

    def batches(self, start_step: int = 0) -> Iterator[list[Group]]:
        config = self._pipeline.config
        size, seed = config.train.batch_size, config.train.seed if config.data.shuffle else None
        first_epoch, skipped = divmod(start_step, self.steps_per_epoch)
        for epoch in count(first_epoch):
            rows = Groups(self._file, epoch_order(self._parts, self._shares, epoch, seed))
            for start in range(skipped * size if epoch == first_epoch else 0, len(rows), size):
                yield rows[start : start + size]

    def rows(self) -> Iterator[Group]:
        return iter(Groups(self._file, np.arange(len(self._file))))

    @cached_property
    def notes(self) -> list[str]:
        pipeline, summary = self._pipeline, self._summary
        tallies = zip(pipeline.sources, summary["tallies"], strict=True)
        notes = [note for source, tally in tallies for note in source.notes(Tally(**tally))]
        kept, noun = sum(map(len, self._parts)), "bin" if pipeline.kind == "text" else "row"
        notes.append(f"Kept {counted(kept, noun)} for training and {len(self.eval):,} for evaluation.")
        if pipeline.kind == "text":
            notes.append(
                f"The training bins are {self.train_tokens / self.train_rows / pipeline.data.max_length:.1%} full."
            )
        for source, part, share in zip(pipeline.train_sources, self._parts, self._shares or (), strict=False):
            notes.append(f"An epoch draws {counted(share, noun)} from the {len(part):,} of {source.name}.")
        if summary["leaked"]:
            notes.append(f"The prompt of {counted(summary['leaked'], 'evaluation row')} is also in the training data.")
        if pipeline.data.evaluates and not self.eval:
            cause = "the data has only one prompt" if summary["one_prompt"] else "no held-out row is usable"
            notes.append(f"There is no evaluation: {cause}.")
        return notes
