"""`chat`: a conversation with a saved model in the terminal."""

import json
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from runner.core.console import logging_to, printable
from runner.core.errors import Refusal, RowError
from runner.core.prompt import Prompt
from runner.inference.prompting import Decoding, Prompter, open_prompter
from runner.methods.grpo import GRPO
from runner.rendering.messages import MessageDict
from runner.rendering.tool_schemas import tools_of
from runner.rollout.generator import Callbacks, Episode

log = logging.getLogger(__name__)

HELP = (
    "/reset forgets the conversation, /undo its last exchange, /system TEXT sets the system turn, /exit or Ctrl-D "
    "leaves. Ctrl-C stops an answer. End a line with \\ to go on in the next."
)
MOST_TOOL_ROUNDS = 8


def chat(
    path: Path, *, system: str | None = None, tools: Sequence[str] = (), trust_code: bool = False, **decoding: Any
) -> None:
    """An entry of `tools` is a function, which is called, or a .json file of schemas, whose results the user types."""
    how, answers = Decoding(**{"max_new_tokens": 1024, **decoding}), sys.stdout
    with logging_to(), redirect_stdout(sys.stderr):
        prompter = open_prompter(path, trust_code=trust_code)
        if not prompter.renderer.has_template:
            raise Refusal("This model has no chat template, so it cannot chat. `generate` lets it continue a text.")
        if not prompter.is_chat:
            log.warning("This model was trained on plain text, and a chat puts your words in its template.")
        conversation = Conversation(prompter, how, answers, system, Tools(prompter, tools) if tools else None)
        log.info("%s", HELP)
        while (said := _typed("> ", answers)) is not None and said.strip() not in ("/exit", "/quit"):
            conversation.take(said)


class Tools:
    def __init__(self, prompter: Prompter, entries: Sequence[str]) -> None:
        from runner.rollout.tools import Toolbox

        schema_files = [entry for entry in entries if entry.lower().endswith(".json")]
        self.toolbox = Toolbox(GRPO(tools=[entry for entry in entries if entry not in schema_files]))
        described = [schema for entry in schema_files for schema in _schemas(Path(entry))]
        self.typed = {schema.get("function", {}).get("name") for schema in described}
        self.schemas = [*self.toolbox.schemas, *described]
        prompter.renderer.check_tool_calls(prompter.stop_ids)

    def result(self, name: str, arguments: dict[str, Any], out: TextIO) -> str | None:
        """None when the user's input has ended."""
        from runner.rollout.tools import Session

        if name in self.typed:
            return _typed(printable(f"{name} returns> "), out)
        session = Session(self.toolbox, lambda: False)
        try:
            result = session.call(name, arguments)[0]
        finally:
            session.close()
        log.info("%s returns: %s", name, result)
        return result


class Conversation:
    def __init__(self, prompter: Prompter, how: Decoding, out: TextIO, system: str | None, tools: Tools | None) -> None:
        self.prompter, self.how, self.out, self.system, self.tools = prompter, how, out, system, tools
        self.exchanges: list[list[MessageDict]] = []  # each starts with a user's turn
        self.context, self._answers = prompter.generator.context, 0

    def take(self, said: str) -> None:
        word, _, rest = said.strip().partition(" ")
        if word == "/reset":
            self.exchanges.clear()
        elif word == "/undo":
            del self.exchanges[-1:]
        elif word == "/system":
            self.system = rest.strip() or None
        elif word.startswith("/") and word[1:].isalpha() and not rest:
            log.info("%s", HELP)
        elif word:
            self.exchanges.append([{"role": "user", "content": said}])
            try:
                self._reply()
            except RowError as error:
                self.exchanges.pop()
                log.warning("That turn was not used: %s.", error)

    def _reply(self) -> None:
        for _ in range(MOST_TOOL_ROUNDS):
            prompt = self._prompt()
            answer = self._stream(prompt)
            self.exchanges[-1].append(turn := self._turn(prompt, answer))
            if not (self.tools and turn.get("tool_calls")):
                return
            for function in (call["function"] for call in turn["tool_calls"]):
                if (result := self.tools.result(function["name"], function["arguments"], self.out)) is None:
                    raise RowError("a tool call got no result")
                self.exchanges[-1].append({"role": "tool", "name": function["name"], "content": result})
        log.warning("The model has called tools %d times in a row, and it is your turn.", MOST_TOOL_ROUNDS)

    def _prompt(self) -> Prompt:
        """The oldest exchanges go until there is room to answer."""
        arguments = {"tools": self.tools.schemas} if self.tools else None
        room = min(self.how.max_new_tokens, self.context / 4)
        for first in range(len(self.exchanges)):
            turns = [turn for exchange in self.exchanges[first:] for turn in exchange]
            prompt = self.prompter.render(turns, chat=True, system=self.system, arguments=arguments)
            if len(prompt) + room <= self.context:
                break
        if len(prompt) >= self.context:
            raise RowError(f"it has {len(prompt)} tokens, and the model reads {self.context} at most")
        if first:
            del self.exchanges[:first]
            log.warning(
                "The model reads %d tokens at most, so the start of the conversation is forgotten.", self.context
            )
        return prompt

    def _stream(self, prompt: Prompt) -> Episode:
        shown = ""

        def show(episode: Episode, *, is_whole: bool = False) -> None:
            nonlocal shown
            # A character may take several tokens, and a token's text may depend on the one before it.
            text = self.prompter.text(episode.ids)
            text = text if is_whole else text.rstrip("\ufffd")
            print(printable(text[len(shown) :]), end="\n" if is_whole else "", file=self.out, flush=True)
            shown = text

        with _interruption() as interrupted:
            callbacks = Callbacks(on_token=show, cancelled=interrupted.is_set)
            (answer,) = self.prompter.answer([prompt], self.how, first=self._answers, callbacks=callbacks)
        show(answer, is_whole=True)
        self._answers += 1
        if answer.ending == "length":
            log.warning("The answer was cut off. --max-new-tokens is %d.", self.how.max_new_tokens)
        return answer

    def _turn(self, prompt: Prompt, answer: Episode) -> MessageDict:
        from runner.rendering.parsing import MalformedCall

        if self.tools and not answer.cut_off:
            try:
                message = self.prompter.renderer.parse_message(
                    prompt.ids, answer.ids, self.tools.schemas, self.prompter.stop_ids
                )
                return {**message, "role": "assistant"}
            except MalformedCall as error:
                log.warning("Its tool call cannot be read: %s", error)
        return {"role": "assistant", "content": self.prompter.text(answer.ids)}


def _schemas(file: Path) -> list[dict[str, Any]]:
    try:
        return tools_of(json.loads(file.expanduser().read_bytes()))
    except (OSError, ValueError, RowError) as error:
        raise Refusal(f"--tool {file} is not a JSON list of tool schemas: {error}") from error


def _typed(prompt: str, out: TextIO) -> str | None:
    """One turn, or None at the end of the input. Only a terminal gets a prompt, and line editing."""
    is_terminal, lines = sys.stdin.isatty(), list[str]()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401
    try:
        with redirect_stdout(out if out.isatty() else sys.stderr):
            while (line := input(("  " if lines else prompt) if is_terminal else "")).endswith("\\"):
                lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines) or None
    return "\n".join([*lines, line])


@contextmanager
def _interruption() -> Iterator[threading.Event]:
    """Ctrl-C sets the event instead of raising, so that the answer so far stays."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return
    before = signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, before)
