"""From a config and a tokenizer to a run's rows."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from runner.config.schema import RunConfig
from runner.core.errors import Refusal
from runner.core.group import Group
from runner.data.base import Pipeline, PreparedData
from runner.data.cached import CachedData, Split
from runner.data.encode import Encoded
from runner.data.fit import Fitter
from runner.data.records import Tally
from runner.data.sources import Source
from runner.data.stream import StreamedData, StreamSplit

__all__ = ["PreparedData", "held_out", "prepare"]


def prepare(config: RunConfig, tokenizer: Any) -> PreparedData:
    """The first call builds the cache, and later ones map it. A stream is read again by each caller."""
    pipeline = Pipeline(config, tokenizer, config.rl_method.row_kind)
    return StreamedData(pipeline) if config.data.streaming else CachedData(pipeline)


def held_out(config: RunConfig, tokenizer: Any) -> list[Group]:
    """The held-out rows in the richest form that the data has, the same for every method.

    Each has its `prompt` and other columns in `extras`. Raw text is cut to `data.max_length`.
    """
    try:
        return _held_out(Pipeline(config, tokenizer, None))
    except Refusal:
        # Answers that only a reward function understands, such as lists, leave the prompts as the richest form.
        if config.rl_method.row_kind != "prompts":
            raise
        return _held_out(Pipeline(config, tokenizer, "prompts"))


def _held_out(pipeline: Pipeline) -> list[Group]:
    groups = []
    for source, row in _held_rows(pipeline):
        cuts = row.form == "text" or pipeline.data.overlong == "truncate"
        data = replace(pipeline.data, overlong="truncate" if cuts else "drop")
        fitter = Fitter(data, "completions" if row.form == "text" else row.form, 0, pipeline.encoder.bos_id)
        for group in fitter.fit(row, source, Tally()):
            groups.append(replace(group, extras={**json.loads(row.extras), **group.extras}))
    return groups


def _held_rows(pipeline: Pipeline) -> Iterator[tuple[Source, Encoded]]:
    sources = pipeline.sources
    if pipeline.data.streaming:
        return ((sources[index], row) for index, row in StreamSplit(pipeline).held_rows([Tally() for _ in sources]))
    split = Split(pipeline, [source.identity() for source in sources])
    return ((sources[index], row) for index, row, _ in split.rows(only_held=True))
