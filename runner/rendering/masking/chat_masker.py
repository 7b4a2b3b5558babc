"""Renders one chat as text, with the spans that are trained and notes on what the template left out."""

import re
from dataclasses import dataclass, field, replace

from runner.core.errors import RowError
from runner.rendering import probes
from runner.rendering.chat_template import Arguments, ChatTemplate
from runner.rendering.masking.long_chats import SHORT_CHAT
from runner.rendering.masking.marked_chat import MarkedChat, TemplateOutput
from runner.rendering.masking.omissions import PER_TURN, TurnNote, omitted_piece_notes
from runner.rendering.masking.spans import (
    INSEPARABLE,
    Span,
    check_only_assistant,
    moved_spans,
    render_as_at_inference,
    subtract_spans,
    turn_span,
    untrained_part_spans,
    without_trailing_header,
)
from runner.rendering.messages import Message


@dataclass(frozen=True)
class RenderedText:
    """A prompt with one answer as text, and which of its characters are trained."""

    text: str
    context: str  # what the model is given before it answers
    spans: list[Span] | None = None  # the trained characters; None: all after the context
    notes: list[TurnNote] = field(default_factory=list)
    # For a turn in its own context: the context of the turn before it. All three texts then lack the same start.
    previous_context: str = ""


class ChatMasker:
    """Renders chats with a template, and finds the assistant's turns in the result. Its methods raise RowError."""

    def __init__(self, template: ChatTemplate, *, train_on_prompts: bool = False) -> None:
        self.template = template
        self._train_on_prompts = train_on_prompts
        # The sequences of roles with which a chat of plain text has been seen to lose nothing.
        self._lossless_roles: set[tuple[str, ...]] = set()

    def render_prompt(self, messages: list[Message], arguments: Arguments, *, continues: bool) -> RenderedText:
        """Render a prompt, with notes on what the template omits. With `continues`, its last message is left open."""
        if continues:
            text = self.template.continued_text(messages, arguments)
        else:
            text = self.template.text(messages, arguments, to_answer=True)
        if self._is_known_lossless(messages, arguments, text):
            return RenderedText(text, text)

        chat = MarkedChat(self.template, messages, arguments)
        if continues:
            whole = chat.render_through(len(messages) - 1)
        else:
            whole = chat.render_before(len(messages))
        notes = omitted_piece_notes(chat, whole, [len(messages)])
        self._remember_if_lossless(messages, arguments, notes)
        return RenderedText(text, text, None, notes)

    def render_answers(
        self, prompt: list[Message], answers: list[list[Message]], arguments: Arguments
    ) -> list[RenderedText]:
        """Return one rendering of the whole chat for each answer, which must have a trained turn."""
        context = self.template.text(prompt, arguments, to_answer=True)
        return [self.render_answer(prompt, answer, arguments, context) for answer in answers]

    def render_answer(
        self,
        prompt: list[Message],
        answer: list[Message],
        arguments: Arguments,
        context: str,
        trained_to: int | None = None,
    ) -> RenderedText:
        """Render a prompt with one answer, and find the trained spans. `context` is the rendered generation prompt.

        With `train_on_prompts`, the turns up to and including `trained_to` are not trained, as other renderings do so.
        """
        count = max(index for index, message in enumerate(answer) if message.is_trained) + 1
        messages = prompt + answer[:count]
        first = len(prompt)
        last = len(messages) - 1
        text = self.template.text(messages, arguments)

        def cut_at_stop(text: str, context: str) -> str:
            """Return the chat's text up to where the model stops."""
            text = self._end_at_terminator(text, context, messages[last])
            # Before a turn that is switched off, the answer ends with its stop token, as it does before any other.
            if count < len(answer):
                return text.rstrip()
            return text

        # Most answers are one turn, and all that follows the context is trained.
        is_simple = (
            first == last
            and text.startswith(context)
            and not messages[last].has_untrained_part
            and not self._train_on_prompts
        )
        if is_simple and self._is_known_lossless(messages, arguments, text):
            return RenderedText(cut_at_stop(text, context), context)

        chat = MarkedChat(self.template, messages, arguments)
        trained = [index for index in range(first, last + 1) if messages[index].is_trained]
        whole = chat.render_through(last)
        if is_simple and not _prints_prompt_after(chat, whole, len(context)):
            notes = omitted_piece_notes(chat, whole, trained)
            self._remember_if_lossless(messages, arguments, notes)
            if chat.is_left_out(last, whole):
                return RenderedText(cut_at_stop(text, context), context, [], notes)
            return RenderedText(cut_at_stop(text, context), context, None, notes)

        marks_change_nothing = whole.text == text and (first < last or chat.render_before(last).text == context)
        whole = render_as_at_inference(chat, last)
        notes = omitted_piece_notes(chat, whole, trained)
        if not marks_change_nothing:
            raise RowError(INSEPARABLE)
        whole = replace(whole, text=cut_at_stop(whole.text, chat.render_before(last).text))
        start, spans = self._find_trained_spans(chat, whole, first, trained, notes)
        if self._train_on_prompts and trained_to is not None:
            start = turn_span(chat, trained_to, whole)[1]
            spans = subtract_spans(spans, [(0, start)])
        if spans == [(start, len(whole.text))]:
            return RenderedText(whole.text, whole.text[:start], None, notes)
        return RenderedText(whole.text, whole.text[:start], spans, notes)

    def render_finished(self, messages: list[Message], arguments: Arguments) -> RenderedText:
        """Render a complete chat as training would, with its last turn's context, but find no spans or omissions."""
        context = self.template.text(messages[:-1], arguments, to_answer=True)
        text = self.template.text(messages, arguments)
        if not text.startswith(context):
            chat = MarkedChat(self.template, messages, arguments)
            last = len(messages) - 1
            if chat.render_through(last).text == text:
                text = render_as_at_inference(chat, last).text
        return RenderedText(self._end_at_terminator(text, context, messages[-1]), context)

    def text_after_call(self, results: list[Message], arguments: Arguments) -> str:
        """Return what follows the token that ends a tool call: the results, and the opening of the next answer."""
        keys = results[0].other_keys
        call = probes.dummy_call(keys.get("name", probes.TOOL_NAME), keys.get("tool_call_id", probes.CALL_ID))
        messages = [probes.QUESTION, call, *results]
        chat = MarkedChat(self.template, messages, arguments)
        whole = chat.render_before(len(messages))
        omitted_piece_notes(chat, whole, [1, len(messages)])  # raises for a call or a result that is left out
        if whole.text != self.template.text(messages, arguments, to_answer=True):
            raise RowError(INSEPARABLE)
        return whole.text[turn_span(chat, 1, whole)[1] :]

    def _find_trained_spans(
        self, chat: MarkedChat, whole: TemplateOutput, first: int, trained: list[int], notes: list[TurnNote]
    ) -> tuple[int, list[Span]]:
        """Return where the answer that begins with turn `first` starts, and what is trained. Adds to `notes`."""
        spans: list[Span] = []
        holes: list[Span] = []
        continues_prompt = chat.messages[first].continues_prompt
        for index in trained:
            if chat.is_left_out(index, whole):
                continue
            span = turn_span(chat, index, whole)
            spans += [span, *moved_spans(chat, index, whole, span)]
            # The first part of a continued answer is prompt, which `train_on_prompts` trains.
            if not (self._train_on_prompts and continues_prompt and index == first):
                holes += untrained_part_spans(chat, index, whole, span)
            notes += [TurnNote(index, note) for note in self._context_notes(chat, index, whole, span)]
        check_only_assistant(chat, whole, spans)

        if self._train_on_prompts:
            everything = (0, len(whole.text))
            for index, message in enumerate(chat.messages):
                if message.is_assistant and not message.is_trained:
                    span = turn_span(chat, index, whole)
                    holes += [span, *moved_spans(chat, index, whole, span)]
                elif index < first:
                    holes += untrained_part_spans(chat, index, whole, everything)
            return 0, subtract_spans([everything], holes)

        spans = subtract_spans(sorted(spans), holes)
        if continues_prompt and spans:
            return spans[0][0], spans
        return turn_span(chat, first, whole)[0], spans

    def _context_notes(self, chat: MarkedChat, index: int, whole: TemplateOutput, span: Span) -> list[str]:
        """Return notes on how a trained turn's context and ending differ from those that it has at inference."""
        notes = []
        is_last = index == len(chat.messages) - 1
        # The comparison takes a rendering from the chat's start, and the first turns show the template's habit.
        is_compared = is_last or index <= SHORT_CHAT
        if is_compared and not whole.text.startswith(chat.render_before(index).text):
            if is_last:
                notes.append(
                    "The answer does not go on from the end of the template's generation prompt, such as an opening "
                    "tag, so it is trained without that end, in {rows}"
                )
            else:
                served = render_as_at_inference(chat, index)
                if not whole.text.startswith(served.text[: turn_span(chat, index, served)[0]]):
                    notes.append(
                        "The chat template lays out an earlier answer's context otherwise than at inference, "
                        f"in {{rows}}; {PER_TURN} each answer in its own"
                    )

        ends_in_token = whole.text[span[0] : span[1]].rstrip().endswith(self.template.control_tokens)
        if not is_last and not chat.messages[index + 1].is_assistant and not ends_in_token:
            notes.append(
                f"No token of the vocabulary ends the earlier answers of {{rows}}; {PER_TURN} a stop after each"
            )
        return notes

    def _end_at_terminator(self, text: str, context: str, last: Message) -> str:
        """Return a finished chat's text so that it ends where the model stops, if the template shows where that is."""
        if not self.template.closes_by_opening:
            return without_trailing_header(text, context, self.template.terminators)
        if last.tool_calls:
            return text + self.template.call_end
        return text

    def _roles_if_plain(self, messages: list[Message], arguments: Arguments) -> tuple[str, ...] | None:
        """Return the roles of a short chat of plain text without template arguments, or None for any other chat.

        A template treats all such chats with the same roles alike.
        """
        if arguments or len(messages) > SHORT_CHAT:
            return None
        for message in messages:
            content = message.content
            if not isinstance(content, str) or not message.has_only_content:
                return None
            if not content.strip() or self.template.markup_pattern.search(content):
                return None
        return tuple(message.role for message in messages)

    def _is_known_lossless(self, messages: list[Message], arguments: Arguments, text: str) -> bool:
        """True if `text` has every message, and the template omitted nothing from an earlier plain chat of these roles.

        That spares most rows a second rendering, with markers.
        """
        if self._roles_if_plain(messages, arguments) not in self._lossless_roles:
            return False
        return all(message.text.strip() in text for message in messages)

    def _remember_if_lossless(self, messages: list[Message], arguments: Arguments, notes: list[TurnNote]) -> None:
        """Remember the roles of a plain chat from which the template omitted nothing, for `_is_known_lossless`."""
        if notes:
            return
        if roles := self._roles_if_plain(messages, arguments):
            self._lossless_roles.add(roles)


def _prints_prompt_after(chat: MarkedChat, whole: TemplateOutput, offset: int) -> bool:
    """True if the template printed content of any turn but the last after this character offset."""
    last = len(chat.messages) - 1
    return any(at > offset for mark, at in whole.offset_of.items() if chat.turn_of_mark[mark] != last)


def find_answer_prefix(template: ChatTemplate) -> str:
    """Return the tags that the template writes before an answer's words, such as Qwen3's empty <think> block."""

    def trained_text(question: Message, answer: Message) -> str:
        """Return the rendering of a question and its answer, from where training starts."""
        (rendered,) = ChatMasker(template).render_answers([question], [[answer]], {})
        if rendered.spans:
            return rendered.text[rendered.spans[0][0] :]
        return rendered.text[len(rendered.context) :]

    return probes.answer_prefix(trained_text)


def without_answer_prefix(rendered: RenderedText, prefix: str, *, train_on_prompts: bool) -> RenderedText:
    """Return the rendering without the prefix in its trained spans. The text stays as it is."""
    text = rendered.text
    spans = rendered.spans
    if spans is None:
        spans = [(len(rendered.context), len(text))]

    # A turn with reasoning shares only the first tags with the prefix, such as the opening <think>.
    shorter = [prefix[: tag.end()] for tag in re.finditer(">", prefix)]
    holes: list[Span] = []
    for start, end in spans:
        shared = max((len(part) for part in (prefix, *shorter) if text.startswith(part, start, end)), default=0)
        if shared:
            holes.append((start, start + shared))
    if train_on_prompts:  # The answers then begin inside the spans.
        holes += [match.span() for match in re.finditer(re.escape(prefix), text)]
    if not holes:
        return rendered
    return replace(rendered, spans=subtract_spans(spans, holes))
