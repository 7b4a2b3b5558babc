"""Chat turns in their several dialects, brought to the one that chat templates read."""

import json
import re
from collections.abc import Mapping
from typing import Any

from runner.data.read_json import too_deep
from runner.data.records import TOO_DEEP, Number, RowError, excerpt, plain_name

Turn = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")
_SPEAKER_BY_LINE = re.compile(r"(?:\A\s*|\n)(Human|Assistant):[ ]?")


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    raise RowError(f"{what} is {'null' if value is None else excerpt(value)}. Write text there")


def from_json(value: Any, what: str) -> Any:
    """Structured values often arrive spelled out in a string."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise RowError(f"{what} is {excerpt(value)}, which is not valid JSON. Correct it") from None
    if too_deep([parsed]):
        raise RowError(TOO_DEEP)
    return parsed


def turns_of(value: Any, role: str, column: str) -> list[Turn]:
    """A list of turns, one turn, or a string that `role` says."""
    if not isinstance(value, list | dict):
        return [{"role": role, "content": text_of(value, column)}]
    listed = value if isinstance(value, list) else [value]
    return [_turn(turn, f"turn {number} of {column}") for number, turn in enumerate(listed, start=1)]


def _turn(raw: Any, what: str) -> Turn:
    if not isinstance(raw, dict):
        raise RowError(f'{what} is {excerpt(raw)}. Write a turn as {{"role": ..., "content": ...}}')
    turn = {plain_name(str(key)): value for key, value in raw.items() if value is not None}
    speaker = plain_name(str(turn.pop("role", None) or turn.pop("from", "")))
    if speaker not in _ROLES:
        raise RowError(f"{what} has the role {excerpt(speaker)}. Use system, user, assistant or tool")
    content = turn.pop("content") if "content" in turn else turn.pop("value", None)
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, ""
    if calls:
        calls = from_json(calls, f"the tool call in {what}")
        turn["tool_calls"] = [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    if _ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content = "".join(_part(part, what) for part in content)
    content = "" if content is None and calls else text_of(content, f"the content of {what}")
    return {"role": _ROLES[speaker], "content": content, **turn}


def _part(part: Any, what: str) -> str:
    if isinstance(part, dict) and part.get("type", "text") in ("text", "input_text", "output_text"):
        return text_of(part.get("text"), f"a text part of {what}")
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else part
    raise RowError(f"{what} has a content part of type {excerpt(kind)}. Only text can be trained on; remove the part")


def _call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f'a tool call in {what} has no name. Write {{"function": {{"name": ..., "arguments": ...}}}}')
    # OpenAI spells arguments as a string, which a template would quote a second time.
    arguments = from_json(function.get("arguments"), f"the arguments of the tool call in {what}") or {}
    outer = call if "function" in call else {}
    return {"type": "function", **outer, "function": {**function, "arguments": arguments}}


def transcript_turns(text: str) -> list[Turn] | None:
    """The turns of "Human: ... Assistant: ..." text, or None for other text."""
    before, *parts = (_SPEAKER if "\n\nAssistant:" in text else _SPEAKER_BY_LINE).split(text)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return None
    return [{"role": _ROLES[who.lower()], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]


def is_assistant(turn: Mapping[str, Any]) -> bool:
    return bool(turn["role"] == "assistant")


def says_nothing(turn: Turn) -> bool:
    return not (turn["content"].strip() or turn.get("tool_calls"))
