"""Translates LLaMA-Factory's keys for the data: which data sets are mixed, how many rows they give, and the length."""

import dataclasses
from contextlib import suppress
from pathlib import Path

from runner.config.sections.data import SourceConfig
from runner.core.errors import Refusal
from runner.data.readers.paths import is_hub_id
from runner.data.records import Tally
from runner.data.sources import Source
from runner.migrate.data import EVERY_ROW, hold_out, set_sources
from runner.migrate.llamafactory.lists import take_list
from runner.migrate.llamafactory.registry import Dataset, Registry
from runner.migrate.translation import KeyReader
from runner.specs.from_config import source_spec

MAX_COPIES = 100  # of a data set that `num_samples` repeats
_EPOCH_ENDS = {
    "interleave_under": "when the first data set is used up",
    "interleave_over": "when every data set has been used up",
}


def translate_data(keys: KeyReader, folder: Path) -> list[Dataset]:
    """Fill in the `data` section, and return the data sets of training and of evaluation. `folder` holds the config."""
    config = keys.translation.config
    data = config.data
    names = take_list(keys, "dataset")
    if not names:
        raise Refusal("The config names no dataset. Add the names of its entries in dataset_info.json.")
    registry = Registry(keys, folder)
    training = [registry.dataset(name) for name in names]
    evaluation = [registry.dataset(name) for name in take_list(keys, "eval_dataset")]

    sources = _mixed_sources(keys, training)
    data.eval_fraction = 0.0
    hold_out(data, keys.take("val_size", 0.0, float))
    if evaluation:
        _set_evaluation(keys, sources, evaluation)
    else:
        set_sources(data, sources)

    data.shuffle = not keys.take("disable_shuffling", False, bool)
    if keys.take("train_sampling_strategy") == "sequential":
        data.shuffle = False
    if data.streaming and data.shuffle:
        keys.copy_to("buffer_size", "data.shuffle_buffer")
    else:
        keys.record_not_needed("buffer_size", "no stream is shuffled")
    if config.rl_method.row_kind == "text":
        data.stride = 0
        if keys.values.get("packing") is False:
            keys.note("packing", "A long document is cut into windows, of which LLaMA-Factory trains the first only.")
    else:
        data.overlong = "truncate"
    if keys.values.get("tokenized_path"):
        keys.note("tokenized_path", "The data sets are read and tokenized again. The tokens saved there are not read.")
    for key, why in (("mask_history", "for stage sft"), ("media_dir", "for images in local files")):
        if keys.is_unread(key):
            keys.record_not_needed(key, f"LLaMA-Factory reads it {why} only")
    return training + evaluation


def _mixed_sources(keys: KeyReader, datasets: list[Dataset]) -> list[SourceConfig]:
    """Return the sources of the training data sets, with weights if they are interleaved."""
    strategy = keys.take("mix_strategy", "concat", str)
    shares = take_list(keys, "interleave_probs")
    by_dataset = [_sampled_sources(keys, dataset) for dataset in datasets]
    sources = [source for copies in by_dataset for source in copies]
    if len(datasets) == 1 or strategy == "concat":
        return sources
    if strategy not in _EPOCH_ENDS:
        keys.record_lost_unless("mix_strategy", ("interleave_once",), "Each row comes once in an epoch.")
        return sources

    weights = [1.0] * len(datasets)
    if shares:
        weights = []
        with suppress(ValueError):
            weights = [float(share) for share in shares]
    if len(weights) != len(datasets):
        raise Refusal("interleave_probs needs one number for each data set, as in 0.7,0.3.")
    for copies, weight in zip(by_dataset, weights, strict=True):
        for source in copies:
            source.weight = weight / len(copies)
    keys.note(
        "mix_strategy",
        "The data sets get the same shares of the rows. An epoch has as many rows as they have together, whereas "
        f"LLaMA-Factory ends it {_EPOCH_ENDS[strategy]}. Set train.max_steps for the same length.",
    )
    return sources


def _sampled_sources(keys: KeyReader, dataset: Dataset) -> list[SourceConfig]:
    """Return the sources that give a data set's `num_samples` rows: whole copies if it is small, and a slice."""
    data = keys.translation.config.data
    source = dataset.source
    if not dataset.num_samples or dataset.num_samples < 0 or data.streaming:  # a stream ignores the key
        return [source]
    if "[" in (source.split or ""):
        dataset.entry.record_lost("num_samples", "The split is a slice already, so all of that is read.")
        return [source]

    wanted = min(dataset.num_samples, data.max_rows or dataset.num_samples)
    size = _count_rows(keys, source, wanted)
    copies, rest = 0, wanted
    if size:
        copies, rest = divmod(wanted, size)
    else:
        dataset.entry.note(
            "num_samples", "If the data set has fewer rows, they are not repeated to make up the number."
        )
    if copies > MAX_COPIES:
        dataset.entry.record_lost("num_samples", "The rows are read once. A weight in data.mix repeats them.")
        return [source]

    sources = [dataclasses.replace(source) for _ in range(copies)]
    if rest:
        dataset.entry.note(
            "num_samples", f"It takes the first {rest:,} rows, where LLaMA-Factory draws them at random."
        )
        sources.append(dataclasses.replace(source, split=f"{source.split or 'train'}[:{rest}]"))
        # A slice is one of the split `train`, which leaves out a folder's files that are named after another.
        if size and _count_rows(keys, sources[-1], rest) != rest:
            dataset.entry.record_lost("num_samples", "Some files are named after another split. Join them into one.")
    return sources


def _count_rows(keys: KeyReader, source: SourceConfig, limit: int) -> int | None:
    """Return the rows of a local source, counting no further than just past `limit`. None if it cannot be read here."""
    if "://" in source.path or is_hub_id(source.path):
        return None
    data = dataclasses.replace(keys.translation.config.data, max_rows=limit + 1, skip_bad_rows=True)
    with suppress(Refusal):
        return sum(len(chunk.records) for chunk in Source(source_spec(source, data), None).chunks(True, Tally()))
    return None


def _set_evaluation(keys: KeyReader, sources: list[SourceConfig], evaluation: list[Dataset]) -> None:
    """Make `sources` the training data, and the first data set of `eval_dataset` the source of the held-out rows."""
    data = keys.translation.config.data
    first = evaluation[0]
    held_out = first.source
    if len(evaluation) > 1:
        keys.record_lost("eval_dataset", "A run has one evaluation source, so only the first is read.")

    # The keys of the `data` section describe the evaluation source too. In a mix, they describe nothing else.
    if sources[0].dataset_info == held_out.dataset_info:
        set_sources(data, sources)
    else:
        data.mix = sources
    data.dataset_info = held_out.dataset_info
    data.eval_path = held_out.path
    data.eval_split = held_out.split
    data.max_eval_rows = min(limit for limit in (first.num_samples, data.max_rows, EVERY_ROW) if limit)
    keys.translation.reset("data.eval_fraction")
    assert data.eval_source is not None
    if data.eval_source.config != held_out.config:
        first.entry.record_lost("subset", "The evaluation source can only have the subset of the training data.")
