"""Chat turns and tool schemas in their several dialects, brought to the one that chat templates read."""

import re
from collections.abc import Mapping
from typing import Any

from runner.core.errors import RowError
from runner.core.json_values import from_json
from runner.core.wording import excerpt
from runner.data.records import Number, plain_name
from runner.rendering.content import (
    SWITCHES,
    Parts,
    Structured,
    fractional_weights,
    is_on,
    unread_remark,
    weight_remarks,
    weights,
)

Turn = dict[str, Any]

# transformers gives a template a turn's reasoning under the name that it reads.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MEDIA = ("images", "image", "videos", "video", "audios", "audio")
ONLY_TEXT = "Only text is trained, and a multimodal model's vision and audio towers stay frozen"

# The longest agent traces have about 2,000 turns. Each tool result and each of the user's messages counts as one.
MAX_TURNS = 5000
MAX_PARTS = 1000  # of one turn's content

_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_ASSISTANT_PARTS = ("reasoning", "thinking", "tool_call", "tool_use")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")
_SPEAKER_BY_LINE = re.compile(r"(?:\A\s*|\n)(Human|Assistant):[ ]?")
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_NOTHING = re.compile(r"(?:[\s\u200b\ufeff]|</?think>)*+")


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


def turns_of(value: Any, role: str, column: str) -> list[Turn]:
    """A list of turns, one turn, or a string that `role` says."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": text_of(value, column)}]
    listed = value if isinstance(value, list) else [value]
    check_turn_count(len(listed))
    turns: list[Turn] = []
    for number, raw in enumerate(listed, start=1):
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
        if speaker == "tool_call" and turns and is_assistant(turns[-1]) and is_on(turns[-1]) == is_on(turn):
            text = turns[-1]["content"] + turn["content"] if turn["content"] else turns[-1]["content"]
            fractions = _own_fractions(turns[-1]) | _own_fractions(turn)
            turn = {**turn, **turns[-1], **fractions, "content": text, "tool_calls": calls(turns.pop()) + calls(turn)}
        turns.append(turn)
    return turns


def _turn(speaker: str, turn: dict[str, Any], what: str) -> Turn:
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
        content = content.spelling if isinstance(content, Number) else Structured.of(content)
    elif isinstance(content, list) or _are_parts([content]):
        content = _parts(content if isinstance(content, list) else [content], turn, role, what)
    is_silent = content is None and (called or any(turn.get(key) for key in REASONING_KEYS))
    return {"role": role, "content": "" if is_silent else text_of(content, f"the content of {what}"), **turn}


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
    """The text parts. Reasoning and calls among them go into `turn`."""
    if len(listed) > MAX_PARTS:
        raise RowError(f"{what} has {len(listed):,} content parts, and the limit is {MAX_PARTS:,}. Join them")
    texts, trained, remarks = [], [], []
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
            texts.append(text_of(said, f"a text part of {what}"))
            trained.append(is_on(part))
        elif kind in ("reasoning", "thinking"):
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text_of(said, f"the reasoning of {what}")
        else:
            turn["tool_calls"] = [*calls(turn), _call(part if said is None else said, what)]
            part = {} if said is None else part
        remarks += [*weight_remarks(part), *(unread_remark(key, "a part") for key in part if key not in SWITCHES)]
    return Parts.of(texts, trained, remarks, fractions)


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


def tools_of(value: Any) -> list[dict[str, Any]]:
    """Tool schemas as {"type": "function", "function": ...}, which is what a server gives a template."""
    listed = from_json(value, "tools") or []
    tools = [from_json(tool, "a tool") for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(tool, dict) and tool.keys() & {"function", "name", "type"} for tool in tools):
        raise RowError(f"tools is {excerpt(listed)}. Write a list of JSON schemas, or set data.columns.tools=null")
    return [_wrapped(tool) for tool in tools]


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" not in tool:
        if "name" not in tool or tool.get("type", "function") != "function":
            return tool  # a built-in one, such as {"type": "code_interpreter"}
        tool = {"function": {key: value for key, value in tool.items() if key != "type"}}
    function = from_json(tool["function"], "a tool")
    if not isinstance(function, dict):
        raise RowError(f"a tool's function is {excerpt(function)}. Write its JSON schema there")
    function = {("parameters" if key == "input_schema" else key): value for key, value in function.items()}
    if isinstance(function.get("parameters"), str):
        function["parameters"] = from_json(function["parameters"], "the parameters of a tool") or {}
    return {**({} if "type" in tool else {"type": "function"}), **tool, "function": function}


def transcript_turns(text: str) -> list[Turn] | None:
    """The turns of "Human: ... Assistant: ..." text, or None for other text."""
    before, *parts = (_SPEAKER if "\n\nAssistant:" in text else _SPEAKER_BY_LINE).split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    return [{"role": _ROLES[who.lower()], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]


def is_assistant(turn: Mapping[str, Any]) -> bool:
    return bool(turn["role"] == "assistant")


def calls(turn: Turn) -> list[dict[str, Any]]:
    return turn.get("tool_calls") or []


def _own_fractions(turn: Turn) -> dict[str, float]:
    content = turn["content"]
    return fractional_weights(turn) | (content.fractions if isinstance(content, Parts) else {})


def fractions_in(turn: Turn) -> dict[str, float]:
    """Return the weights other than 0 and 1 on a turn, its parts and its tool calls, by key."""
    found = _own_fractions(turn)
    for call in calls(turn):
        found |= fractional_weights(call) | fractional_weights(call["function"])
    return found


def says_nothing(turn: Turn) -> bool:
    return bool(_NOTHING.fullmatch(turn["content"])) and not calls(turn)


def is_switched_on(turn: Turn) -> bool:
    """Whether an assistant's turn is meant to be trained, at least in part."""
    content = turn["content"]
    if isinstance(content, Parts) and not all(content.trained) and not calls(turn):
        kept = "".join(text for text, is_trained in zip(content.texts, content.trained, strict=True) if is_trained)
        return is_on(turn) and not _NOTHING.fullmatch(kept)
    return len(turn) == 2 or is_on(turn)


def is_trained(turn: Turn) -> bool:
    return is_assistant(turn) and is_switched_on(turn) and not says_nothing(turn)
