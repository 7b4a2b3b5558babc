"""Reads a run's held-out rows and a sample of its training rows, as tokens and as text."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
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
from runner.specs.from_config import source_spec


@dataclass(frozen=True)
class HeldRow:
    """A held-out row, with hashes that are the same under every tokenizer."""

    key: str  # a hash of the row's text
    prompt: str  # a hash of its prompt's text
    group: Group


def short_hash(value: Any) -> str:
    """Return a 64-bit hex hash of a value serialized as JSON. Types that JSON lacks are serialized with `str`."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def read_held_out_rows(run: TrainedModel, other_data: str | None) -> list[HeldRow]:
    """Return the run's held-out rows, or the rows of the file `other_data`.

    Refuse if none fits data.max_length, or if the run's data has changed since it was trained.

    Their order depends on their text alone, and a prompt's rows are together.
    """
    tokenizer = run.tokenizer
    rows = {}
    for group in held_out(_data_spec_for(run, other_data), tokenizer):
        texts = []
        for completion in group.completions:
            text = tokenizer.decode(completion.ids, skip_special_tokens=True)
            texts.append("".join(text.split()))  # tokenizers differ in the spaces that they decode
        labels = [completion.label for completion in group.completions]
        key = short_hash([group.extras, texts, labels])
        rows[key] = HeldRow(key, short_hash(group.extras.get("prompt") or texts), group)

    if not other_data and run.saved.run:  # afterwards, so that an edit in between is seen too
        check_data_is_unchanged(run.saved.run, _data_spec_for(run, None), run.policy.vocabulary.tokenizer)
    if not rows:
        raise Refusal("None of its held-out rows is within data.max_length. Name other rows with --data.")
    return sorted(rows.values(), key=lambda row: (row.prompt, row.key))


def read_grader_rows(run: TrainedModel, other_data: str | None) -> list[Group]:
    """Return a sample of rows to fit the grader on: from `other_data` if given, and else from the run's data."""
    return training_sample(_data_spec_for(run, other_data), run.tokenizer)


def read_training_sample(run: TrainedModel) -> list[Group]:
    """Return a sample of the run's training rows, or an empty list if they cannot be read."""
    if run.saved.run:
        with suppress(Refusal):
            return training_sample(_data_spec_for(run, None), run.tokenizer)
    return []


def desirability_labels(group: Group) -> list[bool]:
    """Return whether each completion is a chosen or desirable one."""
    if len(group.completions) == 2:
        return [True, False]
    return [completion.label is not False for completion in group.completions]


def answer_ids(completion: Completion, stop_ids: Collection[int]) -> list[int]:
    """Return the token ids of the completion's first trained turn, without the stop token."""
    trained = completion.trained or [True] * len(completion.ids)
    ids: list[int] = []
    for token, is_trained in zip(completion.ids, trained, strict=True):
        if not is_trained and not ids:
            continue  # the turn has not begun
        if not is_trained or token in stop_ids:
            break
        ids.append(token)
    return ids


def to_text_row(groups: Sequence[Group], tokenizer: Any, stop_ids: Collection[int]) -> TextRow:
    """Decode the groups of one prompt into a `TextRow`, in the same way as the models' answers are decoded."""
    first = groups[0]
    prompt = first.extras.get("prompt") or tokenizer.decode(first.prompt.ids, skip_special_tokens=True)
    row = TextRow(prompt_text(prompt), good=[], bad=[])
    for group in groups:
        for completion, is_good in zip(group.completions, desirability_labels(group), strict=True):
            text = tokenizer.decode(answer_ids(completion, stop_ids))
            if is_good:
                row.good.append(text)
            else:
                row.bad.append(text)
    return row


def prompt_text(prompt: str | list[dict[str, Any]]) -> str:
    """Return a prompt as plain text. A conversation of several turns gets a line for each, with its role."""
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return str(prompt[0].get("content"))
    return "\n".join(f"{turn.get('role')}: {turn.get('content')}" for turn in prompt)


def _data_spec_for(run: TrainedModel, path: str | None) -> DataSpec:
    """Return the run's `DataSpec`, with its training and evaluation sources replaced by `path` if that is given."""
    data = run.saved.resolved.data
    if not data.cache_dir.is_dir():  # the run's was on another machine
        data = replace(data, cache_dir=default_cache_dir())
    if not path:
        return data

    # The keys of the `data` section say what the file's columns mean. Those of an entry of `data.mix` describe only
    # that entry. `compare` has no key for the file's encoding.
    section = replace(run.saved.settings.data, path=path, config=None, revision=None, split=None, mix=[])
    text = TextSpec(encoding_key=None, unit=section.text_unit)
    source = replace(source_spec(section.sources[0], section), text=text)
    return replace(data, sources=(source,), eval_source=replace(source, max_rows=None), has_shared_encoding=False)
