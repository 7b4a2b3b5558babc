"""Reads a run's held-out rows and a sample of its training rows, as tokens and as text."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from typing import Any

import xxhash

from runner.core.cache import default_cache_dir
from runner.core.errors import Refusal
from runner.core.group import Completion, Group
from runner.data.prepare import held_out, training_sample
from runner.evaluation.measures.grader_fit import TextRow
from runner.evaluation.provenance import check_data_is_unchanged
from runner.models.trained import TrainedModel
from runner.specs.data import DataSpec, TextSpec


@dataclass(frozen=True)
class HeldRow:
    key: str
    prompt: str  # a hash of its text
    group: Group


def short_hash(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _data_to_read(run: TrainedModel, path: str | None) -> DataSpec:
    """Return the run's data, or the file `path` as all of its data if that is given."""
    data = run.saved.resolved.data
    if not data.cache_dir.is_dir():  # the run's was on another machine
        data = replace(data, cache_dir=default_cache_dir())
    if not path:
        return data
    # The file's columns mean what the run's own do. `compare` has no key for its encoding.
    own = data.sources[0]
    text = TextSpec(encoding_key=None, unit=own.text.unit)
    source = replace(own, path=path, hub_config=None, revision=None, split=None, weight=None, text=text)
    return replace(data, sources=(source,), eval_source=replace(source, max_rows=None), has_shared_encoding=False)


def held_rows(run: TrainedModel, other_data: str | None) -> list[HeldRow]:
    """Return them in an order that depends on their text alone, with a prompt's rows together."""
    tokenizer = run.tokenizer
    rows = {}
    for group in held_out(_data_to_read(run, other_data), tokenizer):
        texts = ["".join(tokenizer.decode(c.ids, skip_special_tokens=True).split()) for c in group.completions]
        key = short_hash([group.extras, texts, [completion.label for completion in group.completions]])
        rows[key] = HeldRow(key, short_hash(group.extras.get("prompt") or texts), group)
    if not other_data and run.saved.run:  # afterwards, so that an edit in between is seen too
        check_data_is_unchanged(run.saved.run, _data_to_read(run, None), run.policy.vocabulary.tokenizer)
    if not rows:
        raise Refusal("None of its held-out rows is within data.max_length. Name other rows with --data.")
    return sorted(rows.values(), key=lambda row: (row.prompt, row.key))


def rows_to_fit(run: TrainedModel, other_data: str | None) -> list[Group]:
    """Return the rows that teach the grader. Other data may be of another task, so it teaches its own."""
    return training_sample(_data_to_read(run, other_data), run.tokenizer)


def rows_of_the_task(run: TrainedModel) -> list[Group]:
    """Return a sample of what the run trained on, or nothing if that is out of reach."""
    if run.saved.run:
        with suppress(Refusal):
            return training_sample(_data_to_read(run, None), run.tokenizer)
    return []


def goodness(group: Group) -> list[bool]:
    """Return whether each completion is a chosen or desirable one."""
    if len(group.completions) == 2:
        return [True, False]
    return [completion.label is not False for completion in group.completions]


def answer_ids(completion: Completion, stop_ids: Collection[int]) -> list[int]:
    """Return the first turn that the completion trains, without its stop token."""
    marked = zip(completion.ids, completion.trained or [True] * len(completion.ids), strict=True)
    from_first = dropwhile(lambda each: not each[1], marked)
    return [token for token, _ in takewhile(lambda each: each[1] and each[0] not in stop_ids, from_first)]


def as_text(groups: Sequence[Group], tokenizer: Any, stop_ids: Collection[int]) -> TextRow:
    """Return the rows of one prompt as text, decoded as the models' own answers are."""
    first = groups[0]
    prompt = first.extras.get("prompt") or tokenizer.decode(first.prompt.ids, skip_special_tokens=True)
    row = TextRow(prompt_text(prompt), [], [])
    for group in groups:
        for completion, is_good in zip(group.completions, goodness(group), strict=True):
            (row.good if is_good else row.bad).append(tokenizer.decode(answer_ids(completion, stop_ids)))
    return row


def prompt_text(prompt: str | list[dict[str, Any]]) -> str:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return str(prompt[0].get("content"))
    return "\n".join(f"{turn.get('role')}: {turn.get('content')}" for turn in prompt)
