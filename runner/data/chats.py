"""A chat example on its way to the template: what is changed first, and which renderings it gets."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.config.data import DataConfig
from runner.data.audit import unread
from runner.data.content import Continued
from runner.data.examples import Example
from runner.data.literal import Literals
from runner.data.render import Rendered, Renderer
from runner.data.templating import Rejected
from runner.data.turns import Turn, is_assistant, is_trained, says_nothing, tools_of


@dataclass(frozen=True)
class Chat:
    prompt: list[Turn]
    answers: list[list[Turn]]
    arguments: dict[str, Any]
    has_literals: bool


class Chats:
    def __init__(self, tokenizer: Any, data: DataConfig) -> None:
        self._tokenizer, self._data, self.renderer = tokenizer, data, Renderer(tokenizer, data)
        self.template = self.renderer.template

    @cached_property
    def literals(self) -> Literals:
        return Literals(self._tokenizer, self.template.frame)

    def prepared(
        self, prompt: list[Turn], answers: list[list[Turn]], arguments: Mapping[str, Any], *, continues: bool = False
    ) -> Chat:
        """Without the stop tokens typed at the end of answers, and with stand-ins for other typed control tokens."""
        prompt, *answers = (self.without_stops(turns) for turns in (prompt, *answers))
        if continues and answers:
            prompt, answers = prompt[:-1], [_continued(prompt[-1], answer) for answer in answers]
        if self._data.fold_system:
            prompt, *answers = map(folded, (prompt, *answers))
        given = {**arguments, "tools": tools_of(arguments["tools"])} if arguments.get("tools") else dict(arguments)
        hidden = self.literals.hidden([prompt, answers, given])
        return Chat(hidden[0], hidden[1], hidden[2], has_literals=hidden != [prompt, answers, given])

    def without_stops(self, turns: list[Turn]) -> list[Turn]:
        strip = self.template.without_stops
        return [{**turn, "content": strip(turn["content"])} if is_assistant(turn) else turn for turn in turns]

    def render(self, example: Example, notes: set[str]) -> tuple[list[Rendered], bool]:
        """The renderings, and whether they hold stand-ins. Adds to `notes`, and raises RowError."""
        assert isinstance(example.prompt, list)
        answers = [_up_to_last_answer(answer, notes) for answer in example.answers if isinstance(answer, list)]
        chat = self.prepared(example.prompt, answers, example.template_arguments, continues=example.continues)
        if chat.has_literals:
            notes.add("Kept as text the control tokens typed inside the messages of {rows}")
        if example.continues:
            notes.add("The prompt ends in an assistant's turn, which the answer continues, in {rows}")
        if not all(any(map(is_trained, answer)) for answer in chat.answers):
            notes.add("Dropped {rows} in which every answer is switched off or empty")
            return [], False
        try:
            rendered = self._renderings(chat, example.continues)
        except Rejected as error:
            turns = chat.prompt + (chat.answers[0] if chat.answers else [])
            if not self.template.accepts(turns, chat.arguments) and self.template.accepts(
                folded(turns), chat.arguments
            ):
                raise Rejected(
                    error.cause, "Move the system text into the user's turn with data.fold_system=true"
                ) from None
            raise
        notes.update(note for each in rendered for _, note in each.notes)
        for answer in chat.answers or [[]]:
            notes |= unread(self.template, chat.prompt + answer, chat.arguments)
        return rendered, chat.has_literals

    def _renderings(self, chat: Chat, continues: bool) -> list[Rendered]:
        if not chat.answers:
            return [self.renderer.prompt(chat.prompt, chat.arguments, continues=continues)]
        if self._data.history == "per_turn":
            return self.renderer.per_turn(chat.prompt, chat.answers[0], chat.arguments)
        return self.renderer.answers(chat.prompt, chat.answers, chat.arguments)


def _up_to_last_answer(answer: list[Turn], notes: set[str]) -> list[Turn]:
    end = max(index for index, turn in enumerate(answer) if is_assistant(turn)) + 1
    if end < len(answer):
        notes.add("Cut the turns after the last assistant turn from {rows}")
    if any(is_assistant(turn) and says_nothing(turn) for turn in answer):
        notes.add("An assistant's turn with no text and no tool call is not trained, in {rows}")
    return answer[:end]


def _continued(opening: Turn, answer: list[Turn]) -> list[Turn]:
    content = Continued.of([str(opening["content"]), str(answer[0]["content"])], [False, True])
    return [{**opening, **answer[0], "content": content}, *answer[1:]]


def folded(turns: list[Turn]) -> list[Turn]:
    """Each system text opens the user's turn that follows it, or else is a user's turn of its own."""
    result: list[Turn] = []
    waiting: list[str] = []
    for turn in turns:
        if turn["role"] == "system":
            waiting += [turn["content"]] if turn["content"].strip() else []
            continue
        if waiting and turn["role"] == "user":
            turn = {**turn, "content": "\n\n".join([*waiting, turn["content"]])}
        elif waiting:
            result.append({"role": "user", "content": "\n\n".join(waiting)})
        result.append(turn)
        waiting = []
    return result + ([{"role": "user", "content": "\n\n".join(waiting)}] if waiting else [])
