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
    """Return a 64-bit hash of a value's JSON, in which anything that JSON lacks stands as its `str`."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def read_held_rows(run: TrainedModel, other_data: str | None) -> list[HeldRow]:
    """Return the run's held-out rows, or those of the file `other_data`.

    Their order depends on their text alone, and a prompt's rows are together.
    """
    tokenizer = run.tokenizer
    rows = {}
    for group in held_out(_data_to_read(run, other_data), tokenizer):
        texts = []
        for completion in group.completions:
            text = tokenizer.decode(completion.ids, skip_special_tokens=True)
            texts.append("".join(text.split()))  # tokenizers differ in the spaces that they decode
        labels = [completion.label for completion in group.completions]
        key = short_hash([group.extras, texts, labels])
        rows[key] = HeldRow(key, short_hash(group.extras.get("prompt") or texts), group)

    if not other_data and run.saved.run:  # afterwards, so that an edit in between is seen too
        check_data_is_unchanged(run.saved.run, _data_to_read(run, None), run.policy.vocabulary.tokenizer)
    if not rows:
        raise Refusal("None of its held-out rows is within data.max_length. Name other rows with --data.")
    return sorted(rows.values(), key=lambda row: (row.prompt, row.key))


def read_grader_rows(run: TrainedModel, other_data: str | None) -> list[Group]:
    """Return the rows that the grader is fitted to. Other data may be of another task, so it supplies its own."""
    return training_sample(_data_to_read(run, other_data), run.tokenizer)


def read_training_sample(run: TrainedModel) -> list[Group]:
    """Return a sample of what the run trained on, or nothing if that is out of reach."""
    if run.saved.run:
        with suppress(Refusal):
            return training_sample(_data_to_read(run, None), run.tokenizer)
    return []


def good_labels(group: Group) -> list[bool]:
    """Return whether each completion is a chosen or desirable one."""
    if len(group.completions) == 2:
        return [True, False]
    return [completion.label is not False for completion in group.completions]


def answer_ids(completion: Completion, stop_ids: Collection[int]) -> list[int]:
    """Return the first turn that the completion trains, without its stop token."""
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
    """Return the rows of one prompt as text, decoded as the models' own answers are."""
    first = groups[0]
    prompt = first.extras.get("prompt") or tokenizer.decode(first.prompt.ids, skip_special_tokens=True)
    row = TextRow(prompt_text(prompt), good=[], bad=[])
    for group in groups:
        for completion, is_good in zip(group.completions, good_labels(group), strict=True):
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


def _data_to_read(run: TrainedModel, path: str | None) -> DataSpec:
    """Return the run's data, or the file `path` as all of its data if that is given."""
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
