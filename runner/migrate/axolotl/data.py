"""Translates Axolotl's data sets into sources, with the same prompts and the same tokens trained."""

import dataclasses
import re
from typing import Any

from runner.config.sections.data import SourceConfig
from runner.config.sections.model import ModelConfig
from runner.core.errors import Refusal, RowError
from runner.data.layouts.turns import parse_turns
from runner.migrate.axolotl.prompts import (
    ALPACA_SEPARATOR,
    TEMPLATES,
    translate_instruction_format,
    translate_preference_format,
    translate_template_name,
    with_default_system,
)
from runner.migrate.data import EVERY_ROW, dataset_entries, hold_out, named_source, set_sources, sources_by_file
from runner.migrate.translation import KeyReader

OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
# The column that holds the user's words, by the second part of a type such as chatml.intel. None: it is found.
PROMPT_COLUMNS = {"default": None, "argilla": None, "icr": "input", "intel": "question"}
PROMPT_COLUMNS |= {"prompt_pairs": "prompt", "ultra": "prompt", "argilla_chat": None}
# The columns of the question and of the answer, by type.
ALPACA_COLUMNS = {"alpaca": ("instruction", "output"), "gpteacher": ("instruction", "response")}
ALPACA_COLUMNS |= {"oasst": ("INSTRUCTION", "RESPONSE")}
ANY_TEMPLATE = "any"  # of a data set that is not rendered as a chat


def is_raw_text(keys: KeyReader) -> bool:
    """True if all the data is plain documents, as for pretraining."""
    if keys.values.get("pretraining_dataset"):
        return True
    entries = keys.values.get("datasets")
    if not isinstance(entries, list):
        return False
    return all(isinstance(entry, dict) and entry.get("type") == "completion" for entry in entries)


def translate_data(keys: KeyReader) -> None:
    """Fill in the `data` section and the chat template."""
    data = keys.translation.config.data
    is_stream = bool(keys.values.get("pretraining_dataset"))
    entries = dataset_entries(keys, "pretraining_dataset" if is_stream else "datasets")
    if not entries:
        raise Refusal("The config has no datasets. Add them, or a pretraining_dataset.")

    sources = []
    templates = []
    for entry in entries:
        entry_sources, template = _translate_dataset(entry, keys, is_stream=is_stream)
        sources += entry_sources
        templates.append(template)
    set_sources(data, sources)

    _set_chat_template(keys, entries, templates)
    _save_system_in_template(keys.translation.config.model, sources)
    _translate_held_out(keys, sources)
    data.streaming |= is_stream
    _translate_row_handling(keys)


def _save_system_in_template(model: ModelConfig, sources: list[SourceConfig]) -> None:
    """Make the system prompt that all sources share the template's default, so that a server writes it unasked."""
    system = sources[0].system
    if system and model.chat_template and all(source.system == system for source in sources):
        model.chat_template = with_default_system(model.chat_template, system)


def _translate_row_handling(keys: KeyReader) -> None:
    """Translate the keys for the length and the order of rows."""
    config = keys.translation.config
    data = config.data
    if config.rl_method.row_kind == "text":
        data.stride = 0  # Axolotl cuts a long document into pieces that do not overlap
        data.train_on_prompts = False
        keys.record_not_needed("train_on_inputs", "every token of a document is trained")
    # Axolotl does not count what is sampled.
    data.max_length += config.rl_method.reserved_tokens
    # Without the key, our default stays: it drops as Axolotl does, but refuses to lose much of the data.
    strategy = keys.take("excess_length_strategy", None, str)
    if strategy not in (None, *OVERLONG):
        keys.record_lost("excess_length_strategy", "A longer row is dropped.")
    elif strategy and config.rl_method.row_kind == "text":
        keys.record_not_needed("excess_length_strategy", "a long document is cut into windows")
    elif strategy:
        data.overlong = OVERLONG[strategy]

    data.shuffle = not keys.take("curriculum_sampling")
    keys.record_lost_unless("min_sample_len", (0, 1, 2), "No row is dropped for being short.")
    for length in ("max_prompt_len", "max_prompt_length"):
        keys.record_not_needed(length, "Axolotl no longer gives it to TRL")
    for shuffling in ("shuffle_merged_datasets", "shuffle_before_merging_datasets"):
        keys.record_not_needed(shuffling, "rows come in a new order each epoch, as from Axolotl's sampler")
    if keys.take("dataset_exact_deduplication"):
        keys.set("data.dedupe", "exact", "dataset_exact_deduplication")


def _translate_dataset(
    entry: KeyReader, top_level: KeyReader, *, is_stream: bool = False
) -> tuple[list[SourceConfig], str | None]:
    """Return a data set's sources, one for each of its files, and the `model.chat_template` that it needs."""
    source = named_source(entry)
    dataset_type = entry.take("type")
    if dataset_type is None and is_stream:
        dataset_type = "pretrain"
    template = _translate_type(entry, top_level, source, dataset_type)
    return sources_by_file(entry, source), template


def _translate_type(entry: KeyReader, top_level: KeyReader, source: SourceConfig, dataset_type: Any) -> str | None:
    """Set the source's columns from the data set's `type`, and return the template that it needs."""
    row_kind = entry.translation.config.rl_method.row_kind
    is_supervised = row_kind in ("completions", "text")
    family = ""
    variant = ""
    if isinstance(dataset_type, str):
        family, _, variant = dataset_type.partition(".")

    if isinstance(dataset_type, dict):
        section = entry.section("type")
        template = _translate_custom_format(section, source, is_supervised)
        section.finish()
        return template
    if family == "user_defined":
        return _translate_custom_format(entry, source, is_supervised)

    if is_supervised:
        if dataset_type in ("completion", "pretrain"):
            source.columns = {"text": entry.take("field", None, str) or entry.take("text_column", "text", str)}
            if row_kind != "text":
                entry.note("type", "Beside other types, a text longer than data.max_length is dropped, not split.")
            return ANY_TEMPLATE
        if dataset_type in ALPACA_COLUMNS:
            _set_alpaca_columns(source, dataset_type)
            return "alpaca"
        if dataset_type == "chat_template":
            _set_chat_columns(entry, source)
            return _translate_chat_options(entry, top_level)
    elif family in ("chat_template", "bradley_terry"):
        _set_preference_chat_columns(entry, source, family, variant)
        return _translate_chat_options(entry, top_level)
    elif family in ("", "passthrough"):
        return _translate_chat_options(entry, top_level)
    elif (
        row_kind in ("pairs", "labels") and family in ("chatml", "llama3") and (variant or "default") in PROMPT_COLUMNS
    ):
        source.as_chat = True
        if column := PROMPT_COLUMNS[variant or "default"]:
            source.columns = {"prompt": column}
        elif variant == "argilla_chat" and row_kind == "labels":
            source.columns = {"messages": "completion"}
        return translate_template_name(family, entry, "type")

    if dataset_type is None:
        entry.record_lost(
            "type", "Rows of token ids cannot be read. Give the text, in one of the layouts of docs/data.md."
        )
    else:
        entry.record_lost(
            "type", "Its prompt format is not applied. Apply it to the data, or write it as a chat template."
        )
    return ANY_TEMPLATE


def _translate_custom_format(keys: KeyReader, source: SourceConfig, is_supervised: bool) -> str:
    """Set the source's columns for a type that gives its own format strings, and return its template."""
    if is_supervised:
        return translate_instruction_format(keys, source) or ANY_TEMPLATE
    return translate_preference_format(keys, source) or ANY_TEMPLATE


def _set_alpaca_columns(source: SourceConfig, dataset_type: str) -> None:
    """Set the columns of a type that has Alpaca's prompt."""
    question, answer = ALPACA_COLUMNS[dataset_type]
    source.columns = {"question": question, "completion": answer, "system": None, "history": None, "label": None}
    source.input_separator = ALPACA_SEPARATOR


def _set_chat_columns(entry: KeyReader, source: SourceConfig) -> None:
    """Set the columns of conversations for SFT, and which of their tokens are trained."""
    source.columns = {"messages": entry.take("field_messages", "messages", str), "label": None}
    for role in ("tools", "system"):
        if column := entry.take(f"field_{role}", None, str):
            source.columns[role] = column
    # Axolotl trains a turn from where it differs from a placeholder's, so not the template's empty <think> block.
    entry.translation.config.data.mask_answer_prefix = True


def _set_preference_chat_columns(entry: KeyReader, source: SourceConfig, family: str, variant: str) -> None:
    """Set the columns of conversations for any other method, and which of their tokens are trained."""
    config = entry.translation.config
    is_pair = config.rl_method.row_kind == "pairs"
    source.as_chat = True
    if config.rl_method.name in ("dpo", "ipo", "simpo"):  # their answers begin at their words in Axolotl
        config.data.mask_answer_prefix = True
    if is_pair:
        source.columns = {side: entry.take(f"field_{side}", side, str) for side in ("chosen", "rejected")}
    if family == "bradley_terry":
        source.columns["prompt"] = "input"
    elif variant in ("", "default") and is_pair:
        source.columns["prompt"] = entry.take("field_messages", "messages", str)


def _translate_chat_options(entry: KeyReader, top_level: KeyReader) -> str | None:
    """Record the unsupported options for reading and masking chats as lost, and return the chat template or None."""
    mappings = entry.section("message_property_mappings")
    for part, known in (("role", ("role", "from")), ("content", ("content", "value"))):
        fix = f"A turn's {part} is read from {' or '.join(known)}. Rename it in the data."
        mappings.record_lost_unless(part, known, fix)
        entry.record_lost_unless(f"message_field_{part}", known, fix)
    for name in list(mappings.values.keys() - {"role", "content"}):
        mappings.record_lost_unless(name, (name,), "A turn's keys reach the template under their own names.")

    roles = entry.take("roles", {}, dict[str, list[str]])
    for role, names in roles.items():
        if any(_standard_role(name) != role for name in names):
            entry.record_lost(
                "roles", "Roles are read by their usual names, such as human and gpt. Rename them in the data."
            )
            break
    trained = entry.take("roles_to_train", ["assistant"], list[str])
    if set(map(_standard_role, trained)) != {"assistant"} and not entry.translation.config.data.train_on_prompts:
        entry.record_lost(
            "roles_to_train", "Assistant turns are trained, or with data.train_on_prompts=true all tokens."
        )
    for key in ("train_on_eos", "train_on_eot"):
        entry.record_lost_unless(
            key, ("turn",), "The token that ends each assistant turn is trained, and no other turn's."
        )
    entry.record_lost_unless("message_field_training", ("weight",), 'An assistant turn is left out by "weight": 0.')
    if entry.take("field_thinking", "reasoning_content") != entry.take("template_thinking_key", "reasoning_content"):
        entry.record_lost("field_thinking", "Reasoning reaches the template under the name that it has in the data.")

    if entry.take("chat_template") or entry.values.get("chat_template_jinja"):
        return _configured_template(entry)
    return _configured_template(top_level)


def _configured_template(keys: KeyReader) -> str | None:
    """Return the template that `chat_template` or `chat_template_jinja` gives, or None for the model's own."""
    name = keys.take("chat_template", "jinja", str)
    text = keys.take("chat_template_jinja", None, str)
    if name == "jinja":
        return text
    return translate_template_name(name, keys, "chat_template")


def _standard_role(name: str) -> str | None:
    """Return the role that a speaker's name, such as gpt, is read as here, or None if it is refused."""
    try:
        return parse_turns({"role": name, "content": "a"}, "user", "roles")[0].role
    except RowError:
        return None


def _set_chat_template(keys: KeyReader, entries: list[KeyReader], templates: list[str | None]) -> None:
    """Set the run's one chat template, given the template that each data set needs."""
    needed = [(entry, template) for entry, template in zip(entries, templates, strict=True) if template != ANY_TEMPLATE]
    if needed:
        _, chosen = needed[0]
    else:
        chosen = _configured_template(keys)

    model = keys.translation.config.model
    model.chat_template = chosen
    if chosen is not None and chosen not in ("alpaca", *TEMPLATES.values()):
        # The config's own format or template. Axolotl adds only the tokens that are listed, so its tags are text.
        model.auto_tokens = False
        model.markup_tokens = _paired_tags(model.new_tokens, chosen)
    elif chosen not in (None, "alpaca"):
        keys.note("chat_template", "Its control tokens are added and trained if the model lacks them.")

    for entry, template in needed:
        if template != chosen:
            entry.record_lost("type", "It needs another template than the first data set, and a run has one.")
    for key in ("chat_template", "chat_template_jinja"):
        if keys.is_unread(key):
            keys.record_not_needed(
                key, "the data's type has a prompt of its own, which is saved with the model instead"
            )


def _paired_tags(tokens: list[str], template: str) -> list[str]:
    """Return the `tokens` that open or close an XML-style tag which the template closes, such as <answer>."""
    closed = set(re.findall(r"</([\w:-]+)>", template))
    tags = {tag for name in closed for tag in (f"<{name}>", f"</{name}>")}
    return [token for token in tokens if token in tags]


def _translate_held_out(keys: KeyReader, sources: list[SourceConfig]) -> None:
    """Translate `val_set_size` and `test_datasets`. `sources` are those of the training data."""
    data = keys.translation.config.data
    hold_out(data, data.eval_fraction)

    held_out = []
    for entry in dataset_entries(keys, "test_datasets"):
        entry_sources, _ = _translate_dataset(entry, keys)
        held_out += entry_sources
    if not held_out:
        return
    first = held_out[0]
    keys.translation.reset("data.eval_fraction")
    data.eval_path = first.path
    data.eval_split = first.split
    data.max_eval_rows = EVERY_ROW
    if len(sources) > 1:  # the section's own keys then describe the evaluation source alone
        data.columns = first.columns
        data.as_chat = first.as_chat
        data.input_separator = first.input_separator
        if first.system:
            data.system = first.system
            for source in sources:
                source.system = source.system or ""  # it would otherwise get that of the section
    assert data.eval_source is not None
    if held_out != [dataclasses.replace(data.eval_source, system=data.system)]:
        keys.record_lost("test_datasets", "There is one evaluation source, which is read as the training data is.")
