"""`generate`: answers prompts, or those of a data file, with a saved model."""

import fcntl
import json
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rich.progress import MofNCompleteColumn, Progress

from runner.core.console import CONTROL_CHARACTERS, console, logging_to
from runner.core.errors import Refusal, RowError, counted
from runner.core.files import is_foreign
from runner.core.prompt import Prompt
from runner.data.records import Tally
from runner.data.sources import Source
from runner.inference.prompting import PROMPT_KEYS, Decoding, Prompter, open_prompter
from runner.rendering.messages import TextOrDicts, as_plain
from runner.specs.data import SourceSpec
from runner.specs.from_config import data_spec_from_keys
from runner.specs.frozen import FrozenMap
from runner.specs.rendering import RenderingSpec

log = logging.getLogger(__name__)

BATCH_SIZE = 64  # prompts, whose answers are written together
ANSWERS_PATTERN = r'\{"row": \d+, "prompt": '  # how a file of answers begins
# The keys of `data` that say how a file is read. The others are about training.
READING_KEYS = (
    *("config", "split", "revision", "columns", "as_chat", "encoding", "text_unit", "skip_bad_rows", "max_rows"),
    *PROMPT_KEYS,
)


class PromptRow(NamedTuple):
    """One row of the input file, ready to be answered."""

    number: int
    prompt: TextOrDicts  # as the output repeats it
    rendered: Prompt


def generate(
    path: Path,
    prompts: Sequence[TextOrDicts],
    *,
    chat: bool | None = None,
    system: str | None = None,
    trust_code: bool = False,
    **decoding: Any,
) -> list[str]:
    """Return the answer of the saved model at `path` to each prompt, which is text or a list of turns.

    With `chat` left open, text becomes a user's turn if it did in training.
    """
    settings = Decoding(**decoding)
    for prompt in prompts:
        if not prompt or (isinstance(prompt, str) and not prompt.strip()):
            raise Refusal("A prompt is empty. Give the model some text to answer.")
    with logging_to(), redirect_stdout(sys.stderr):  # standard output carries the answers only
        prompter = open_prompter(path, trust_code=trust_code)
        chat = prompter.should_use_chat(chat, system)
        try:
            encoded = [prompter.render(prompt, chat=chat, system=system) for prompt in prompts]
        except RowError as error:
            fix = "For plain text, remove --system and add --no-chat."
            raise Refusal(f"A prompt cannot be used: {error}. {fix}") from error
        answers = prompter.answer(encoded, settings)
        if any(answer.cut_off for answer in answers):
            log.warning("An answer was cut off. --max-new-tokens is %d.", settings.max_new_tokens)
    return [prompter.decode(answer.ids) for answer in answers]


def generate_file(
    path: Path,
    source: str,
    output: Path | None = None,
    *,
    data: Mapping[str, Any] | None = None,
    chat: bool | None = None,
    system: str | None = None,
    trust_code: bool = False,
    **decoding: Any,
) -> None:
    """Answer each row of `source`, and write a JSON line for it to `output` or to standard output.

    `data` holds keys of the config's `data` section that say how `source` is read.
    """
    settings = Decoding(**decoding)
    data = dict(data or {})
    for key in data:
        if key not in READING_KEYS:
            raise Refusal(f"data.{key} has no effect on generate. It reads data.{', data.'.join(READING_KEYS)}.")
    if output and output.expanduser().resolve() == Path(source).expanduser().resolve():
        raise Refusal("--output would overwrite --input. Name another file.")

    with _open_output(output) as out, logging_to(), redirect_stdout(sys.stderr):
        prompter = open_prompter(path, trust_code=trust_code)
        reading = data_spec_from_keys({**prompter.prompt_keys, **data, "path": source})
        if chat is None:
            chat = reading.sources[0].as_chat
        as_chat: bool | None = prompter.should_use_chat(chat, system)
        if chat is None and not as_chat:  # the run may have left it to each file's columns
            as_chat = prompter.data.sources[0].as_chat
        prompter.set_rendering(reading.rendering)

        spec = replace(
            reading.sources[0],
            as_chat=as_chat,
            max_rows=None,  # `_read_prompts` counts the rows
            separator_is_inherited="input_separator" not in data,
        )
        prompts = _open_source(spec, reading.rendering, prompter.data.sources[0].columns)
        rows = _read_prompts(prompter, prompts, system, reading.sources[0].max_rows)
        _write_answers(prompter, rows, settings, out)

        ending = f" to {output}" if output else "."
        log.info("Wrote %s%s", counted(len(rows), "answer"), ending)


def _write_answers(prompter: Prompter, rows: list[PromptRow], decoding: Decoding, out: TextIO) -> None:
    """Answer the rows in batches, and write each batch as soon as it is done."""
    cut_off = 0
    for start in _batch_starts(len(rows), has_bar=console.is_terminal and not out.isatty()):
        batch = rows[start : start + BATCH_SIZE]
        answers = prompter.answer([row.rendered for row in batch], decoding, first=start)
        for row, answer in zip(batch, answers, strict=True):
            text = prompter.decode(answer.ids)
            out.write(_json_line({"row": row.number, "prompt": row.prompt, "answer": text, "cut_off": answer.cut_off}))
        out.flush()
        cut_off += sum(answer.cut_off for answer in answers)
    if cut_off:
        log.warning("%s cut off. --max-new-tokens is %d.", counted(cut_off, "answer"), decoding.max_new_tokens)


def _open_source(spec: SourceSpec, rendering: RenderingSpec, training_columns: Mapping[str, str | None]) -> Source:
    """Return the `Source` of the prompts, with the columns that the user named or else the first guess that fits.

    The guesses are the run's own columns, those without its answers, the detected ones, and raw text to continue.
    """
    found = Source(spec, "prompts", rendering)
    if spec.columns:
        return found

    answers = ("chosen", "rejected", "completion", "label", "margin", "winner")
    for_prompts = {role: name for role, name in training_columns.items() if role not in answers or name is None}
    guesses: list[Mapping[str, str | None]] = [training_columns, for_prompts, {}, {"prompt": "text"}]
    for columns in guesses:
        with suppress(Refusal):
            source = Source(replace(spec, columns=FrozenMap(columns)), "prompts", rendering)
            source.check_layouts()
            return source
    return found


def _read_prompts(prompter: Prompter, source: Source, system: str | None, max_rows: int | None) -> list[PromptRow]:
    """Read, render and return up to `max_rows` rows, so that a bad one is found before the first answer.

    Refuse a source without a usable prompt.
    """
    rows = []
    tally = Tally()
    for place, example in islice(source.examples(prompter.renderer.has_template, tally), max_rows):
        if not example.prompt:  # what is left of a row that was skipped
            continue
        try:
            rendered = prompter.render(example.prompt, chat=False, system=system, arguments=example.template_arguments)
            context = prompter.generator.context
            if len(rendered) >= context:
                raise RowError(
                    f"its prompt has {len(rendered)} tokens, and the model reads {context} at most. Shorten it"
                )
        except RowError as error:
            source.reject(place, error, tally)
        else:
            _, number = place
            rows.append(PromptRow(number, as_plain(example.prompt), rendered))
    for note in source.notes(tally):
        log.info("%s", note)
    if not rows:
        raise Refusal(f"{source.name} has no prompt to answer.")
    return rows


def _batch_starts(total: int, *, has_bar: bool) -> Iterator[int]:
    """Yield the index at which each batch starts, and show the progress between batches."""
    began = time.monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not has_bar, redirect_stdout=False) as bar:
        task = bar.add_task("Answering", total=total)
        for start in range(0, total, BATCH_SIZE):
            yield start
            done = min(start + BATCH_SIZE, total)
            bar.update(task, completed=done)
            if not has_bar:
                left = timedelta(seconds=round((time.monotonic() - began) / done * (total - done)))
                log.info("Answered %d/%d, %s left", done, total, left)


def _json_line(row: dict[str, Any]) -> str:
    """Serialize the row as a JSON line that is safe to print.

    JSON itself escapes only the first 32 control characters, so the others are escaped here.
    """
    return CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(row, ensure_ascii=False)) + "\n"


@contextmanager
def _open_output(output: Path | None) -> Iterator[TextIO]:
    """Yield the stream for the answers: standard output, or NAME.partial, which is renamed once it is complete.

    What was answered before a failure stays in NAME.partial.
    """
    if output is None:
        yield sys.stdout
        return
    output = output.expanduser()
    if output.exists() and not output.is_file():
        raise Refusal(f"--output {output} is not a file. Name one, or leave the flag out for standard output.")
    partial = output.with_name(f"{output.name}.partial")
    _refuse_foreign(output)
    _refuse_foreign(partial)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("a", encoding="utf-8") as file:
            _lock(file, partial, output)
            try:
                file.truncate(0)
                yield file
                file.flush()
            except BaseException:
                if not partial.stat().st_size:
                    partial.unlink()
                raise
            _refuse_foreign(output, f" The answers are in {partial}.")
            partial.replace(output)  # still under the lock, so that no other command can write into it
    except OSError as error:
        raise Refusal(f"Cannot write to {output}: {error}. Free some space there, or name another file.") from error


def _refuse_foreign(path: Path, note: str = "") -> None:
    """Refuse to overwrite a file that `generate` did not write. `note` is added to the message."""
    if is_foreign(path, ANSWERS_PATTERN):
        raise Refusal(f"{path} exists, and `generate` did not write it. Move it away, or name another --output.{note}")


def _lock(file: TextIO, partial: Path, output: Path) -> None:
    """Lock the open `partial` file, or refuse if another command has it. Closing it or a kill frees the lock."""
    refusal = Refusal(f"Another command is writing to {output}. Wait for it, or name another --output.")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise refusal from None
    except OSError:  # some network file systems cannot lock
        pass
    # The last holder may have renamed the file between our opening and our locking it.
    if not (partial.exists() and os.path.samestat(os.fstat(file.fileno()), partial.stat())):
        raise refusal
