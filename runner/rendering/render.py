"""Chats as text, with the stretches that are trained and notes on what did not arrive."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from runner.config.sections.data import DataConfig
from runner.core.errors import RowError
from runner.data.layouts.turns import Turn, calls, is_assistant, is_trained
from runner.rendering.audit import PER_TURN, losses
from runner.rendering.content import Continued, Parts
from runner.rendering.excerpts import SHORT_CHAT
from runner.rendering.marks import MarkedChat, Output
from runner.rendering.spans import (
    INSEPARABLE,
    Span,
    as_served,
    check_only_assistant,
    moved_spans,
    switched_off_parts,
    turn_span,
    without,
    without_header,
)
from runner.rendering.templating import ChatTemplate, probe_call

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Rendered:
    text: str
    context: str  # what the model is given before it answers
    spans: list[Span] | None = None  # the trained characters; None: all after the context
    notes: list[tuple[int, str]] = field(default_factory=list)  # each after the index of the turn that it is about
    # For a turn in its own context: the context of the turn before it. All three texts then lack the same start.
    follows: str = ""


class Renderer:
    def __init__(self, tokenizer: Any, data: DataConfig | None = None) -> None:
        self._data = data or DataConfig()
        self.template = ChatTemplate(
            tokenizer, self._data.chat_template_kwargs, keeps_last_thought=self._data.history == "auto"
        )
        self.text = self.template.text
        self._whole_shapes: set[tuple[str, ...]] = set()

    def prompt(self, turns: list[Turn], arguments: Arguments, *, continues: bool) -> Rendered:
        """With `continues`, the model goes on with the last turn."""
        text = self.template.continued(turns, arguments) if continues else self.text(turns, arguments, to_answer=True)
        if self._is_known_whole(turns, arguments, text):
            return Rendered(text, text)
        chat = MarkedChat(self.template, turns, arguments)
        notes = [*losses(chat, chat.through(len(turns) - 1) if continues else chat.before(len(turns)), [len(turns)])]
        self._learn(turns, arguments, notes)
        return Rendered(text, text, None, notes)

    def answers(self, prompt: list[Turn], answers: list[list[Turn]], arguments: Arguments) -> list[Rendered]:
        """One rendering of the whole chat for each answer, which must have a trained turn."""
        context = self.text(prompt, arguments, to_answer=True)
        return [self.answer(prompt, answer, arguments, context) for answer in answers]

    def finished(self, turns: list[Turn], arguments: Arguments) -> tuple[str, str]:
        """The context of a chat's last turn, and the text that training would make of the chat. Nothing is checked."""
        context, text = self.text(turns[:-1], arguments, to_answer=True), self.text(turns, arguments)
        if not text.startswith(context):
            chat, last = MarkedChat(self.template, turns, arguments), len(turns) - 1
            text = as_served(chat, last).text if chat.through(last).text == text else text
        return context, self._ended(text, context, turns[-1])

    def after_call(self, results: list[Turn], arguments: Arguments) -> str:
        """What follows the token that ends a tool call: the results, and the opening of the next answer."""
        call = probe_call(results[0].get("name", "probe"), results[0].get("tool_call_id", "probe1234"))
        chat = MarkedChat(self.template, [{"role": "user", "content": "Question"}, call, *results], arguments)
        whole = chat.before(len(chat.turns))
        list(losses(chat, whole, [1, len(chat.turns)]))  # refuses a call or a result that is left out
        if whole.text != self.text(chat.turns, arguments, to_answer=True):
            raise RowError(INSEPARABLE)
        return whole.text[turn_span(chat, 1, whole)[1] :]

    def answer(
        self, prompt: list[Turn], answer: list[Turn], arguments: Arguments, context: str, trained_to: int | None = None
    ) -> Rendered:
        """Return the rendering of one answer, whose `context` is the prompt's text with the generation prompt.

        Other renderings train the prompt's turns up to and with `trained_to`.
        """
        count = max(index for index, turn in enumerate(answer) if is_trained(turn)) + 1
        turns, first, last = prompt + answer[:count], len(prompt), len(prompt) + count - 1
        text, content = self.text(turns, arguments), turns[last]["content"]
        is_partial = isinstance(content, Parts) and not all(content.trained)
        is_simple = first == last and text.startswith(context) and not is_partial and not self._data.train_on_prompts
        # Before a turn that is switched off, the answer ends with its stop token, as it does before any other.
        trim = str.rstrip if count < len(answer) else str
        if is_simple and self._is_known_whole(turns, arguments, text):
            return Rendered(trim(self._ended(text, context, turns[last])), context)
        chat = MarkedChat(self.template, turns, arguments)
        trained = [index for index in range(first, last + 1) if is_trained(turns[index])]
        whole = chat.through(last)
        if is_simple and not any(at > len(context) for mark, at in whole.at.items() if chat.owner[mark] != last):
            notes = [*losses(chat, whole, trained)]
            self._learn(turns, arguments, notes)
            is_empty = not any(map(whole.has, chat.pieces_of(last))) and bool(chat.pieces_of(last))
            return Rendered(trim(self._ended(text, context, turns[last])), context, [] if is_empty else None, notes)
        is_exact = whole.text == text and (first < last or chat.before(last).text == context)
        whole = as_served(chat, last)
        notes = [*losses(chat, whole, trained)]
        if not is_exact:
            raise RowError(INSEPARABLE)
        whole = replace(whole, text=trim(self._ended(whole.text, chat.before(last).text, turns[last])))
        start, spans = self._spans(chat, whole, first, trained, notes)
        if self._data.train_on_prompts and trained_to is not None:
            start = turn_span(chat, trained_to, whole)[1]
            spans = without(spans, [(0, start)])
        return Rendered(whole.text, whole.text[:start], None if spans == [(start, len(whole.text))] else spans, notes)

    def _spans(
        self, chat: MarkedChat, whole: Output, first: int, trained: list[int], notes: list[tuple[int, str]]
    ) -> tuple[int, list[Span]]:
        """Where the answer starts, and what is trained. Adds to `notes`."""
        spans: list[Span] = []
        holes: list[Span] = []
        is_continued, trains_all = isinstance(chat.turns[first]["content"], Continued), self._data.train_on_prompts
        for index in trained:
            if (pieces := chat.pieces_of(index)) and not any(map(whole.has, pieces)):
                continue
            span = turn_span(chat, index, whole)
            spans += [span, *moved_spans(chat, index, whole, span)]
            if not (trains_all and is_continued and index == first):
                holes += switched_off_parts(chat, index, whole, span)
            notes += [(index, note) for note in self._context_notes(chat, index, whole, span)]
        check_only_assistant(chat, whole, spans)
        if trains_all:
            for index, turn in enumerate(chat.turns):
                if is_assistant(turn) and not is_trained(turn):
                    span = turn_span(chat, index, whole)
                    holes += [span, *moved_spans(chat, index, whole, span)]
                elif index < first:
                    holes += switched_off_parts(chat, index, whole, (0, len(whole.text)))
            return 0, without([(0, len(whole.text))], holes)
        spans = without(sorted(spans), holes)
        return (spans[0][0] if is_continued and spans else turn_span(chat, first, whole)[0]), spans

    def _context_notes(self, chat: MarkedChat, index: int, whole: Output, span: Span) -> list[str]:
        notes, is_last = [], index == len(chat.turns) - 1
        # The comparison takes a rendering from the chat's start, and the first turns show the template's habit.
        is_compared = is_last or index <= SHORT_CHAT
        if is_compared and not whole.text.startswith(chat.before(index).text):
            served = whole if is_last else as_served(chat, index)
            if not is_last and not whole.text.startswith(served.text[: turn_span(chat, index, served)[0]]):
                notes.append(
                    "The chat template lays out an earlier answer's context otherwise than at inference, in {rows}; "
                    f"{PER_TURN} each answer in its own"
                )
            elif is_last:
                notes.append(
                    "The answer does not go on from the end of the template's generation prompt, such as an opening "
                    "tag, so it is trained without that end, in {rows}"
                )
        ends_in_token = whole.text[span[0] : span[1]].rstrip().endswith(self.template.control_tokens)
        if not is_last and not is_assistant(chat.turns[index + 1]) and not ends_in_token:
            notes.append(
                f"No token of the vocabulary ends the earlier answers of {{rows}}; {PER_TURN} a stop after each"
            )
        return notes

    def _ended(self, text: str, context: str, turn: Turn) -> str:
        template = self.template
        if calls(turn) and template.closes_by_opening:
            return text + template.call_end
        return without_header(text, context, template.stops) if not template.closes_by_opening else text

    def _shape(self, turns: list[Turn], arguments: Arguments) -> tuple[str, ...] | None:
        """The roles of a chat of nothing but plain text, which a template treats like any other of those roles."""
        markup = self.template.markup
        if len(turns) > SHORT_CHAT:
            return None
        is_plain = not arguments and all(
            len(turn) == 2
            and type(turn["content"]) is str
            and turn["content"].strip()
            and not markup.search(turn["content"])
            for turn in turns
        )
        return tuple(turn["role"] for turn in turns) if is_plain else None

    def _is_known_whole(self, turns: list[Turn], arguments: Arguments, text: str) -> bool:
        """Spares most rows a second rendering."""
        is_known = self._shape(turns, arguments) in self._whole_shapes
        return is_known and all(turn["content"].strip() in text for turn in turns)

    def _learn(self, turns: list[Turn], arguments: Arguments, notes: list[tuple[int, str]]) -> None:
        if not notes and (shape := self._shape(turns, arguments)):
            self._whole_shapes.add(shape)
