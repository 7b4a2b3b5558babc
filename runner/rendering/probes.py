"""Learns a chat template's habits by rendering dummy chats, so that no list of model families is needed.

Every dummy text ends in a 7, so that it cannot be taken for a template's own words. The first half of this file
probes a tokenizer as it is. The second half is given a function that renders a chat as a run does.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from runner.core.errors import RowError
from runner.core.row import shared_length
from runner.rendering.messages import REASONING_KEYS, Message, MessageDict, Role, TextPart, ToolCall
from runner.rendering.thoughts import THINK_TAGS, ThoughtFormat, extract_answer, unclosed_thought

_THOUGHT = "Thought7"
_ARGUMENT = "Value7"
TOOL_NAME = "probe7"
CALL_ID = "probe0007"  # Mistral's templates ask for exactly nine letters and digits


def dummy_call(name: str = TOOL_NAME, call_id: str | None = CALL_ID) -> Message:
    """Return an assistant's message that does nothing but call a tool."""
    call: dict[str, Any] = {"type": "function", "function": {"name": name, "arguments": {"key7": _ARGUMENT}}}
    if call_id is not None:
        call = {"id": call_id, **call}
    return Message("assistant", "", tool_calls=(ToolCall.from_dict(call),))


SYSTEM = Message("system", "System7")
QUESTION = Message("user", "User7")
ANSWER = Message("assistant", "Answer7")
REASONED_ANSWER = replace(ANSWER, reasoning=dict.fromkeys(REASONING_KEYS, _THOUGHT))
NEXT_QUESTION = Message("user", "Next7")
CALL = dummy_call()
RESULT = Message("tool", "Result7", other_keys={"name": TOOL_NAME, "tool_call_id": CALL_ID})
TOOL_SCHEMA = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"key7": {"type": "string", "description": "A word."}}},
    },
}

NUMBERED_TEXT = re.compile(r"Spoken\d7")


def numbered_chat(roles: str) -> list[Message]:
    """Return a dummy chat with a role for each letter, as in "suau", and a distinct `NUMBERED_TEXT` in each turn."""
    names: dict[str, Role] = {"s": "system", "u": "user", "a": "assistant"}
    return [Message(names[letter], f"Spoken{index}7") for index, letter in enumerate(roles)]


# A bar inside the brackets marks a control token anywhere. Other tags count only where they frame a plain chat,
# because templates also explain XML to the model in prose.
_BARRED_TAG = re.compile(r"<[|｜][\w.:/-]*[\w▁][\w▁.:/-]*[|｜]?>|<[\w▁.:/-]+[|｜]>")
_FRAMING_TAG = re.compile(r"<</?\w+>>|</?[\w:]+>|\[/?[A-Za-z_]*[A-Z]{3}[A-Z_]*\]")


def probe_text(tokenizer: Any, *messages: Message, to_answer: bool = False) -> str:
    """Render dummy messages with the tokenizer's chat template.

    Return "" if there is no template or it rejects the chat. Rendering the data reports that, with the row.
    """
    as_strings = [message.as_dict() for message in messages]
    as_parts = [message.as_dict() | {"content": [TextPart(message.text).as_dict()]} for message in messages]
    for chat in (as_strings, as_parts):  # some multimodal models' templates print parts only
        with suppress(Exception):  # a template is a program, and can raise anything
            text = str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=to_answer))
            if QUESTION.text in text or ANSWER.text in text:
                return text
    return ""


def render_plain_chats(tokenizer: Any) -> str:
    """Render a few dummy chats without tools, and return them joined into one string."""
    texts = [
        probe_text(tokenizer, SYSTEM, QUESTION, ANSWER),
        probe_text(tokenizer, QUESTION, ANSWER, NEXT_QUESTION, ANSWER),
        probe_text(tokenizer, QUESTION, to_answer=True),
    ]
    return " ".join(texts)


def template_sources(tokenizer: Any) -> list[str]:
    """Return the source of the tokenizer's template, or of each if it has several by name."""
    template = tokenizer.chat_template or ""
    if isinstance(template, dict):
        return list(template.values())
    return [template]


def template_text(tokenizer: Any) -> str:
    """Return the template's source joined with renderings of dummy chats, to be searched for the tags it writes."""
    with_tools = probe_text(tokenizer, QUESTION, CALL, RESULT, ANSWER)
    return " ".join([*template_sources(tokenizer), render_plain_chats(tokenizer), with_tools])


def control_tags(tokenizer: Any) -> Iterator[str]:
    """Yield the template's tags that are meant to be one token each, whether or not the vocabulary has them."""
    yield from _BARRED_TAG.findall(template_text(tokenizer))
    for tag in _FRAMING_TAG.findall(_BARRED_TAG.sub(" ", render_plain_chats(tokenizer))):
        if tag not in THINK_TAGS:  # the assistant writes those as part of its text
            yield tag


def leading_ids(tokenizer: Any) -> list[int]:
    """Return what the tokenizer puts before plain text: its BOS, or nothing."""
    full = tokenizer("a", add_special_tokens=True)["input_ids"]
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    start = next((i for i in range(len(full)) if full[i : i + len(bare)] == bare), 0)
    return list(dict.fromkeys(full[:start]))


def control_ids(tokenizer: Any, text: str | None = None) -> list[int]:
    """Return the ids of the non-blank added and special tokens in `text`, in order, or all of them without `text`."""
    added = {token for content, token in tokenizer.get_added_vocab().items() if content.strip()}
    added = (added | set(tokenizer.all_special_ids)) - ({tokenizer.unk_token_id} - {tokenizer.eos_token_id})
    if text is None:
        return sorted(added)
    return [token for token in tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] if token in added]


def turn_end_ids(tokenizer: Any) -> list[int]:
    """Return the first control token after an assistant's words: at the end of a chat, then before another turn."""
    found = []
    for chat in ((QUESTION, ANSWER), (QUESTION, ANSWER, NEXT_QUESTION)):
        ending = _before(_after(probe_text(tokenizer, *chat), ANSWER.text), NEXT_QUESTION.text)
        found += control_ids(tokenizer, ending)[:1]
    return found


def answer_end_ids(tokenizer: Any) -> list[int]:
    """Return `turn_end_ids`, less any token that also closes a thought, after which the model has to go on."""
    after_thought = _after(probe_text(tokenizer, QUESTION, REASONED_ANSWER), _THOUGHT)
    closes_thought = control_ids(tokenizer, _before(after_thought, ANSWER.text))
    turn_ends = turn_end_ids(tokenizer)
    ends = [end for end in turn_ends if end not in closes_thought]
    if not ends:
        ends = control_ids(tokenizer, _after(after_thought, ANSWER.text))[-1:]
    if not ends:
        ends = turn_ends[:1]
    return ends


def call_end_ids(tokenizer: Any) -> list[int]:
    """Return the token with which the assistant hands over to a tool, if the template shows tool calls."""
    called = probe_text(tokenizer, QUESTION, CALL)
    if _ARGUMENT not in called:
        return []

    if control_ids(tokenizer, _after(probe_text(tokenizer, QUESTION, ANSWER), ANSWER.text)):
        closing = control_ids(tokenizer, called.rpartition(_ARGUMENT)[2])
        answer_ends = answer_end_ids(tokenizer)
        for token in closing:
            if token in answer_ends:
                return [token]
        return closing[-1:]

    # This template closes a turn only by opening the next.
    answered = _before(probe_text(tokenizer, QUESTION, CALL, RESULT), RESULT.text)
    return control_ids(tokenizer, answered[shared_length(called, answered) :])[:1]


def tag_opened_by_template(tokenizer: Any) -> str:
    """Return the tag that the generation prompt opens for the model, such as <think>, or "" if it opens none."""
    header = probe_text(tokenizer, QUESTION, to_answer=True).rpartition(QUESTION.text)[2]
    opened = unclosed_thought(header)
    # A tag that comes before every answer, such as <assistant>, names the speaker.
    if extract_answer(opened) is not None and opened.strip() in probe_text(tokenizer, QUESTION, ANSWER):
        return ""
    return opened


# Renders messages as a run does, and adds the generation prompt if the flag is set. Raises RowError.
Render = Callable[[list[Message], bool], str]

# The forms in which a template may read a message's content.
ContentForm = Literal["string", "one part", "parts", "object"]


def supported_content_formats(
    role: Role, question: MessageDict, apply: Callable[[list[MessageDict]], str]
) -> set[ContentForm]:
    """Return the formats of content, such as a string or a list of parts, that the template prints for this role.

    `question` is a user's message in a format that the template reads, and `apply` renders dicts unchanged.
    """
    contents: dict[ContentForm, Any] = {
        "string": "One7 Two7",
        "one part": [TextPart("One7 Two7").as_dict()],
        "parts": [TextPart("One7").as_dict(), TextPart("Two7").as_dict()],
    }
    message: MessageDict = {"role": role}
    before: list[MessageDict] = []
    after: list[MessageDict] = []
    if role == "system":
        after = [question]
    elif role == "assistant":
        before = [question]
    elif role == "tool":
        contents["object"] = {"One7": "Two7"}
        message = RESULT.as_dict()
        before = [question, CALL.as_dict()]

    forms = set()
    for form, content in contents.items():
        with suppress(RowError):
            text = apply([*before, message | {"content": content}, *after])
            # A template that expects a string prints anything else in Python's spelling, or dumps the list of parts.
            if "One7" in text and "Two7" in text and not re.search(r"""'One7|"text": ?"One7""", text):
                forms.add(form)
    return forms


def text_after_answer(render: Render) -> str:
    """Return what the template writes after the words of a chat's last answer."""
    return _after(_render_or_empty(render, [QUESTION, ANSWER]), ANSWER.text)


def tokens_around_turns(render: Render, find_tokens: Callable[[str], list[str]]) -> set[str]:
    """Return the control tokens that open and close turns. `find_tokens` returns the control tokens in a text."""
    opening, _, later_turns = _render_or_empty(render, [QUESTION, ANSWER, NEXT_QUESTION]).partition(QUESTION.text)
    before_system, _, after_system = _render_or_empty(render, [SYSTEM, QUESTION]).partition(SYSTEM.text)
    # A default system text may speak of other tags, so only the tokens at its edges count.
    found = {*find_tokens(later_turns), *find_tokens(opening)[:1], *find_tokens(before_system)[-1:]}
    found |= {token for token in find_tokens(after_system) if "system" in token.lower()}

    call_ending = _after(_render_or_empty(render, [QUESTION, CALL]), _ARGUMENT).rstrip()
    after_call = _after(_render_or_empty(render, [QUESTION, CALL, RESULT], to_answer=True), _ARGUMENT)
    before_result, _, after_result = after_call.removeprefix(call_ending).partition(RESULT.text)
    if after_call.startswith(call_ending):
        found.update(find_tokens(before_result)[:1])
    found.update(find_tokens(after_result)[-1:])
    return found


def can_restore_thought(
    thoughts: ThoughtFormat, render: Render, render_with_thought: Callable[[list[Message]], str], *, is_typed: bool
) -> bool:
    """True if the template drops the last message's thought, and its generation prompt leads up to one.

    With `is_typed` the thought is spelled out in the content, and otherwise it has a key of its own.
    """
    written = thoughts.spelling.format(_THOUGHT) + ANSWER.text
    if is_typed:
        chat = [QUESTION, replace(ANSWER, content=written)]
    else:
        chat = [QUESTION, replace(ANSWER, reasoning={"reasoning_content": _THOUGHT})]
    try:
        if _THOUGHT in render(chat, False):
            return False
        prompt = render([QUESTION], True)
        text = render_with_thought(chat)
    except RowError:
        return False
    header, found, _ = _after(text, QUESTION.text).partition(written)
    has_other_thought = thoughts.opening in header or thoughts.closing in header
    return bool(found) and not has_other_thought and text.startswith(prompt)


def answer_prefix(trained_text: Callable[[Message, Message], str]) -> str:
    """Return what the template writes between its generation prompt and a plain answer, or "" if that has no tag.

    `trained_text` renders a question with its answer, from where training starts.
    """
    try:
        prefix, found, _ = trained_text(QUESTION, ANSWER).partition(ANSWER.text)
    except RowError:  # rendering the data reports this, with the row
        return ""
    if found and ">" in prefix:
        return prefix
    return ""


def _render_or_empty(render: Render, messages: list[Message], *, to_answer: bool = False) -> str:
    """Return the chat's text, or "" if the template rejects it."""
    try:
        return render(messages, to_answer)
    except RowError:
        return ""


def _before(text: str, word: str) -> str:
    """Return the text before the first occurrence of `word`, or all the text if it does not occur."""
    return text.partition(word)[0]


def _after(text: str, word: str) -> str:
    """Return the text after the first occurrence of `word`, or "" if it does not occur."""
    return text.partition(word)[2]
