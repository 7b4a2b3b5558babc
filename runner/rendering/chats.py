"""A chat example on its way to the template: what is changed first, and which renderings it gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from runner.config.sections.data import DataConfig
from runner.core.errors import RowError
from runner.data.layouts.examples import Example
from runner.data.layouts.turns import Turn, is_assistant, is_trained, says_nothing, tools_of
from runner.rendering.answer_prefix import find_answer_prefix, with_masked_prefix
from runner.rendering.audit import LOST_REASONING, is_lost_to_later_turns, unread
from runner.rendering.content import Continued
from runner.rendering.literal import Literals
from runner.rendering.own_contexts import OwnContexts
from runner.rendering.render import Rendered, Renderer
from runner.rendering.templating import Rejected


@dataclass(frozen=True)
class Chat:
    prompt: list[Turn]
    answers: list[list[Turn]]
    arguments: dict[str, Any]
    has_literals: bool


@dataclass(frozen=True)
class Renderings:
    """The texts that one row is tokenized as."""

    whole: list[Rendered] = field(default_factory=list)  # one for each answer
    turns: list[Rendered] = field(default_factory=list)  # the first answer's turns, each in its own context
    # For each answer, whether `whole` lacks something of a trained turn that the turn's own context would have.
    loses: list[bool] = field(default_factory=list)
    has_literals: bool = False  # whether the texts hold stand-ins


class Chats:
    def __init__(self, tokenizer: Any, data: DataConfig) -> None:
        self._tokenizer, self._data, self.renderer = tokenizer, data, Renderer(tokenizer, data)
        self.template = self.renderer.template

    @cached_property
    def literals(self) -> Literals:
        return Literals(self._tokenizer, self.template.frame)

    @cached_property
    def _masked_prefix(self) -> str:
        if not self._data.mask_answer_prefix:
            return ""
        # The prefix is found from where the answer starts, which a rendering that trains everything does not say.
        return find_answer_prefix(Renderer(self._tokenizer, replace(self._data, train_on_prompts=False)))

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

    def render(self, example: Example, notes: set[str]) -> Renderings:
        """Return the texts of a chat. Adds to `notes`, and raises RowError."""
        assert isinstance(example.prompt, list)
        answers = [_up_to_last_answer(answer, notes) for answer in example.answers if isinstance(answer, list)]
        chat = self.prepared(example.prompt, answers, example.template_arguments, continues=example.continues)
        if chat.has_literals:
            notes.add("Kept as text the control tokens typed inside the messages of {rows}")
        if example.continues:
            notes.add("The prompt ends in an assistant's turn, which the answer continues, in {rows}")
        history = example.prompt[:-1] if example.continues else example.prompt
        if example.answers and not self._data.train_on_prompts and any(map(is_trained, history)):
            notes.add(
                "The earlier answers in the history or the prompt of {rows} are context only, and are not trained; "
                "rl_method=sft trains every answer of a chat that is given as messages"
            )
        if not all(any(map(is_trained, answer)) for answer in chat.answers):
            notes.add("Dropped {rows} in which every answer is switched off or empty")
            return Renderings()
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
        notes.update(self._notes(rendered))
        # A model that does not think is rightly trained on the answers alone. One that does would unlearn it.
        if LOST_REASONING in notes and self._data.history == "auto" and self.template.knows_thoughts:
            raise RowError(
                "the chat template leaves out the reasoning of a trained turn, even as the last one. Turn its thinking "
                "on in data.chat_template_kwargs, choose another model.chat_template, "
                "or train without the reasoning with data.history=final"
            )
        for answer in chat.answers or [[]]:
            notes |= unread(self.template, chat.prompt + answer, chat.arguments)
        if not chat.answers or not self._masked_prefix:
            return rendered
        masked = partial(with_masked_prefix, prefix=self._masked_prefix, trains_prompts=self._data.train_on_prompts)
        return replace(rendered, whole=[*map(masked, rendered.whole)], turns=[*map(masked, rendered.turns)])

    def _renderings(self, chat: Chat, continues: bool) -> Renderings:
        renderer, history = self.renderer, self._data.history
        if not chat.answers:
            prompt = renderer.prompt(chat.prompt, chat.arguments, continues=continues)
            return Renderings([prompt], has_literals=chat.has_literals)
        if history == "per_turn":
            turns = OwnContexts(renderer, chat.prompt, chat.answers[0], chat.arguments).by_turn()
            return Renderings(turns=turns, has_literals=chat.has_literals)

        whole = renderer.answers(chat.prompt, chat.answers, chat.arguments)
        loses = [any(is_lost_to_later_turns(note) for _, note in each.notes) for each in whole]
        if history == "final" or not any(loses):
            return Renderings(whole, has_literals=chat.has_literals)
        # All methods read one entry of the cache, so both forms are kept, and `Fitter` takes the one that it can use.
        turns = OwnContexts(renderer, chat.prompt, chat.answers[0], chat.arguments).by_request() if loses[0] else []
        return Renderings(whole, turns, loses, chat.has_literals)

    @staticmethod
    def _notes(rendered: Renderings) -> set[str]:
        """Return the notes on the texts that can be trained, which an answer that loses something cannot."""
        lossy = {index for index, loses in enumerate(rendered.loses) if loses}
        usable = [each for index, each in enumerate(rendered.whole) if index not in lossy]
        return {note for each in (*usable, *rendered.turns) for _, note in each.notes}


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
