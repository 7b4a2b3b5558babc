"""From a config and a tokenizer to a run's rows."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.group import Group
from runner.core.wording import counted
from runner.data.base import Pipeline, PreparedData
from runner.data.cache.dataset import CachedData, Split
from runner.data.encode import Encoded
from runner.data.fit import Fitter
from runner.data.overlong import STREAM_SAMPLE_ROWS, LengthCount, refuse_if_many_are_overlong
from runner.data.records import Tally
from runner.data.sources import Source
from runner.data.streams.dataset import StreamedData, StreamSplit

__all__ = ["PreparedData", "held_out", "prepare", "training_sample"]

SAMPLE_ROWS = 2000

RowReader = Callable[[Pipeline], Iterable[tuple[Source, Encoded]]]

logger = logging.getLogger(__name__)


def prepare(config: RunConfig, tokenizer: Any) -> PreparedData:
    """The first call builds the cache, and later ones map it. A stream is read again by each caller."""
    pipeline = Pipeline(config, tokenizer, config.rl_method.row_kind)
    if not config.data.streaming:
        return CachedData(pipeline)
    if config.data.overlong == "auto" and pipeline.kind != "text":
        _check_stream_lengths(pipeline)
    return StreamedData(pipeline)


def _check_stream_lengths(pipeline: Pipeline) -> None:
    """Refuse streams whose first rows are too often overlong, before a model loads."""
    counts = [LengthCount() for _ in pipeline.sources]
    for source, lengths in zip(pipeline.sources, counts, strict=True):
        size = pipeline.data.max_eval_rows if source is pipeline.eval_source else STREAM_SAMPLE_ROWS
        examples = islice(source.examples(pipeline.encoder.has_template, Tally()), size)
        for row in pipeline.encoder.encode(source, examples, Tally()):
            list(pipeline.fitter.fit(row, source, Tally(), lengths))
    refuse_if_many_are_overlong(pipeline.data, pipeline.fitter.reserved_tokens, pipeline.sources, counts)


def held_out(config: RunConfig, tokenizer: Any) -> list[Group]:
    """The held-out rows in the richest form that the data has, the same for every method.

    Each has its `prompt` and other columns in `extras`. Raw text is cut to `data.max_length`.
    """
    groups, lengths = _in_richest_form(config, tokenizer, _held_rows)
    # Training refuses such a share, but `compare` can be given other rows and no other length.
    if config.data.overlong == "auto" and (dropped := lengths.needed.total()) > lengths.allowed:
        logger.warning(
            "%s of %s are longer than the run's data.max_length=%d, and are left out.",
            f"{dropped:,}",
            counted(lengths.rows, "held-out row"),
            config.data.max_length,
        )
    return groups


def training_sample(config: RunConfig, tokenizer: Any) -> list[Group]:
    """Return up to `SAMPLE_ROWS` training rows, in the form of `held_out`. No seed or method changes which they are."""
    return _in_richest_form(config, tokenizer, _training_rows)[0]


def _in_richest_form(config: RunConfig, tokenizer: Any, read: RowReader) -> tuple[list[Group], LengthCount]:
    try:
        return _groups(Pipeline(config, tokenizer, None), read)
    except Refusal:
        # Answers that only a reward function understands, such as lists, leave the prompts as the richest form.
        if config.rl_method.row_kind != "prompts":
            raise
        return _groups(Pipeline(config, tokenizer, "prompts"), read)


def _groups(pipeline: Pipeline, read: RowReader) -> tuple[list[Group], LengthCount]:
    groups, lengths = [], LengthCount()
    for source, row in read(pipeline):
        cuts = row.form == "text" or pipeline.data.overlong == "truncate"
        data = replace(pipeline.data, overlong="truncate" if cuts else "drop", history="final")
        fitter = Fitter(data, "completions" if row.form == "text" else row.form, 0, pipeline.encoder.bos_id)
        for group in fitter.fit(row, source, Tally(), lengths):
            groups.append(replace(group, extras={**json.loads(row.extras), **group.extras}))
    return groups, lengths


def _held_rows(pipeline: Pipeline) -> Iterator[tuple[Source, Encoded]]:
    sources = pipeline.sources
    if pipeline.data.streaming:
        return ((sources[index], row) for index, row in StreamSplit(pipeline).held_rows([Tally() for _ in sources]))
    split = Split(pipeline, [source.identity() for source in sources])
    return ((sources[index], row) for index, row, _ in split.rows(only_held=True))


def _training_rows(pipeline: Pipeline) -> Iterator[tuple[Source, Encoded]]:
    """Yield the first rows of each stream. Of cached data, yield those whose prompts have the smallest hashes."""
    sources = pipeline.train_sources
    share = max(SAMPLE_ROWS // len(sources), 1)
    if pipeline.data.streaming:
        held = StreamSplit(pipeline).held
        for source in sources:
            examples = source.examples(pipeline.encoder.has_template, Tally())
            trained = ((place, example) for place, example in examples if example.key not in held)
            rows = pipeline.encoder.encode(source, islice(trained, share), Tally())
            yield from ((source, row) for row in rows if row.group)
        return
    split = Split(pipeline, [source.identity() for source in pipeline.sources])
    for source, tokens in zip(sources, split.tokens, strict=False):
        keys = np.setdiff1d(tokens.keys, np.array([*split.held], tokens.keys.dtype))[:share]
        yield from ((source, row) for row in islice(tokens.rows(set(keys.tolist())), share))
