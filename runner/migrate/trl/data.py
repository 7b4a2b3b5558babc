"""Translates TRL's keys for the data: its sources, the held-out rows, the length limit and the trained tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.config.sections.data import SourceConfig
from runner.migrate.data import (
    EVERY_ROW,
    dataset_entries,
    folder_of,
    hold_out,
    named_source,
    set_sources,
    sources_by_file,
)
from runner.migrate.training import evaluation_strategy
from runner.migrate.translation import KeyReader
from runner.migrate.trl.commands import local_layout


def translate_data(keys: KeyReader, defaults: Mapping[str, Any]) -> None:
    """Fill in the `data` section. `defaults` are those of TRL's command."""
    config = keys.translation.config
    data = config.data
    data.eval_fraction = 0.0
    if keys.values.get("datasets"):
        _translate_mixture(keys)
    elif keys.values.get("dataset_name"):
        _translate_named_dataset(keys)
    else:
        keys.record_lost("dataset_name", "The config names no data, so the demo's is used. Set data.path.")

    columns: dict[str, str | None] = {}
    if (text := keys.take("dataset_text_field", "text", str)) != "text":
        columns["text"] = text
    if question := keys.take("dataset_prompt_column", None, str):  # of Open R1's scripts, as is system_prompt
        columns["question"] = question
    if not data.mix:
        data.columns = columns
    for source in data.mix:
        source.columns = dict(columns)

    _translate_length(keys, defaults)
    _translate_order(keys, defaults)
    if config.rl_method.name == "sft":
        _translate_trained_tokens(keys)


def _translate_named_dataset(keys: KeyReader) -> None:
    """Translate `dataset_name`, with its config and its splits."""
    data = keys.translation.config.data
    keys.copy_to("dataset_name", "data.path")
    keys.copy_to("dataset_config", "data.config")
    split = keys.take("dataset_train_split", "train", str)
    if split != "train":
        data.split = split
    evaluates = evaluation_strategy(keys) != "no"
    if evaluates and Path(data.path).is_file():
        keys.translation.reset("data.eval_fraction")
        keys.take("dataset_test_split")
        keys.note("eval_strategy", f"A single file has no test split, so {data.eval_fraction:.0%} of it is held out.")
    elif evaluates:
        keys.translation.reset("data.eval_fraction")
        data.eval_split = keys.take("dataset_test_split", "test", str)
        data.max_eval_rows = EVERY_ROW
    else:
        keys.record_not_needed("dataset_test_split", "eval_strategy is no")
    keys.record_not_needed("test_split_size", "TRL reads it with `datasets` only")


def _translate_mixture(keys: KeyReader) -> None:
    """Translate the list under `datasets`, and the share of it that is held out."""
    data = keys.translation.config.data
    sources: list[SourceConfig] = []
    for entry in dataset_entries(keys, "datasets"):
        source = named_source(entry)
        if entry.values.get("data_dir") and not entry.values.get("data_files"):
            source.path = folder_of(source.path, entry.take("data_dir", "", str))
        if entry.take("columns"):
            entry.note("columns", "All columns are read. data.columns.ROLE=null keeps one from being given a role.")
        fraction = entry.take("fraction", None, float)
        by_file = sources_by_file(entry, source)
        if fraction is not None:
            entry.note("fraction", "It is a weight here, so an epoch repeats a small source instead of ending with it.")
            for each in by_file:
                each.weight = fraction / len(by_file)
        sources += by_file
    set_sources(data, sources)
    for key in ("dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split"):
        keys.record_not_needed(key, "`datasets` names the data")

    hold_out(data, keys.take("test_split_size", 0.0, float))


def _translate_length(keys: KeyReader, defaults: Mapping[str, Any]) -> None:
    """Set the length limit, and what happens to a longer row."""
    config = keys.translation.config
    data = config.data
    method = config.rl_method
    if method.row_kind == "prompts":
        keys.record_not_needed("max_prompt_length", "TRL no longer cuts prompts")
        data.max_length += method.reserved_tokens  # TRL does not count what is sampled
        return

    for key in ("max_prompt_length", "max_completion_length"):
        keys.record_not_needed(key, "TRL has max_length only")
    former = keys.take("max_seq_length", defaults["max_length"], int)
    length = keys.take("max_length", former, int)
    if keys.values.get("max_length", length) is None:
        keys.note("max_length", f"There is always a limit here, which is {data.max_length} unless you set another.")
        return
    data.max_length = length
    data.overlong = "truncate"
    if method.scalar_head:  # TRL's reward trainer filters such rows out
        data.overlong = "drop"
    keys.record_lost_unless("truncation_mode", ("keep_start",), "A longer row keeps its start.")


def _translate_order(keys: KeyReader, defaults: Mapping[str, Any]) -> None:
    """Set whether the rows are shuffled."""
    config = keys.translation.config
    strategy = keys.take("train_sampling_strategy", defaults.get("train_sampling_strategy"), str)
    if config.rl_method.row_kind == "prompts":
        config.data.shuffle = keys.take("shuffle_dataset", True, bool)
    else:
        config.data.shuffle = keys.take("shuffle_dataset", False, bool) or strategy != "sequential"


def _translate_trained_tokens(keys: KeyReader) -> None:
    """Set whether SFT trains on prompts. By default TRL does so, except in rows of a `prompt` and a `completion`."""
    data = keys.translation.config.data
    completion_only = keys.take("completion_only_loss", None, bool)
    if keys.take("assistant_only_loss", False, bool):
        return
    if completion_only is False:
        data.train_on_prompts = True
        return

    layout = local_layout(data.sources[0].path)
    if "text" in data.sources[0].columns or (layout is not None and "messages" not in layout.columns):
        return
    if completion_only and layout is None:  # in a chat TRL finds no completion, so the rows are likely to have one
        return
    data.train_on_prompts = True
    note = "It is off, and TRL then trains on all turns of a chat. data.train_on_prompts=false trains the answers only"
    if layout is None:
        note += ", as TRL does if the rows have a prompt and a completion"
    keys.note("assistant_only_loss", f"{note}.")
