"""Axolotl's data sets as sources, with the same prompts and the same tokens trained."""

import dataclasses
import re
from typing import Any

from runner.config.sections.data import SourceConfig
from runner.core.errors import Refusal, RowError
from runner.data.layouts.turns import turns_of
from runner.data.readers.paths import is_hub_id
from runner.migrate.prompts import ALPACA_SEPARATOR, TEMPLATES, custom_instructions, custom_preferences, named_template
from runner.migrate.translation import Keys

OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
# The column that holds the user's words, by the second part of a type such as chatml.intel. None: it is found.
PROMPT_COLUMNS = {"default": None, "argilla": None, "icr": "input", "intel": "question"}
PROMPT_COLUMNS |= {"prompt_pairs": "prompt", "ultra": "prompt", "argilla_chat": None}
ALPACA_COLUMNS = {"alpaca": ("instruction", "output"), "gpteacher": ("instruction", "response")}
ALPACA_COLUMNS |= {"oasst": ("INSTRUCTION", "RESPONSE")}
ANY_TEMPLATE = "any"  # of a data set that is not rendered as a chat
EVERY_ROW = 10**9


def is_raw_text(keys: Keys) -> bool:
    entries = keys.values.get("datasets")
    return bool(keys.values.get("pretraining_dataset")) or (
        isinstance(entries, list) and all(isinstance(e, dict) and e.get("type") == "completion" for e in entries)
    )


def translate_data(keys: Keys) -> None:
    config = keys.translation.config
    data, key = config.data, "pretraining_dataset" if keys.values.get("pretraining_dataset") else "datasets"
    entries = _entries(keys, key)
    if not entries:
        raise Refusal("The config has no datasets. Add them, or a pretraining_dataset.")
    found = [_dataset(entry, keys, is_stream=key != "datasets") for entry in entries]
    sources = [source for each, _ in found for source in each]
    if len(sources) > 1:
        data.mix = sources
    else:
        for field in dataclasses.fields(SourceConfig):
            if hasattr(data, field.name):
                setattr(data, field.name, getattr(sources[0], field.name))
    _template(keys, entries, [template for _, template in found])
    _held_out(keys, sources)

    data.streaming |= key != "datasets"
    if config.rl_method.row_kind == "text":
        data.stride = 0  # Axolotl cuts a long document into pieces that do not overlap
    # Axolotl does not count what is sampled.
    data.max_length += config.rl_method.reserved_tokens
    # Without the key, our default stays: it drops as Axolotl does, but refuses to lose much of the data.
    if (strategy := keys.take("excess_length_strategy", None, str)) not in (None, *OVERLONG):
        keys.lose("excess_length_strategy", "A longer row is dropped.")
    elif strategy and config.rl_method.row_kind == "text":
        keys.skip("excess_length_strategy", "a long document is cut into windows")
    elif strategy:
        data.overlong = OVERLONG[strategy]
    data.shuffle = not keys.take("curriculum_sampling")
    keys.lose_unless("min_sample_len", (0, 1, 2), "No row is dropped for being short.")
    for length in ("max_prompt_len", "max_prompt_length"):
        keys.skip(length, "Axolotl no longer gives it to TRL")
    for shuffling in ("shuffle_merged_datasets", "shuffle_before_merging_datasets"):
        keys.skip(shuffling, "rows come in a new order each epoch, as from Axolotl's sampler")
    if keys.take("dataset_exact_deduplication"):
        keys.lose("dataset_exact_deduplication", "Repeated rows are kept. Remove them from the data.")


def _entries(keys: Keys, key: str) -> list[Keys]:
    given = keys.take(key, [])
    listed = given if isinstance(given, list) else [given]
    listed = [{"path": entry} if isinstance(entry, str) else entry for entry in listed]
    return [Keys(entry, keys.translation, f"{key}.{index}.") for index, entry in enumerate(listed)]


def _dataset(entry: Keys, top: Keys, *, is_stream: bool = False) -> tuple[list[SourceConfig], str | None]:
    """Its sources, and the model.chat_template that it needs."""
    path = entry.take("path", None, str)
    if not path:
        raise Refusal(f"{entry.prefix}path is missing. Name the data set.")
    source = SourceConfig(path=path, split=entry.take("split", None, str))
    template = _layout(entry, top, source, entry.take("type", "pretrain" if is_stream else None))
    files, revision = entry.take("data_files", [], list[str]), entry.take("revision", None, str)
    name, is_hub = entry.take("name", None, str), is_hub_id(path)
    if is_hub and not files:
        source.config, source.revision = name, revision
    if (not is_hub or files) and source.split == "train":
        source.split = None  # what datasets calls the rows of files
    if is_hub and "/" in path:
        repository = f"hf://datasets/{path}@{revision}" if revision else f"hf://datasets/{path}"
        files = [file if "://" in file else f"{repository}/{file}" for file in files]
    entry.skip("trust_remote_code", "datasets runs no loading scripts")
    entry.finish()
    return [dataclasses.replace(source, path=file) for file in files] or [source], template


def _layout(entry: Keys, top: Keys, source: SourceConfig, kind: Any) -> str | None:
    """Sets the source's columns, and returns its template."""
    config = entry.translation.config
    row_kind = config.rl_method.row_kind
    imitates = row_kind in ("completions", "text")
    family, _, variant = kind.partition(".") if isinstance(kind, str) else ("", "", "")
    if isinstance(kind, dict) or family == "user_defined":
        custom = entry.section("type") if isinstance(kind, dict) else entry
        template = (custom_instructions if imitates else custom_preferences)(custom, source)
        if custom is not entry:
            custom.finish()
        return template or ANY_TEMPLATE
    if imitates and kind in ("completion", "pretrain"):
        source.columns = {"text": entry.take("field", None, str) or entry.take("text_column", "text", str)}
        if row_kind != "text":
            entry.note("type", "Beside other types, a text longer than data.max_length is dropped, not split.")
    elif imitates and kind in ALPACA_COLUMNS:
        question, answer = ALPACA_COLUMNS[kind]
        source.columns = {"question": question, "completion": answer, "system": None, "history": None, "label": None}
        source.input_separator = ALPACA_SEPARATOR
        return "alpaca"
    elif imitates and kind == "chat_template":
        source.columns = {"messages": entry.take("field_messages", "messages", str), "label": None}
        source.columns |= {
            role: name for role in ("tools", "system") if (name := entry.take(f"field_{role}", None, str))
        }
        # Axolotl trains a turn from where it differs from a placeholder's, so not the template's empty <think> block.
        config.data.mask_answer_prefix = True
        return _chats(entry, top)
    elif not imitates and family in ("chat_template", "bradley_terry"):
        source.as_chat = True
        if config.rl_method.name in ("dpo", "ipo", "simpo"):  # their answers begin at their words in Axolotl
            config.data.mask_answer_prefix = True
        if row_kind == "pairs":
            source.columns = {side: entry.take(f"field_{side}", side, str) for side in ("chosen", "rejected")}
        if family == "bradley_terry":
            source.columns["prompt"] = "input"
        elif variant in ("", "default") and row_kind == "pairs":
            source.columns["prompt"] = entry.take("field_messages", "messages", str)
        return _chats(entry, top)
    elif (
        row_kind in ("pairs", "labels") and family in ("chatml", "llama3") and (variant or "default") in PROMPT_COLUMNS
    ):
        source.as_chat = True
        if column := PROMPT_COLUMNS[variant or "default"]:
            source.columns = {"prompt": column}
        elif variant == "argilla_chat" and row_kind == "labels":
            source.columns = {"messages": "completion"}
        return named_template(family, entry, "type")
    elif not imitates and family in ("", "passthrough"):
        return _chats(entry, top)
    elif kind is None:
        entry.lose("type", "Rows of token ids cannot be read. Give the text, in one of the layouts of docs/data.md.")
    else:
        entry.lose("type", "Its prompt format is not applied. Apply it to the data, or write it as a chat template.")
    return ANY_TEMPLATE


def _chats(entry: Keys, top: Keys) -> str | None:
    mappings = entry.section("message_property_mappings")
    for part, known in (("role", ("role", "from")), ("content", ("content", "value"))):
        fix = f"A turn's {part} is read from {' or '.join(known)}. Rename it in the data."
        mappings.lose_unless(part, known, fix)
        entry.lose_unless(f"message_field_{part}", known, fix)
    for name in list(mappings.values.keys() - {"role", "content"}):
        mappings.lose_unless(name, (name,), "A turn's keys reach the template under their own names.")
    roles = entry.take("roles", {}, dict[str, list[str]])
    if any(_role_of(name) != role for role, names in roles.items() for name in names):
        entry.lose("roles", "Roles are read by their usual names, such as human and gpt. Rename them in the data.")
    trained = entry.take("roles_to_train", ["assistant"], list[str])
    if set(map(_role_of, trained)) != {"assistant"} and not entry.translation.config.data.train_on_prompts:
        entry.lose("roles_to_train", "Assistant turns are trained, or with data.train_on_prompts=true all tokens.")
    for key in ("train_on_eos", "train_on_eot"):
        entry.lose_unless(key, ("turn",), "The token that ends each assistant turn is trained, and no other turn's.")
    entry.lose_unless("message_field_training", ("weight",), 'An assistant turn is left out by "weight": 0.')
    if entry.take("field_thinking", "reasoning_content") != entry.take("template_thinking_key", "reasoning_content"):
        entry.lose("field_thinking", "Reasoning reaches the template under the name that it has in the data.")
    own = entry.values.get("chat_template") or entry.values.get("chat_template_jinja")
    entry.take("chat_template")
    return _chosen_template(entry if own else top)


def _chosen_template(keys: Keys) -> str | None:
    name = keys.take("chat_template", "jinja", str)
    text = keys.take("chat_template_jinja", None, str)
    return text if name == "jinja" else named_template(name, keys, "chat_template")


def _role_of(name: str) -> str | None:
    try:
        return turns_of({"role": name, "content": "a"}, "user", "roles")[0].role
    except RowError:
        return None


def _template(keys: Keys, entries: list[Keys], templates: list[str | None]) -> None:
    needed = [(entry, template) for entry, template in zip(entries, templates, strict=True) if template != ANY_TEMPLATE]
    chosen = needed[0][1] if needed else _chosen_template(keys)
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
            entry.lose("type", "It needs another template than the first data set, and a run has one.")
    for key in ("chat_template", "chat_template_jinja"):
        if keys.is_open(key):
            keys.skip(key, "the data's type has a prompt of its own, which is saved with the model instead")


def _paired_tags(tokens: list[str], template: str) -> list[str]:
    """Return the listed tokens that a prompt speaks of as a pair, such as <answer> and </answer>."""
    closed = set(re.findall(r"</([\w:-]+)>", template))
    tags = {tag for name in closed for tag in (f"<{name}>", f"</{name}>")}
    return [token for token in tokens if token in tags]


def _held_out(keys: Keys, sources: list[SourceConfig]) -> None:
    data = keys.translation.config.data
    if data.eval_fraction >= 1:  # a count of rows
        data.max_eval_rows, data.eval_fraction = int(data.eval_fraction), 0.9
    elif data.eval_fraction:
        data.max_eval_rows = EVERY_ROW
    if not (entries := _entries(keys, "test_datasets")):
        return
    held = [source for entry in entries for source in _dataset(entry, keys)[0]]
    keys.translation.reset("data.eval_fraction")
    data.eval_path, data.eval_split, data.max_eval_rows = held[0].path, held[0].split, EVERY_ROW
    if len(sources) > 1:  # the section's own keys then describe the evaluation source alone
        data.columns, data.as_chat, data.input_separator = held[0].columns, held[0].as_chat, held[0].input_separator
    if held != [data.eval_source]:
        keys.lose("test_datasets", "There is one evaluation source, which is read as the training data is.")
