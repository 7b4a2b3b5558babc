"""Renders the trained turns of a chat, each after the prompt that it has at inference.

Those prompts repeat most of each other. A rendering is therefore kept only from just before the place where its
context departs from the one before it, and far into a chat it is made from an excerpt.
"""

from dataclasses import replace
from itertools import groupby

from runner.core.errors import RowError
from runner.core.row import shared_length
from runner.rendering.chat_template import Arguments
from runner.rendering.masking.chat_masker import ChatMasker, RenderedText
from runner.rendering.masking.long_chats import SHORT_CHAT, Excerpts, check_length_without_excerpts
from runner.rendering.masking.omissions import PER_TURN, TurnNote
from runner.rendering.messages import Message

# The characters that are kept before two contexts part, so that the tokens there are those of the whole text.
_MARGIN = 256
# The characters before that place which an excerpt has to share with the whole chat.
_CHECKED = 16


class PerTurnMasker:
    """Splits one chat into stretches of turns, and renders each stretch as if it were the chat's last answer."""

    def __init__(self, masker: ChatMasker, prompt: list[Message], answer: list[Message], arguments: Arguments) -> None:
        self._masker = masker
        self._messages = prompt + answer
        self._arguments = arguments
        self._trained = {index for index, message in enumerate(answer, start=len(prompt)) if message.is_trained}
        self._excerpts = Excerpts(self._messages)

    def render_by_turn(self) -> list[RenderedText]:
        """Return one rendering for each trained turn."""
        return self._render_all([range(index, index + 1) for index in sorted(self._trained)])

    def render_by_request(self) -> list[RenderedText]:
        """Return a rendering for the turns that answer each user turn, or several if the template rewrites them.

        Most templates keep the reasoning since the latest request, so an agent's many steps need only one.
        """
        stretches = []
        for _, indices in groupby(sorted(self._trained), self._excerpts.last_user_turn_before):
            steps = list(indices)
            if self._can_share_rendering(steps):
                together = steps
            elif self._can_share_rendering(
                steps[:-1]
            ):  # gpt-oss drops the reasoning only once the final answer is there
                together = steps[:-1]
            else:
                together = steps[:1]
            stretches.append(range(together[0], together[-1] + 1))
            stretches += [range(index, index + 1) for index in steps[len(together) :]]
        return self._render_all(stretches)

    def _can_share_rendering(self, steps: list[int]) -> bool:
        """True if one rendering trains all of each turn in `steps`, with the context that it has at inference."""
        if len(steps) == 1:
            return True
        start = 0
        if steps[0] > SHORT_CHAT:
            start = self._excerpts.start_near(steps[0])
        try:
            rendered = self._render(range(steps[0], steps[-1] + 1), start)
        except RowError:
            return False
        return not any(PER_TURN in note.text for note in rendered.notes)

    def _render_all(self, stretches: list[range]) -> list[RenderedText]:
        """Return a rendering for each stretch of turns, from excerpts if the template allows that."""
        rendered = self._render_chain(stretches, uses_excerpts=True)
        if rendered is None:
            check_length_without_excerpts(self._messages)
            rendered = self._render_chain(stretches, uses_excerpts=False)
        assert rendered is not None
        return rendered

    def _render_chain(self, stretches: list[range], *, uses_excerpts: bool) -> list[RenderedText] | None:
        """Render each range of turns, and drop the start that it shares with the previous one's context.

        Return None if the excerpts do not add up to the rendering of the full chat.
        """
        chain: list[RenderedText] = []
        context = ""  # of the latest stretch, in full
        was_plain = False  # whether that is the generation prompt, which costs a fifth of a whole rendering
        for number, stretch in enumerate(stretches):
            start = 0
            if uses_excerpts and number:
                start = self._excerpt_start(stretches[number - 1], stretch)

            # The previous stretch's context, as the same excerpt has it.
            if not start:
                previous = context
            elif was_plain:
                previous = self._prompt_text(stretches[number - 1], start)
            else:
                previous = self._render(stretches[number - 1], start).context

            prompt_text = self._prompt_text(stretch, start)
            own = self._render(stretch, start, prompt_text)
            was_plain = own.context == prompt_text
            shared = shared_length(previous, own.context)
            if not context.endswith(previous[max(shared - _CHECKED, 0) :]):
                return None
            context = context[: len(context) - len(previous) + shared] + own.context[shared:]

            # In the middle and at the end, what the excerpts add up to is compared with the whole chat.
            if start and number in (len(stretches) // 2, len(stretches) - 1):
                whole = self._render(stretch, 0)
                if whole.context != context or whole.text[len(context) :] != own.text[len(own.context) :]:
                    return None
                own = replace(own, notes=whole.notes)

            # The context may end in an opening tag that the text lacks.
            cut = max(min(shared, shared_length(own.context, own.text)) - _MARGIN, 0)
            chain.append(_without_start(replace(own, previous_context=previous), cut))
        return chain

    def _excerpt_start(self, previous: range, stretch: range) -> int:
        """Return the first turn of an excerpt that covers all that differs between two ranges' contexts, or 0."""
        if stretch.start <= SHORT_CHAT:
            return 0
        request = self._excerpts.last_user_turn_before(previous.start)
        # A new request is what makes a template lay out the turns of the one before it anew.
        if self._excerpts.last_user_turn_before(stretch.start) != request:
            return self._excerpts.start_near(request)
        return self._excerpts.start_near(previous.start)

    def _prompt_text(self, stretch: range, start: int) -> str:
        """Return what the model is given before a stretch, in the excerpt from `start` on."""
        prompt = [self._messages[index] for index in self._excerpts.indices(start, stretch.start)]
        return self._masker.template.text(prompt, self._arguments, to_answer=True)

    def _render(self, stretch: range, start: int, prompt_text: str | None = None) -> RenderedText:
        """Render a range of turns as the answer to the turns before it, in the excerpt from `start` on."""
        if prompt_text is None:
            prompt_text = self._prompt_text(stretch, start)
        indices = self._excerpts.indices(start, stretch.stop)
        messages = [self._messages[index] for index in indices]
        prompt = messages[: -len(stretch)]
        answer = messages[-len(stretch) :]
        trained_to = max((i for i in range(len(prompt)) if indices[i] in self._trained), default=None)
        rendered = self._masker.render_answer(prompt, answer, self._arguments, prompt_text, trained_to)

        notes = [TurnNote(indices[note.turn], note.text) for note in rendered.notes]
        # What this history lacks of a trained turn was trained in that turn's own rendering.
        notes = [note for note in notes if note.turn in stretch or note.turn not in self._trained]
        return replace(rendered, notes=notes)


def _without_start(rendered: RenderedText, cut: int) -> RenderedText:
    """Return the rendering without the first `cut` characters of each of its texts."""
    spans = rendered.spans
    if spans is not None:
        spans = [(start - cut, end - cut) for start, end in spans]
    return RenderedText(
        rendered.text[cut:], rendered.context[cut:], spans, rendered.notes, rendered.previous_context[cut:]
    )
