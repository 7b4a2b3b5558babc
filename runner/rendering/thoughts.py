"""Tells a model's thought from its answer, and finds a thought that the prompt has already opened."""

import re
from collections.abc import Sequence
from typing import Any

from runner.data.layouts.examples import Text, is_continued
from runner.data.layouts.turns import REASONING_KEYS, is_assistant
from runner.rendering.chat_template import ANSWER, QUESTION, rendered

# Each mark that opens a thought, with the one that closes it.
THOUGHT_MARKS = {
    "<think>": "</think>",  # Qwen, DeepSeek, GLM, Nemotron, OLMo and most others
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>": "<channel|>",  # Gemma 4
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",  # Kimi
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
}
_OPENINGS = "|".join(map(re.escape, THOUGHT_MARKS))
_ANY_MARK = re.compile("|".join([_OPENINGS, *map(re.escape, THOUGHT_MARKS.values())]))
# gpt-oss writes messages on named channels instead, and only the one on the channel "final" is its answer.
_CHANNEL, _MESSAGE = "<|channel|>", "<|message|>"
_OPENING_AT_THE_END = re.compile(
    rf"(?:{_OPENINGS}|<\|channel>\s*thought|<\|channel\|>\s*analysis\s*<\|message\|>)\s*\Z"
)
_TAG_AT_THE_END = re.compile(r"<\w+>\s*\Z")
# What some families put around the answer itself.
_ANSWER_FRAME = re.compile(r"<\|(?:START_RESPONSE|END_RESPONSE|begin_of_solution|end_of_solution|end|return)\|>")
_PROMPT_END_TOKENS = 128


def answer_of(text: str) -> str | None:
    """Return the text after the last thought, or None if a thought never ends. Text without thoughts is all answer."""
    if _CHANNEL in text:
        header, _, message = text.rpartition(_CHANNEL)[2].partition(_MESSAGE)
        return _ANSWER_FRAME.sub("", message) if header.strip().startswith("final") else None
    answer_start, open_thought = _last_thought(text)
    if open_thought is not None:
        return None
    answer = _ANSWER_FRAME.sub("", text[answer_start:])
    return answer.lstrip() if answer_start else answer


def without_thoughts(completion: Text) -> Text:
    """Return a completion as its reader would see it. A turn whose thought never ends is left empty."""
    if isinstance(completion, str):
        return answer_of(completion) or ""
    turns = []
    for turn in completion:
        shown = {key: value for key, value in turn.items() if key not in REASONING_KEYS}
        if is_assistant(turn):
            shown["content"] = answer_of(str(turn.get("content") or "")) or ""
        turns.append(shown)
    return turns


def is_cut_off_in_thought(completion: Text) -> bool:
    """Return whether a completion ends inside a thought, and so has no answer."""
    text = completion if isinstance(completion, str) else str(completion[-1].get("content") or "")
    return answer_of(text) is None


def may_think(chat_template: Any) -> bool:
    """Return whether a chat template writes the marks of a thought."""
    return _CHANNEL in str(chat_template) or bool(_ANY_MARK.search(str(chat_template)))


def _last_thought(text: str) -> tuple[int, int | None]:
    """Return where the last finished thought ends, and where an unfinished one starts.

    A closing mark counts without its opening one, which may have been in the prompt. Inside a thought, only its own
    closing mark counts.
    """
    end, start, awaited = 0, None, None
    for mark in _ANY_MARK.finditer(text):
        if awaited is None and mark[0] in THOUGHT_MARKS:
            start, awaited = mark.start(), THOUGHT_MARKS[mark[0]]
        elif awaited in (None, mark[0]):
            end, start, awaited = mark.end(), None, None
    return end, start


def _left_open(text: str) -> str:
    """Return the end of the assistant's own text from a thought, or a last tag, that it has not closed."""
    start = _last_thought(text)[1]
    if start is not None:
        return text[start:]
    tag = _TAG_AT_THE_END.search(text)
    return tag[0] if tag else ""


class OpenedTags:
    """Finds the start of a completion that its prompt holds, such as the `<think>` that a chat template ends with."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        header = rendered(tokenizer, QUESTION, to_answer=True).rpartition(QUESTION["content"])[2]
        opened = _left_open(header)
        # A tag that comes before every answer, such as <assistant>, names the speaker.
        names_speaker = answer_of(opened) is not None and opened.strip() in rendered(tokenizer, QUESTION, ANSWER)
        self._of_template = "" if names_speaker else opened

    def __call__(self, prompt: Text, prompt_ids: Sequence[int]) -> str:
        """Only the prompt's very end counts, because an instruction may mention a tag without closing it."""
        end = str(self._tokenizer.decode(prompt_ids[-_PROMPT_END_TOKENS:], skip_special_tokens=False))
        if mark := _OPENING_AT_THE_END.search(end):
            return mark[0]
        if isinstance(prompt, list) and is_continued(prompt):
            return _left_open(prompt[-1]["content"])
        # A row's template arguments can switch the template's opening off.
        return self._of_template if end.rstrip().endswith(self._of_template.rstrip()) else ""
