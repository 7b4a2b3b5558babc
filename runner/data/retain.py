"""The prompts on which forgetting is measured, and the separate ones on which it is prevented."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from runner.config.schema import RunConfig
from runner.config.sections.data import DataConfig, SourceConfig
from runner.core.errors import Refusal, RowError
from runner.core.hashing import digest
from runner.data.layouts.detection import UnfitColumns
from runner.data.layouts.examples import Example
from runner.data.records import Place, Tally
from runner.data.sources import Source
from runner.rendering.messages import TextOrDicts, TextOrMessages, as_plain
from runner.rendering.renderer import Renderer
from runner.specs.from_config import rendering_spec

Purpose = Literal["measuring", "training"]

BUILT_IN_FILE = Path(__file__).with_name("retain.jsonl")
MAX_ROWS = 2000  # of a user's file, which may be a whole data set
TEXT_OPENING_TOKENS = 32  # of a row of raw text, which the model then continues


class RetainPrompt(NamedTuple):
    text: TextOrDicts
    ids: list[int]


def purpose_of(prompt: TextOrDicts) -> Purpose:
    """Return what a prompt is used for. Its text alone decides, so no edit of a file moves it to the other side."""
    return "measuring" if int(digest(prompt), 16) % 2 else "training"


@contextmanager
def _naming_the_retain_key() -> Iterator[None]:
    """The readers ask for `data.encoding`, which describes the training data and so would not help here."""
    try:
        yield
    except Refusal as error:
        if "data.encoding" not in str(error):
            raise
        own = str(error).replace("data.encoding", "retain.encoding")
        raise Refusal(f"{own} For retain.path, that key takes the place of data.encoding.") from None


def retain_source(path: str, data: DataConfig, encoding: str | None = None) -> Source:
    """Return the file as a source of prompts, whatever else its rows hold. `data` is the run's section."""
    shared = {key: getattr(data, key) for key in ("chat_template_kwargs", "fold_system", "skip_bad_rows")}
    reading = DataConfig(path=path, as_chat=None, encoding=encoding, **shared)
    source = Source(reading.sources[0], reading, "prompts")
    try:
        with _naming_the_retain_key():
            source.check_layouts()
    except UnfitColumns:
        try:
            source = Source(SourceConfig(path=path), reading, "text")
            source.check_layouts()
        except Refusal:
            raise Refusal(
                f"retain.path={source.name} needs a column named prompt, question, messages or text. Rename its column."
            ) from None
    return source


def user_prompts(
    path: str, data: DataConfig, tokenizer: Any, purpose: Purpose, encoding: str | None = None
) -> list[RetainPrompt]:
    """Return the prompts in `retain.path` that serve this purpose, in an order set by their text.

    Plain strings become a user's turn if the run's own strings do.
    """
    renderer, source = Renderer(tokenizer, rendering_spec(data)), retain_source(path, data, encoding)
    if data.as_chat and source.kind == "prompts":
        source.spec = replace(source.spec, as_chat=True)
    with _naming_the_retain_key():
        examples = list(islice(source.examples(renderer.has_template, Tally()), MAX_ROWS))
    prompts = {}
    for place, example in examples:
        given = example.answers[0] if example.form == "text" else example.prompt
        text = as_plain(given)
        if text and purpose_of(text) == purpose:
            ids = _prompt_ids(renderer, source, place, example, given)
            shown = tokenizer.decode(ids, skip_special_tokens=True) if example.form == "text" else text
            prompts[digest(text)] = RetainPrompt(shown, ids)
    fitting = [prompts[key] for key in sorted(prompts) if 0 < len(prompts[key].ids) < data.max_length]
    if not fitting:
        raise Refusal(
            f"retain.path={source.name} leaves no prompt for {purpose}. About half of its prompts measure forgetting "
            "and the others prevent it, so give it about 100, each within data.max_length."
        )
    return fitting


def check_retain_file(config: RunConfig, tokenizer: Any) -> None:
    """Refuse a `retain.path` that has no prompts for what the run will do with it."""
    user_prompts(str(config.retain.path), config.data, tokenizer, "measuring", config.retain.encoding)
    if config.retain.weight:
        user_prompts(str(config.retain.path), config.data, tokenizer, "training", config.retain.encoding)


def _prompt_ids(renderer: Renderer, source: Source, place: Place, example: Example, text: TextOrMessages) -> list[int]:
    try:
        ids = renderer.render_prompt(text, example.template_arguments).ids
    except RowError as error:
        raise Refusal(f"{source.describe(place)}: {error}.") from None
    return ids[:TEXT_OPENING_TOKENS] if example.form == "text" else ids


def built_in_prompts(data: DataConfig, tokenizer: Any, purpose: Purpose) -> list[RetainPrompt]:
    """Return the built-in chat prompts for this purpose. A model gets none without a template that can spell them."""
    if not tokenizer.chat_template:
        return []
    try:
        prompts = user_prompts(str(BUILT_IN_FILE), replace(data, max_length=DataConfig.max_length), tokenizer, purpose)
    except Refusal:  # a template that accepts only the run's own kind of chat
        return []
    # Some tokenizers name their end-of-text token as the unknown one, and never need it.
    unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id, tokenizer.bos_token_id}
    spelled = [prompt for prompt in prompts if unknown.isdisjoint(prompt.ids)]
    return spelled if 2 * len(spelled) > len(prompts) else []
