"""Rules on the `data` section."""

import math
from collections.abc import Iterator

from runner.check.rules.base import rule
from runner.check.rules.values import without_effect
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.config.sections.data import (
    COLUMN_ROLES,
    DEFAULT_MAX_EVAL_ROWS,
    DEFAULT_SHUFFLE_BUFFER,
)
from runner.config.storage import changed_keys
from runner.core.errors import did_you_mean
from runner.data.readers.paths import DEMO
from runner.specs.rendering import RESERVED_TEMPLATE_ARGUMENTS

# The kinds of row that `data.threshold` decides on: those of KTO and of SFT.
_JUDGES_BY_THRESHOLD = ("labels", "completions")


@rule("stream-needs-max-steps")
def stream_needs_max_steps(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.streaming` is on and `train.max_steps` is not set."""
    if config.data.streaming and config.train.max_steps is None:
        yield Problem(
            "A stream's length is unknown, so epochs cannot say when to stop or how to schedule the learning rate.",
            "train.max_steps=1000 or data.streaming=false",
        )


@rule("stride-below-max-length")
def stride_below_max_length(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """In pretraining, `data.stride` is not below `data.max_length`."""
    data = config.data
    if config.rl_method.row_kind == "text" and data.overlap >= data.max_length:
        yield Problem(
            f"Windows of data.max_length={data.max_length} tokens that overlap by data.stride={data.overlap} "
            "would never move on.",
            f"data.stride={data.max_length // 8}",
        )


@rule("max-prompt-length")
def max_prompt_length(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.max_prompt_length` is not below `data.max_length`."""
    data = config.data
    if data.max_prompt_length is not None and data.max_prompt_length >= data.max_length:
        yield Problem(
            f"A prompt of data.max_prompt_length={data.max_prompt_length} tokens leaves no room for an answer "
            f"within data.max_length={data.max_length}.",
            f"data.max_prompt_length={data.max_length // 2}",
        )


@rule("data-key-without-effect")
def data_key_without_effect(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A `data` key is set that this run would ignore, such as `data.stride` outside pretraining."""
    data = config.data
    is_text = config.rl_method.row_kind == "text"
    if data.stride is not None and not is_text:
        yield Problem("data.stride applies only to rl_method=pretrain, which splits documents.", "data.stride=null")
    if is_text and data.max_prompt_length is not None:
        yield Problem("Pretraining has no prompts for data.max_prompt_length to cut.", "data.max_prompt_length=null")
    if is_text and data.system:
        yield Problem("Pretraining has no prompts to put a system text before.", "data.system=null")
    if is_text and data.overlong not in ("auto", "drop"):
        yield Problem(
            f"Pretraining splits long documents into windows, so data.overlong={data.overlong} never applies.",
            "data.overlong=auto",
        )
    if data.train_on_prompts and data.max_prompt_length is not None:
        yield Problem(
            "With data.train_on_prompts a row is one text, with no prompt for data.max_prompt_length to cut.",
            "data.max_prompt_length=null",
        )
    fixes = {
        "chat_template_kwargs": "'data.chat_template_kwargs={}'",
        "fold_system": "data.fold_system=false",
        "mask_answer_prefix": "data.mask_answer_prefix=false",
    }
    chat_keys = changed_keys(data, *fixes)
    if is_text and chat_keys:
        yield Problem(
            f"Pretraining applies no chat template, so data.{chat_keys[0]} has no effect.", fixes[chat_keys[0]]
        )
    if data.shuffle_buffer != DEFAULT_SHUFFLE_BUFFER and not (data.streaming and data.shuffle):
        yield Problem(
            "data.shuffle_buffer applies only to a stream that is shuffled.",
            f"data.shuffle_buffer={DEFAULT_SHUFFLE_BUFFER}",
        )
    if data.max_eval_rows != DEFAULT_MAX_EVAL_ROWS and not data.evaluates:
        yield Problem(
            "data.max_eval_rows bounds an evaluation that is turned off.",
            f"data.eval_fraction=0.1 or data.max_eval_rows={DEFAULT_MAX_EVAL_ROWS}",
        )
    if data.eval_source is not None and data.eval_fraction not in (0, type(data).eval_fraction):
        key = "data.eval_split"
        if data.eval_path:
            key = "data.eval_path"
        yield Problem(
            f"{key} gives the evaluation rows, so data.eval_fraction={data.eval_fraction} holds none out.",
            f"{key}=null or data.eval_fraction=0",
        )


@rule("column-roles")
def column_roles(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.columns` names an unknown role, or gives one column two roles."""
    for source in config.data.sources:
        for role, column in source.columns.items():
            first = next(other for other, mapped in source.columns.items() if other == role or mapped == column)
            if role not in COLUMN_ROLES:
                fix = f"data.columns.ROLE={column}"
                if column in COLUMN_ROLES:  # written backwards
                    fix = f"data.columns.{column}={role}"
                yield Problem(
                    f"data.columns.{role} is not a role.{did_you_mean(role, COLUMN_ROLES)} "
                    f"The roles are {', '.join(COLUMN_ROLES)}.",
                    fix,
                )
            elif column and first != role and "group" not in (first, role):  # any column may also group the rows
                yield Problem(f"The column {column} is both the {first} and the {role}.", f"data.columns.{role}=OTHER")


@rule("data-mix")
def data_mix(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """An entry of `data.mix` lacks a path or a positive weight, or `data.path` or one of its options is also set."""
    data = config.data
    if not data.mix:
        return
    example = "'data.mix=[{path:a.jsonl,weight:3},{path:b.jsonl,weight:1}]'"
    if not all(source.path for source in data.mix):
        yield Problem("An entry of data.mix has no path.", example)
    weights = [source.weight for source in data.mix]
    if any(weight is not None for weight in weights) and not all(w and 0 < w < math.inf for w in weights):
        yield Problem("Either every entry of data.mix has a weight above 0, or none has one.", example)
    if data.path != DEMO:
        yield Problem("data.mix takes the place of data.path, which would not be read.", f"data.path={DEMO}")

    path_keys = ["config", "split", "revision"]
    if not data.eval_path:  # with an evaluation file, these describe that file
        path_keys += ["columns", "as_chat", "input_separator", "winner_values", "eval_split"]
        path_keys += ["label_values", "threshold", "transform", "dataset_info"]
    for key in changed_keys(data, *path_keys):
        fix = f"'data.mix=[{{path:...,{key}:...}}]'"
        if key == "eval_split":
            fix = "data.eval_path=FILE"
        yield Problem(f"data.{key} describes data.path, which data.mix takes the place of.", fix)


@rule("what-is-trained")
def what_is_trained(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.history=per_turn` or `data.train_on_prompts` is set for a method other than SFT, or both are set."""
    data = config.data
    method = config.rl_method
    if data.history == "per_turn" and method.row_kind != "completions":
        yield Problem(
            "data.history=per_turn makes a sequence of each answer in a chat, which only SFT can add up. "
            f"rl_method={method.name} reads each prompt in its inference context already.",
            "data.history=final or rl_method=sft",
        )
    if data.train_on_prompts and method.row_kind != "completions":
        yield Problem(
            f"data.train_on_prompts adds the prompt to SFT's loss, and rl_method={method.name} has no such loss.",
            "data.train_on_prompts=false or rl_method=sft",
        )
    if data.train_on_prompts and data.history == "per_turn":
        yield Problem(
            "With data.history=per_turn, data.train_on_prompts would train a chat's start once for every turn.",
            "data.train_on_prompts=false or data.history=auto",
        )


@rule("chat-template-kwargs")
def chat_template_kwargs(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.chat_template_kwargs` sets an argument of `apply_chat_template` that Espalier sets itself."""
    for key in config.data.chat_template_kwargs:
        if key in RESERVED_TEMPLATE_ARGUMENTS:
            yield Problem(
                f"data.chat_template_kwargs.{key} is an argument of apply_chat_template itself, which the run sets.",
                "'data.chat_template_kwargs={}'",
            )


@rule("winner-values")
def winner_values(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.winner_values` does not hold exactly two different values."""
    for source in config.data.all_sources:
        values = source.winner_values
        if values and not len(values) == len(set(values)) == 2:
            yield Problem(
                "winner_values holds two values: the one for the first answer, then the one for the second.",
                "'data.winner_values=[1,2]'",
            )
            return


@rule("label-values")
def label_values(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.label_values` does not hold exactly two different values."""
    for source in config.data.all_sources:
        values = [value.strip().casefold() for value in source.label_values]
        if values and not len(values) == len(set(values)) == 2:
            yield Problem(
                "label_values holds two different values: the one for a good answer, then the one for a bad answer.",
                "'data.label_values=[liked,disliked]'",
            )
            return


@rule("feedback-key-without-effect")
def feedback_key_without_effect(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.threshold` is set for a method that does not sort answers into good and bad, or `data.pairs` is
    set for a method that does not train on pairs.
    """
    method = config.rl_method
    if method.row_kind not in _JUDGES_BY_THRESHOLD:
        why = f"with rl_method={method.name}, which does not sort answers into good and bad ones"
        yield from without_effect("data.", config.data, ["threshold"], why, "rl_method=kto")
    if method.row_kind != "pairs":
        why = f"with rl_method={method.name}, which does not train on pairs"
        yield from without_effect("data.", config.data, ["pairs"], why, "rl_method=dpo")


@rule("mix-threshold", warns=True)
def mix_threshold(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """An entry of `data.mix` has a `threshold` that this method ignores. Other jobs of a sweep may need it."""
    method = config.rl_method
    if method.row_kind not in _JUDGES_BY_THRESHOLD and any(each.threshold is not None for each in config.data.mix):
        yield Problem(
            f"A threshold in data.mix does not change what rl_method={method.name} trains on.",
            "remove it, unless other jobs of a sweep use it",
        )


@rule("dedupe-needs-all-rows")
def dedupe_needs_all_rows(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.dedupe` is combined with `data.streaming`."""
    if config.data.streaming and config.data.dedupe != "none":
        yield Problem(
            f"data.dedupe={config.data.dedupe} has to see every row before training, and a stream is read as it goes.",
            "data.streaming=false or data.dedupe=none",
        )


@rule("data-encoding")
def data_encoding(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """An `encoding` key names an unknown text encoding, or is set for a source that the run does not have."""
    data = config.data
    named = [("data.encoding", data.encoding), ("data.eval_encoding", data.eval_encoding)]
    named += [("retain.encoding", config.retain.encoding), *(("encoding in data.mix", s.encoding) for s in data.mix)]
    for key, encoding in named:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            yield Problem(
                f"There is no text encoding named {encoding}.", f"correct {key}: cp1252, cp1251 and gbk are such names"
            )
    if data.eval_encoding and data.eval_source is None:
        yield Problem("data.eval_encoding has no effect without an evaluation source.", "data.eval_encoding=null")
    if config.retain.encoding and not config.retain.path:
        yield Problem("retain.encoding has no effect without retain.path.", "retain.encoding=null")
