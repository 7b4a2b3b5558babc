"""What a chat template left out of a row, by its right name."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from runner.core.errors import RowError
from runner.data.layouts.turns import REASONING_KEYS, Turn, calls, is_assistant
from runner.rendering.content import SWITCHES, Parts, unread_remark, weight_remarks, weights
from runner.rendering.marks import MarkedChat, Output, Piece
from runner.rendering.spans import OTHER_TEMPLATE
from runner.rendering.templating import ChatTemplate

PER_TURN = "with rl_method=sft, data.history=per_turn trains"
_LEFT_OUT = "The chat template leaves out part of a turn, {}, in {{rows}}"
LOST_REASONING = _LEFT_OUT.format("its reasoning")
_ONCE_TURNS_FOLLOW = ", once later turns follow"
# These tie a result to its call, and most templates go by order instead.
_BOOKKEEPING = {"tool": {"tool_call_id", "name"}, "call": {"id", "type", "index", "function", "name", "arguments"}}


def losses(chat: MarkedChat, whole: Output, trained: Collection[int]) -> Iterator[tuple[int, str]]:
    """A note for each piece that is not in `whole`, after the index of its turn.

    Raises RowError where an answer makes no sense without the piece. `trained` may hold a turn yet to be written.
    """
    trained = set(trained)
    for piece in chat.pieces:
        if whole.has(piece):
            continue
        turn = chat.turns[piece.turn]
        if is_assistant(turn):
            yield piece.turn, _lost_from_answer(chat, whole, piece, piece.turn in trained)
        elif turn["role"] == "system":
            yield piece.turn, _LEFT_OUT.format("its system text") + "; data.fold_system=true moves it into a user turn"
        elif _is_answered(chat.turns, piece.turn, trained):
            raise RowError(f"the chat template leaves out its {turn['role']} turn. {OTHER_TEMPLATE}")
        else:
            yield piece.turn, _LEFT_OUT.format("a tool's result" if turn["role"] == "tool" else "a user's text")


def is_lost_to_later_turns(note: str) -> bool:
    """Whether a note is about a trained piece that the template would print if the chat ended with its turn."""
    return _ONCE_TURNS_FOLLOW in note


def _is_answered(turns: list[Turn], index: int, trained: Collection[int]) -> bool:
    return next((i for i in range(index, len(turns)) if is_assistant(turns[i])), len(turns)) in trained


def _lost_from_answer(chat: MarkedChat, whole: Output, piece: Piece, is_trained: bool) -> str:
    has_calls = bool(calls(chat.turns[piece.turn]))
    name = {"call": "a tool call", "reasoning": "its reasoning"}.get(piece.kind)
    name = name or ("its text beside a tool call" if has_calls else "an assistant's text")
    if not is_trained:
        return _LEFT_OUT.format(f"{name} in the history") + ", as it does at inference"
    if piece.kind == "call":
        kept = any(whole.has(other) for other in chat.pieces_of(piece.turn) if other.kind == "call")
        if kept:
            raise RowError(
                "the chat template leaves out its tool calls beyond one a turn. "
                "Give each call a turn of its own, followed by its result"
            )
        raise RowError(f"the chat template leaves out its tool calls. {OTHER_TEMPLATE}")
    if chat.through_nearby(piece.turn).has(piece):
        return _LEFT_OUT.format(name + _ONCE_TURNS_FOLLOW) + f"; {PER_TURN} it"
    if piece.kind == "text" and not any(map(whole.has, chat.pieces_of(piece.turn))):
        raise RowError(f"the chat template leaves out its assistant turn. {OTHER_TEMPLATE}")
    return _LEFT_OUT.format(name)


def unread(template: ChatTemplate, turns: list[Turn], arguments: Mapping[str, Any]) -> set[str]:
    """Notes on the keys, tools and arguments that neither the encoder nor the template makes use of."""
    notes: set[str] = set()
    extra: set[str] = set()
    for turn in turns:
        if isinstance(turn["content"], Parts):
            notes.update(turn["content"].remarks)
        if len(turn) == 2:
            continue
        notes.update(weight_remarks(turn))
        if not is_assistant(turn):
            asked = (key for key, weight in weights(turn).items() if weight)
            notes.update(unread_remark(key, "a turn that is not the assistant's") for key in asked)
        thoughts = (key for key in REASONING_KEYS if isinstance(turn.get(key), str))
        known = {"role", "content", "tool_calls", *thoughts, *SWITCHES, *_BOOKKEEPING.get(turn["role"], ())}
        extra.update(key for key in turn.keys() - known if turn[key] not in ("", [], {}))
        own = (key for call in calls(turn) for key in (*call, *call["function"]) if key not in _BOOKKEEPING["call"])
        notes.update(unread_remark(key, "a tool call") for key in own if not template.mentions(key))
    if not extra and not arguments:
        return notes
    text = template.text(turns, arguments)

    def is_same(other_turns: list[Turn], other_arguments: Mapping[str, Any]) -> bool:
        try:
            return template.text(other_turns, other_arguments) == text
        except RowError:
            return False

    for key in extra:
        if not template.mentions(key) or is_same([_without(turn, key) for turn in turns], arguments):
            notes.add(unread_remark(key, "a turn"))
    given = (key for key in arguments if key != "tools" and not template.mentions(key))
    notes.update(unread_remark(key, "chat_template_kwargs") for key in given)
    names = [str(tool.get("function", tool).get("name", "")) for tool in arguments.get("tools") or []]
    if names and (any(name not in text for name in names) or is_same(turns, _without(arguments, "tools"))):
        notes.add("The chat template does not show the model the tools of {rows}")
    return notes


def _without(keys: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in keys.items() if name != key}
