"""Knows the tags that models put around their thoughts, and tells a thought from the answer after it."""

import re
from typing import Any, NamedTuple

THINK_TAGS = ("<think>", "</think>")  # Qwen, DeepSeek, GLM, Nemotron, OLMo and most others
_GEMMA_TAGS = ("<|channel>", "<channel|>")  # Gemma 4

# Each tag that opens a thought, with the one that closes it.
THOUGHT_TAGS = dict(
    [
        THINK_TAGS,
        ("[THINK]", "[/THINK]"),  # Mistral
        _GEMMA_TAGS,
        ("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
        ("<seed:think>", "</seed:think>"),
        ("◁think▷", "◁/think▷"),  # Kimi
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<thinking>", "</thinking>"),
        ("<thought>", "</thought>"),
        ("<reasoning>", "</reasoning>"),
    ]
)
# gpt-oss writes messages on named channels instead, and only the one on the channel "final" is its answer.
_CHANNEL = "<|channel|>"
_MESSAGE = "<|message|>"

_OPENINGS = "|".join(map(re.escape, THOUGHT_TAGS))
_ANY_TAG = re.compile("|".join([_OPENINGS, *map(re.escape, THOUGHT_TAGS.values())]))
_OPENING_AT_THE_END = re.compile(
    rf"(?:{_OPENINGS}|<\|channel>\s*thought|<\|channel\|>\s*analysis\s*<\|message\|>)\s*\Z"
)
_TAG_AT_THE_END = re.compile(r"<\w+>\s*\Z")
# What some families put around the answer itself.
_ANSWER_FRAME = re.compile(r"<\|(?:START_RESPONSE|END_RESPONSE|begin_of_solution|end_of_solution|end|return)\|>")
_ABOUT_THINKING = re.compile("|".join(["think", "thought", "reason", *map(re.escape, _GEMMA_TAGS)]), re.IGNORECASE)
_BLANK = re.compile(rf"(?:[\s\u200b\ufeff]|{'|'.join(THINK_TAGS)})*+")


class ThoughtFormat(NamedTuple):
    """The tags around a thought, and the format string with which a model writes one before its answer."""

    opening: str
    closing: str
    spelling: str  # with {} in place of the thought


# The formats whose exact spelling is known, so that a thought can be written for training.
_FORMATS = (
    ThoughtFormat(*THINK_TAGS, "<think>\n{}\n</think>\n\n"),
    ThoughtFormat(*_GEMMA_TAGS, "<|channel>thought\n{}\n<channel|>"),
)


def thought_format(template_source: str) -> ThoughtFormat | None:
    """Return the known format whose closing tag occurs in the template's source, or None if there is none."""
    return next((each for each in _FORMATS if each.closing in template_source), None)


def may_think(chat_template: Any) -> bool:
    """True if a chat template writes the tags of a thought."""
    return _CHANNEL in str(chat_template) or bool(_ANY_TAG.search(str(chat_template)))


def is_about_thinking(tag: str) -> bool:
    """True if a tag's name says that it has to do with reasoning, whether or not it is a known one."""
    return _ABOUT_THINKING.search(tag) is not None


def is_blank(text: str) -> bool:
    """True if the text holds nothing but white space, `<think>` and `</think>`. Other thought tags count as text."""
    return _BLANK.fullmatch(text) is not None


def extract_answer(text: str) -> str | None:
    """Return the text after the last thought, or None if a thought never ends. Text without thoughts is all answer."""
    if _CHANNEL in text:
        header, _, message = text.rpartition(_CHANNEL)[2].partition(_MESSAGE)
        if not header.strip().startswith("final"):
            return None
        return _ANSWER_FRAME.sub("", message)

    answer_start, open_thought = _find_last_thought(text)
    if open_thought is not None:
        return None
    answer = _ANSWER_FRAME.sub("", text[answer_start:])
    if answer_start:
        return answer.lstrip()
    return answer


def trailing_thought_tag(text: str) -> str:
    """Return the tag that opens a thought at the very end of the text, or "" if there is none."""
    found = _OPENING_AT_THE_END.search(text)
    if found is None:
        return ""
    return found[0]


def unclosed_thought(text: str) -> str:
    """Return the text from an unclosed thought's opening tag on, or else a trailing tag such as <answer>, or ""."""
    _, start = _find_last_thought(text)
    if start is not None:
        return text[start:]
    tag = _TAG_AT_THE_END.search(text)
    if tag is None:
        return ""
    return tag[0]


def _find_last_thought(text: str) -> tuple[int, int | None]:
    """Return where the last finished thought ends (0 if none), and where an unfinished one starts (None if none).

    A closing tag counts without its opening one, which may have been in the prompt. Inside a thought, only its own
    closing tag counts.
    """
    end = 0
    start = None
    awaited = None
    for tag in _ANY_TAG.finditer(text):
        if awaited is None and tag[0] in THOUGHT_TAGS:
            start = tag.start()
            awaited = THOUGHT_TAGS[tag[0]]
        elif awaited in (None, tag[0]):
            end = tag.end()
            start = None
            awaited = None
    return end, start
