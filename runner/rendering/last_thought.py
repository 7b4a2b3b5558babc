"""Puts back the reasoning of a chat's last turn, where a thinking model's template never prints it.

Such a template, like DeepSeek-R1's, was written for inference, where every finished turn is history. Training on its
output would teach the model to answer without thinking.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from runner.core.errors import RowError
from runner.data.layouts.turns import REASONING_KEYS, Turn, calls, is_assistant

Render = Callable[[list[Turn], Mapping[str, Any], bool], str]


class ThoughtFormat(NamedTuple):
    """The tags around a thought, and how a model spells one out before its answer."""

    opening: str
    closing: str
    spelling: str


_FORMATS = (
    ThoughtFormat("<think>", "</think>", "<think>\n{}\n</think>\n\n"),
    ThoughtFormat("<|channel>", "<channel|>", "<|channel>thought\n{}\n<channel|>"),
)
# The template is given these in place of the tags, so that it finds nothing to remove.
_OPENING, _CLOSING = "ESPALIEROPENS", "ESPALIERCLOSES"
_QUESTION = {"role": "user", "content": "User7"}


def thought_format(template_source: str) -> ThoughtFormat | None:
    """Return the format whose tags the template mentions, or None for a template that knows of no thoughts."""
    return next((each for each in _FORMATS if each.closing in template_source), None)


class LastThought:
    def __init__(self, tags: ThoughtFormat, render: Render) -> None:
        """`render` applies the template to turns and arguments, and adds the generation prompt if told to."""
        self._tags, self._render = tags, render
        self._helps: dict[tuple[bool, str], bool] = {}

    def text(self, turns: list[Turn], arguments: Mapping[str, Any]) -> str:
        """Return the finished chat with its last turn's reasoning, if there is a way to print that."""
        last = turns[-1]
        if is_assistant(last) and not calls(last):
            is_typed = self._tags.closing in last["content"]
            if (is_typed or _reasoning(last)) and self._can_be_put_back(is_typed, arguments):
                return self._with_thought(turns, arguments)
        return self._render(turns, arguments, False)

    def _with_thought(self, turns: list[Turn], arguments: Mapping[str, Any]) -> str:
        tags, last = self._tags, turns[-1]
        content = str(last["content"])
        if tags.closing not in content:
            content = tags.spelling.format(_reasoning(last)) + content
        elif tags.opening not in content:  # as the model wrote it, after a prompt that opened the thought
            content = tags.spelling.partition("{}")[0] + content
        hidden = content.replace(tags.opening, _OPENING).replace(tags.closing, _CLOSING)
        spelled = {key: value for key, value in last.items() if key not in REASONING_KEYS} | {"content": hidden}
        text = self._render([*turns[:-1], spelled], arguments, False)
        return text.replace(_OPENING, tags.opening).replace(_CLOSING, tags.closing)

    def _can_be_put_back(self, is_typed: bool, arguments: Mapping[str, Any]) -> bool:
        """Whether the template drops a thought of this form, and its generation prompt leads up to one."""
        own = {name: value for name, value in arguments.items() if name != "tools"}
        key = (is_typed, repr(own))
        if key not in self._helps:
            try:
                self._helps[key] = self._probe(is_typed, own)
            except RowError:
                self._helps[key] = False
        return self._helps[key]

    def _probe(self, is_typed: bool, arguments: Mapping[str, Any]) -> bool:
        written = self._tags.spelling.format("Thought7") + "Answer7"
        said = {"content": written} if is_typed else {"content": "Answer7", "reasoning_content": "Thought7"}
        chat = [_QUESTION, {"role": "assistant", **said}]
        if "Thought7" in self._render(chat, arguments, False):
            return False
        prompt, text = self._render([_QUESTION], arguments, True), self._with_thought(chat, arguments)
        header, found, _ = text.partition("User7")[2].partition(written)
        has_other_thought = self._tags.opening in header or self._tags.closing in header
        return bool(found) and not has_other_thought and text.startswith(prompt)


def _reasoning(turn: Turn) -> str:
    thoughts = (turn[key].strip() for key in REASONING_KEYS if isinstance(turn.get(key), str))
    return next(filter(None, thoughts), "")
