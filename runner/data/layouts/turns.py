"""Reads chat turns in their several dialects as messages."""

import re
from typing import Any

from runner.core.errors import RowError
from runner.core.json_values import from_json
from runner.core.wording import excerpt
from runner.data.records import Number, plain_name
from runner.rendering.masking.omissions import unread_key_note
from runner.rendering.messages import REASONING_KEYS, Content, JsonResult, Message, Parts, Role, TextPart, calls
from runner.rendering.thoughts import THINK_TAGS
from runner.rendering.weights import WEIGHT_KEYS, fractional_weights, is_on, weight_notes, weights

MEDIA = ("images", "image", "videos", "video", "audios", "audio")
ONLY_TEXT = "Only text is trained, and a multimodal model's vision and audio towers stay frozen"

# The longest agent traces have about 2,000 turns. Each tool result and each of the user's messages counts as one.
MAX_TURNS = 5000
MAX_PARTS = 1000  # of one turn's content

_CALLERS = ("function_call", "tool_call")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_ASSISTANT_PARTS = ("reasoning", "thinking", "tool_call", "tool_use")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")
_SPEAKER_BY_LINE = re.compile(r"(?:\A\s*|\n)(Human|Assistant):[ ]?")
_THOUGHT = re.compile(r"\s*{}.*?{}\s*".format(*THINK_TAGS), re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    raise RowError(f"{what} is {'null' if value is None else excerpt(value)}. Write text there")


def check_turn_count(count: int) -> None:
    """Raise RowError for a chat that is longer than the limit."""
    if count > MAX_TURNS:
        raise RowError(f"the chat has {count:,} turns, and the limit is {MAX_TURNS:,}. Split it into shorter chats")


def turns_of(value: Any, role: Role, column: str) -> list[Message]:
    """Return the messages of a list of turns, of one turn, or of a string that `role` says."""
    if not isinstance(value, list | dict):
        return [Message(role, text_of(value, column))]
    listed = value if isinstance(value, list) else [value]
    check_turn_count(len(listed))
    turns: list[Message] = []
    for number, raw in enumerate(listed, start=1):
        if isinstance(raw, Message):
            turns.append(raw)
            continue
        what = f"turn {number} of {column}"
        if not isinstance(raw, dict):
            raise RowError(f'{what} is {excerpt(raw)}. Write a turn as {{"role": ..., "content": ...}}')
        keys = {plain_name(str(key)): item for key, item in raw.items() if item is not None}
        if keys and keys.keys() <= _ROLES.keys():  # ms-swift's {"human": ..., "assistant": ...}
            in_order = sorted(keys, key=lambda who: ("system", "user", "tool", "assistant").index(_ROLES[who]))
            turns += [_turn(who, {"content": keys[who]}, what) for who in in_order]
            continue
        speaker = plain_name(str(keys.pop("role", None) or keys.pop("from", "")))
        turn = _turn(speaker, keys, what)
        # ms-swift writes each call of one answer as a turn of its own, after the answer's text.
        if speaker == "tool_call" and turns and turns[-1].is_assistant and bool(turns[-1].weight) == bool(turn.weight):
            turn = _with_call(turns.pop(), turn)
        turns.append(turn)
    return turns


def _with_call(answer: Message, call: Message) -> Message:
    """Return an answer joined with the turn after it, which holds a tool call."""
    content = answer.content
    if call.text:
        content = answer.text + call.text
    keys = call.as_dict() | answer.as_dict()
    keys |= answer.fractional_weights(in_tool_calls=False) | call.fractional_weights(in_tool_calls=False)
    keys["content"] = content
    keys["tool_calls"] = [each.as_dict() for each in answer.tool_calls + call.tool_calls]
    return Message.from_dict(keys)


def _turn(speaker: str, turn: dict[str, Any], what: str) -> Message:
    """Return the message that a turn's keys describe. `what` names the turn in a RowError."""
    if speaker not in _ROLES:
        raise RowError(f"{what} has the role {excerpt(speaker)}. Use system, user, assistant or tool")
    role = _ROLES[speaker]
    content = next((turn.pop(key) for key in ("content", "value", "refusal") if key in turn), None)
    if turn:
        weights(turn)
        if media := next((key for key in MEDIA if turn.get(key)), None):
            raise RowError(f"{what} has {media}. {ONLY_TEXT}; remove the key")
    called = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if speaker in _CALLERS and not called:
        content, called = _text_and_calls(content)
    if called:
        called = from_json(called, f"the tool call in {what}")
        turn["tool_calls"] = [_call(call, what) for call in (called if isinstance(called, list) else [called])]
    if role == "tool" and isinstance(content, dict | list | bool | float) and not _are_parts(content):
        content = content.spelling if isinstance(content, Number) else JsonResult(content)
    elif isinstance(content, list) or _are_parts([content]):
        content = _parts(content if isinstance(content, list) else [content], turn, role, what)
    if content is None and (called or any(turn.get(key) for key in REASONING_KEYS)):
        content = ""
    if not isinstance(content, Content):
        content = text_of(content, f"the content of {what}")
    return Message.from_dict({"role": role, "content": content, **turn})


def _text_and_calls(said: Any) -> tuple[str, Any]:
    """LLaMA-Factory lets a thought come before the calls, and tags around them."""
    if not isinstance(said, str):
        return "", said
    thought = found[0] if (found := _THOUGHT.match(said)) else ""
    rest = said[len(thought) :]
    # Without a closing tag at the end, the search would read on to the end from every opening one.
    if rest.strip() and not rest.rstrip().endswith("</tool_call>"):
        return thought, rest
    is_tagged = not _TAGGED_CALL.sub("", rest).strip()
    return thought, _TAGGED_CALL.findall(rest) if is_tagged else rest


def _are_parts(content: Any) -> bool:
    def is_part(part: Any) -> bool:
        if not isinstance(part, dict):
            return isinstance(part, str)
        kind = str(part.get("type"))
        return kind in _TEXT_PARTS or part.keys() == {"text"} or any(word in kind for word in MEDIA)

    return isinstance(content, list) and bool(content) and all(map(is_part, content)) and isinstance(content[0], dict)


def _parts(listed: list[Any], turn: dict[str, Any], role: str, what: str) -> Parts:
    """Return a turn's content parts. Reasoning and calls among them go into `turn`."""
    if len(listed) > MAX_PARTS:
        raise RowError(f"{what} has {len(listed):,} content parts, and the limit is {MAX_PARTS:,}. Join them")
    items = []
    notes = []
    fractions: dict[str, float] = {}
    for raw in listed:
        given = raw if isinstance(raw, dict) else {"text": raw}
        part = {plain_name(str(key)): value for key, value in given.items() if value is not None}
        kind = part.pop("type", "text")
        if kind not in _TEXT_PARTS and not (kind in _ASSISTANT_PARTS and role == "assistant"):
            raise RowError(f"{what} has a content part of type {excerpt(kind)}. {ONLY_TEXT}; remove the part")
        if media := next((key for key in part if any(word in key for word in MEDIA)), None):
            raise RowError(f"{what} has a content part with {media}. {ONLY_TEXT}; remove the part")
        if kind not in _TEXT_PARTS and not is_on(part):
            raise RowError(
                f"{what} switches off a part of type {excerpt(kind)}. Switch off the turn, or remove the part"
            )
        fractions |= fractional_weights(part)
        said = next((part.pop(key) for key in ("text", "value", "content", kind) if key in part), None)
        if kind in _TEXT_PARTS:
            items.append(TextPart(text_of(said, f"a text part of {what}"), trained=is_on(part)))
        elif kind in ("reasoning", "thinking"):
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text_of(said, f"the reasoning of {what}")
        else:
            turn["tool_calls"] = [*calls(turn), _call(part if said is None else said, what)]
            part = {} if said is None else part
        notes += weight_notes(part)
        notes += [unread_key_note(key, "a part") for key in part if key not in WEIGHT_KEYS]
    return Parts(tuple(items), notes=tuple(notes), fractional_weights=fractions)


def _call(call: Any, what: str) -> dict[str, Any]:
    call = from_json(call, f"the tool call in {what}")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f'a tool call in {what} has no name. Write {{"function": {{"name": ..., "arguments": ...}}}}')
    key = next((key for key in ("arguments", "parameters", "args", "input") if key in function), "arguments")
    # OpenAI spells arguments as a string, which a template would quote a second time.
    arguments = from_json(function.get(key), f"the arguments of the tool call in {what}") or {}
    function = {("arguments" if name == key else name): value for name, value in function.items()}
    outer = call if "function" in call else {"id": function.pop("id")} if "id" in function else {}
    return {"type": "function", **outer, "function": {**function, "arguments": arguments}}


def transcript_turns(text: str) -> list[Message] | None:
    """The turns of "Human: ... Assistant: ..." text, or None for other text."""
    before, *parts = (_SPEAKER if "\n\nAssistant:" in text else _SPEAKER_BY_LINE).split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    return [Message(_ROLES[who.lower()], said) for who, said in zip(parts[::2], parts[1::2], strict=True)]
