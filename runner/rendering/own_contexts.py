"""Renders the trained turns of a chat, each after the prompt that it has at inference.

Those prompts repeat most of each other. A rendering is therefore kept only from just before the place where its
context departs from the one before it, and far into a chat it is made from an excerpt.
"""

from dataclasses import replace
from itertools import groupby

from runner.core.errors import RowError
from runner.core.row import shared_length
from runner.data.layouts.turns import Turn, is_trained
from runner.rendering.audit import PER_TURN
from runner.rendering.excerpts import SHORT_CHAT, Excerpts, check_length_without_excerpts
from runner.rendering.render import Arguments, Rendered, Renderer

# The characters that are kept before two contexts part, so that the tokens there are those of the whole text.
_MARGIN = 256
# The characters before that place which an excerpt has to share with the whole chat.
_CHECKED = 16


class OwnContexts:
    def __init__(self, renderer: Renderer, prompt: list[Turn], answer: list[Turn], arguments: Arguments) -> None:
        self._renderer, self._turns, self._arguments = renderer, prompt + answer, arguments
        self._trained = [index for index, turn in enumerate(answer, start=len(prompt)) if is_trained(turn)]
        self._is_trained = set(self._trained)
        self._excerpts = Excerpts(self._turns)

    def by_turn(self) -> list[Rendered]:
        """Return one rendering for each trained turn."""
        return self._render_all([range(index, index + 1) for index in self._trained])

    def by_request(self) -> list[Rendered]:
        """Return one rendering for the turns that answer one request, unless the template rewrites them meanwhile.

        Most templates keep the reasoning since the latest request, so an agent's many steps need only one.
        """
        runs = []
        for _, indices in groupby(self._trained, self._excerpts.request_before):
            steps = list(indices)
            if self._stay_as_written(steps):
                together = steps
            elif self._stay_as_written(steps[:-1]):  # gpt-oss drops the reasoning only once the final answer is there
                together = steps[:-1]
            else:
                together = steps[:1]
            runs.append(range(together[0], together[-1] + 1))
            runs += [range(index, index + 1) for index in steps[len(together) :]]
        return self._render_all(runs)

    def _stay_as_written(self, steps: list[int]) -> bool:
        """Whether one rendering trains each of these turns whole, and in its own context."""
        if len(steps) == 1:
            return True
        start = self._excerpts.start_near(steps[0]) if steps[0] > SHORT_CHAT else 0
        try:
            rendered = self._render(range(steps[0], steps[-1] + 1), start)
        except RowError:
            return False
        return not any(PER_TURN in note for _, note in rendered.notes)

    def _render_all(self, runs: list[range]) -> list[Rendered]:
        if (rendered := self._chain(runs, uses_excerpts=True)) is None:
            check_length_without_excerpts(self._turns)
            rendered = self._chain(runs, uses_excerpts=False)
        assert rendered is not None
        return rendered

    def _chain(self, runs: list[range], *, uses_excerpts: bool) -> list[Rendered] | None:
        """Return a rendering for each run of turns, or None if excerpts do not add up to the whole chat."""
        chain: list[Rendered] = []
        context = ""  # of the latest run, in full
        was_plain = False  # whether that is the generation prompt, which costs a fifth of a whole rendering
        for number, run in enumerate(runs):
            start = self._start_between(runs[number - 1], run) if uses_excerpts and number else 0
            if not start:
                earlier = context
            elif was_plain:
                earlier = self._prompt_text(runs[number - 1], start)
            else:
                earlier = self._render(runs[number - 1], start).context
            prompt_text = self._prompt_text(run, start)
            own = self._render(run, start, prompt_text)
            was_plain = own.context == prompt_text
            shared = shared_length(earlier, own.context)
            if not context.endswith(earlier[max(shared - _CHECKED, 0) :]):
                return None
            context = context[: len(context) - len(earlier) + shared] + own.context[shared:]
            if start and number in (len(runs) // 2, len(runs) - 1):
                whole = self._render(run, 0)
                if whole.context != context or whole.text[len(context) :] != own.text[len(own.context) :]:
                    return None
                own = replace(own, notes=whole.notes)
            # The context may end in an opening tag that the text lacks.
            cut = max(min(shared, shared_length(own.context, own.text)) - _MARGIN, 0)
            chain.append(_without_start(replace(own, follows=earlier), cut))
        return chain

    def _start_between(self, previous: range, run: range) -> int:
        """Return the start of an excerpt that holds all that differs between the contexts of two runs."""
        if run.start <= SHORT_CHAT:
            return 0
        request = self._excerpts.request_before(previous.start)
        # A new request is what makes a template lay out the turns of the one before it anew.
        is_new_request = self._excerpts.request_before(run.start) != request
        return self._excerpts.start_near(request if is_new_request else previous.start)

    def _prompt_text(self, run: range, start: int) -> str:
        prompt = [self._turns[index] for index in self._excerpts.indices(start, run.start)]
        return self._renderer.text(prompt, self._arguments, to_answer=True)

    def _render(self, run: range, start: int, prompt_text: str | None = None) -> Rendered:
        if prompt_text is None:
            prompt_text = self._prompt_text(run, start)
        indices = self._excerpts.indices(start, run.stop)
        turns = [self._turns[index] for index in indices]
        prompt, answer = turns[: -len(run)], turns[-len(run) :]
        trained_to = max((i for i in range(len(prompt)) if indices[i] in self._is_trained), default=None)
        rendered = self._renderer.answer(prompt, answer, self._arguments, prompt_text, trained_to)
        notes = [(indices[index], note) for index, note in rendered.notes]
        # What this history lacks of a trained turn was trained in that turn's own rendering.
        return replace(rendered, notes=[each for each in notes if each[0] in run or each[0] not in self._is_trained])


def _without_start(rendered: Rendered, cut: int) -> Rendered:
    spans = None if rendered.spans is None else [(start - cut, end - cut) for start, end in rendered.spans]
    return Rendered(rendered.text[cut:], rendered.context[cut:], spans, rendered.notes, rendered.follows[cut:])
