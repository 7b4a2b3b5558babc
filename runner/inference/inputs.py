"""Reads the prompts that `generate` answers, from a data file or as the user typed them."""

import json
import logging
import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from runner.core.errors import Refusal, RowError
from runner.core.image_files import ImageError
from runner.core.images import ImageFile, has_images
from runner.core.prompt import Prompt
from runner.data.layouts.examples import Example
from runner.data.layouts.turns import parse_chat
from runner.data.readers.files import File
from runner.data.records import Place, Tally
from runner.data.sources import Source
from runner.inference.images import images_by_prompt
from runner.inference.output_file import is_file_of_answers
from runner.inference.prompting import PROMPT_KEYS, Prompter
from runner.rendering.messages import Message, TextOrDicts, TextOrMessages, as_plain
from runner.specs.data import SourceSpec
from runner.specs.from_config import data_spec_from_keys
from runner.specs.frozen import FrozenMap
from runner.specs.rendering import RenderingSpec

log = logging.getLogger(__name__)

# The keys of `data` that say how a file is read. The others are about training.
READING_KEYS = (
    *("config", "split", "revision", "encoding", "text_unit", "skip_bad_rows", "max_rows"),
    *("transform", "dataset_info", "columns", "as_chat", "max_pixels"),
    *PROMPT_KEYS,
)
# The roles of columns that are no part of a prompt.
_TRAINING_ROLES = (
    *("chosen", "rejected", "completion", "first", "second", "answers"),
    *("label", "margin", "winner", "score", "rank", "group"),
)


@dataclass(frozen=True, kw_only=True)
class PromptRow:
    """One prompt, ready to be answered, with the row that it came from."""

    number: int  # its line or row in the file
    prompt: TextOrMessages  # with the row's system text, history and input worked in
    rendered: Prompt
    template_arguments: dict[str, Any] = field(default_factory=dict)  # the row's own, tools included
    columns: dict[str, Any] = field(default_factory=dict)  # the row as it was read
    reward_columns: dict[str, Any]  # the row as online RL gives it to rewards


class PromptSpool:
    """Holds checked rows in a temporary file, so that the input is read once and memory does not grow with it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__
        self._count = 0
        self.has_images = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._file.close()

    def __len__(self) -> int:
        return self._count

    def append(self, row: PromptRow) -> None:
        """Add a row. All rows are added before the first is read."""
        pickle.dump(row, self._file)
        self._count += 1
        self.has_images |= has_images(row.rendered.ids)

    def __iter__(self) -> Iterator[PromptRow]:
        """Yield the rows from the first on. Only one iteration can be under way at a time."""
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)


def any_has_images(rows: PromptSpool | Sequence[PromptRow]) -> bool:
    """True if the prompt of any row has an image."""
    if isinstance(rows, PromptSpool):
        return rows.has_images
    return any(has_images(row.rendered.ids) for row in rows)


def typed_rows(
    prompter: Prompter, prompts: Sequence[TextOrDicts], chat: bool | None, system: str | None, images: Any = None
) -> list[PromptRow]:
    """Return a row for each prompt that was given as text or as turns. Refuse one that cannot be rendered.

    `images` are for the prompts as `images_by_prompt` says, and go where those of a row's column would.
    """
    files_by_prompt = images_by_prompt(images, len(prompts))
    if any(files_by_prompt):
        prompter.check_sees_images()
        if chat is False:
            raise Refusal("Only a chat can hold an image. Remove --no-chat.")
    chat = prompter.should_use_chat(chat, system)
    if system is None:
        system = prompter.system
    rows = []
    for number, (given, files) in enumerate(zip(prompts, files_by_prompt, strict=True), start=1):
        try:
            prompt = _with_system(given, system, files, chat=chat)
            if isinstance(prompt, list) and any(turn.images for turn in prompt):
                prompter.check_sees_images()
            rendered = prompter.render(prompt, chat=False)
        except RowError as error:
            fix = " For plain text, remove --system and add --no-chat."
            if files or isinstance(error, ImageError):
                fix = ""
            raise Refusal(f"A prompt cannot be used: {error}.{fix}") from error
        reward_columns = {"prompt": as_plain(prompt)}
        rows.append(PromptRow(number=number, prompt=prompt, rendered=rendered, reward_columns=reward_columns))
    return rows


def _with_system(prompt: TextOrDicts, system: str | None, images: Sequence[ImageFile], *, chat: bool) -> TextOrMessages:
    """Return a prompt as plain text or as turns, with `system` before it as training puts `data.system`.

    With `images` it is always turns.
    """
    if isinstance(prompt, str) and not chat and not images:
        if system:
            return f"{system}\n\n{prompt}"
        return prompt
    turns = parse_chat(prompt, "user", "the prompt", Path.cwd(), images)
    if system and turns[0].role != "system":
        return [Message("system", system), *turns]
    return turns


def open_input(prompter: Prompter, path: str, data: Mapping[str, Any], chat: bool | None, system: str | None) -> Source:
    """Return the source of the prompts at `path`, and set the prompter's rendering to go with it.

    `data` holds the user's `READING_KEYS`. Of the run's own keys, those that shape a prompt apply, and those that
    describe its training file, such as `data.transform`, do not.
    """
    inherited = prompter.prompt_keys | {"max_pixels": prompter.data.rendering.max_pixels}
    if is_file_of_answers(Path(path).expanduser()):  # its prompts have their system text already
        del inherited["system"]
    keys = {**inherited, **data, "path": path}
    if system is not None:
        if data.get("system") is not None:
            raise Refusal("--system and data.system both give the system text. Remove one of the two.")
        keys["system"] = system or None
    reading = data_spec_from_keys(keys)
    if chat is None:
        chat = reading.sources[0].as_chat
    as_chat: bool | None = prompter.should_use_chat(chat, system)
    if chat is None and not as_chat:  # the run may have left it to each file's columns
        as_chat = prompter.data.sources[0].as_chat
    prompter.set_rendering(reading.rendering)

    spec = replace(
        reading.sources[0],
        as_chat=as_chat,
        max_rows=None,  # `file_rows` counts the rows
        separator_is_inherited="input_separator" not in data,
    )
    training_columns = dict(prompter.data.sources[0].columns)
    # A run that left its file's images unread has a model that can be shown those of this one.
    if training_columns.get("images", "") is None and prompter.renderer.sees_images:
        del training_columns["images"]
    return _guess_columns(spec, reading.rendering, training_columns)


def _guess_columns(spec: SourceSpec, rendering: RenderingSpec, training_columns: Mapping[str, str | None]) -> Source:
    """Return the `Source` of the prompts, with the columns that the user named or else the first guess that fits.

    The guesses are the run's own columns, those without its answers, the detected ones, and raw text to continue.
    """
    found = Source(spec, "prompts", rendering)
    # A file of answers may still hold the run's columns, but its `prompt` is what was made of them.
    if spec.columns or any(map(is_file_of_answers, local_files(found))):
        return found

    for_prompts = {role: name for role, name in training_columns.items() if role not in _TRAINING_ROLES or name is None}
    guesses: list[Mapping[str, str | None]] = [training_columns, for_prompts, {}, {"prompt": "text"}]
    for columns in guesses:
        with suppress(Refusal):
            source = Source(replace(spec, columns=FrozenMap(columns)), "prompts", rendering)
            source.check_layouts()
            return source
    return found


def local_files(source: Source) -> list[Path]:
    """Return the paths of the source's files that are on this machine."""
    paths = [Path(part.path) for part in source.parts if isinstance(part, File)]
    return [path for path in paths if path.is_absolute() and path.is_file()]


def file_rows(prompter: Prompter, source: Source, max_rows: int | None) -> Iterator[PromptRow]:
    """Yield up to `max_rows` rendered rows of the source, and then log what was noticed in reading them."""
    tally = Tally()
    for place, example, columns in islice(_examples_with_columns(prompter, source, tally), max_rows):
        try:
            rendered = prompter.render(example.prompt, chat=False, arguments=example.template_arguments)
            context = prompter.generator.context
            if len(rendered) >= context:
                raise RowError(
                    f"its prompt has {len(rendered)} tokens, and the model reads {context} at most. Shorten it"
                )
        except RowError as error:
            source.reject(place, error, tally)
            continue
        _, number = place
        yield PromptRow(
            number=number,
            prompt=example.prompt,
            rendered=rendered,
            template_arguments=example.template_arguments,
            columns=columns,
            reward_columns=json.loads(example.extras),
        )
    for note in source.notes(tally):
        log.info("%s", note)


def _examples_with_columns(
    prompter: Prompter, source: Source, tally: Tally
) -> Iterator[tuple[Place, Example, dict[str, Any]]]:
    """Yield the place and the example of each row that has a prompt, with the row's columns as JSON values."""
    for chunk in source.chunks(prompter.renderer.has_template, tally):
        for record in chunk.records:
            for place, example in source.parse_chunk(replace(chunk, records=[record]), tally):
                if not example.prompt:  # what is left of a row that was skipped
                    continue
                _, row = record
                assert not isinstance(row, RowError), "a record that could not be read gives no example"
                yield place, example, _json_columns(row, example)
                break  # a logged request with several choices gives an example for each, all with one prompt


def _json_columns(row: dict[str, Any], example: Example) -> dict[str, Any]:
    """Return a row's columns as JSON values, with absolute paths for whatever named or held its images."""
    if example.images:
        with_paths = json.loads(example.extras)
        del with_paths["prompt"]  # it is the finished prompt, and not the row's column
        row = {name: with_paths.get(name, _without_bytes(cell)) for name, cell in row.items()}
    # An empty cell of a table is NaN, which JSON cannot spell.
    return dict(json.loads(json.dumps(row, default=str), parse_constant=lambda _: None))


def _without_bytes(cell: Any) -> Any:
    """Return a cell as JSON values, with null for any bytes in it."""
    return json.loads(json.dumps(cell, default=lambda value: None if isinstance(value, bytes) else str(value)))
