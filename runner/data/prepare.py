"""Prepares a run's data for training, and reads its held-out rows and a sample of its training rows for evaluation."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from runner.core.errors import Refusal, counted
from runner.core.group import Group, RowKind
from runner.data.base import PreparedData
from runner.data.cache.dataset import CachedData
from runner.data.cache.surveys import cached_survey
from runner.data.cache.tokens import CachedSplit
from runner.data.encode import Encoded
from runner.data.fitting import Fitter
from runner.data.lists.fitting import ListFitter
from runner.data.lists.gathering import gather
from runner.data.overlong import LengthCount
from runner.data.pipeline import Pipeline
from runner.data.records import Tally
from runner.data.sources import Source
from runner.data.split import Split
from runner.data.streams.dataset import StreamedData
from runner.data.streams.split import StreamSplit
from runner.specs.data import DataSpec

SAMPLE_ROWS = 2000

RowChooser = Callable[[Split], Iterable[tuple[Source, Encoded]]]

logger = logging.getLogger(__name__)


def prepare(spec: DataSpec, tokenizer: Any) -> PreparedData:
    """Return the run's rows. The first call builds the cache and later ones map it, but a stream is read anew."""
    pipeline = Pipeline(spec, tokenizer, spec.row_kind)
    if spec.streaming:
        return StreamedData(pipeline)
    return CachedData(pipeline)


def held_out(spec: DataSpec, tokenizer: Any) -> list[Group]:
    """Return the held-out rows with every answer that the data gives them, the same for every method.

    Each has its `prompt` and other columns in `extras`. Raw text is cut to `data.max_length`. Scored rows, and
    labelled rows that share a prompt, give one group for the prompt, with its answers best first and all their pairs.
    """
    groups, lengths = _groups_with_all_answers(spec, tokenizer, lambda split: split.held_rows())
    # Training refuses such a share, but `compare` can be given other rows and no other length.
    if spec.lengths.overlong == "drop_few" and lengths.dropped > lengths.allowed:
        logger.warning(
            "%s of %s are longer than the run's data.max_length=%d, and are left out.",
            f"{lengths.dropped:,}",
            counted(lengths.rows, f"held-out {lengths.noun}"),
            spec.lengths.max_length,
        )
    return groups


def training_sample(spec: DataSpec, tokenizer: Any) -> list[Group]:
    """Return up to `SAMPLE_ROWS` training rows, in the form of `held_out`. No seed or method changes which they are."""
    rows_per_source = max(SAMPLE_ROWS // len(spec.sources), 1)
    groups, _ = _groups_with_all_answers(spec, tokenizer, lambda split: split.training_sample(rows_per_source))
    return groups


def _groups_with_all_answers(spec: DataSpec, tokenizer: Any, choose: RowChooser) -> tuple[list[Group], LengthCount]:
    """Return the groups of the rows that `choose` picks, with all their answers, and a count of overlong rows.

    If the answers cannot be read and the method needs only prompts, return the prompts alone.
    """
    try:
        return _chosen_groups(Pipeline(spec, tokenizer, None), choose)
    except Refusal:
        # Answers that only a reward function understands, such as lists, leave the prompts as the richest form.
        if spec.row_kind != "prompts":
            raise
        return _chosen_groups(Pipeline(spec, tokenizer, "prompts"), choose)


def _chosen_groups(pipeline: Pipeline, choose: RowChooser) -> tuple[list[Group], LengthCount]:
    """Split the data, and return the groups of the rows that `choose` picks, and a count of overlong rows."""
    split: Split
    if pipeline.spec.streaming:
        split = StreamSplit(pipeline)
    else:
        split = CachedSplit(pipeline, pipeline.source_identities())

    survey = cache(partial(cached_survey, cache_dir=pipeline.spec.cache_dir))
    lists = ListFitter(_fitter_for("scored", pipeline), "all", survey)
    groups: list[Group] = []
    lengths = LengthCount()
    for source, source_rows in groupby(choose(split), itemgetter(0)):
        groups += _groups_of_source(source, (row for _, row in source_rows), pipeline, lists, lengths)
    return groups, lengths


def _groups_of_source(
    source: Source, rows: Iterable[Encoded], pipeline: Pipeline, lists: ListFitter, lengths: LengthCount
) -> Iterator[Group]:
    """Yield the groups of one source's chosen rows, each with its other columns in `extras`."""

    def needs_gathering(row: Encoded) -> bool:
        """True for a judged row, unless it is of a stored run that took each labelled row alone."""
        return source.spec.reads_feedback and lists.takes(row)

    for gathered, _ in gather(((row, True) for row in rows), needs_gathering):
        row = gathered[0]
        if row.form == "scored" or len(gathered) > 1:
            yield from (group for group, _ in lists.fit(gathered, source, Tally(), lengths))
            continue
        for group in _fitter_for(row.form, pipeline).fit(row, source, Tally(), lengths):
            yield replace(group, extras={**json.loads(row.extras), **group.extras})


def _fitter_for(form: RowKind, pipeline: Pipeline) -> Fitter:
    """Return a fitter that leaves rows of this form as they are, cuts raw text, and refuses no row for its length."""
    limits = replace(pipeline.spec.lengths, reserved_tokens=0)
    kind = form
    if form == "text":
        kind = "completions"
        limits = replace(limits, overlong="truncate")
    elif limits.overlong != "truncate":
        limits = replace(limits, overlong="drop")
    return Fitter(kind, limits, "final", pipeline.fitter.bos_id)
