"""Names what a chat template leaves out of a row, in a note for the user or in an error.

A note is a sentence with {rows} in it, which the data pipeline fills with the count of the rows that have it.
"""

from collections.abc import Collection
from typing import NamedTuple

from runner.core.errors import RowError, excerpt
from runner.rendering.chat_template import Arguments, ChatTemplate
from runner.rendering.masking.marked_chat import MarkedChat, Piece, TemplateOutput
from runner.rendering.masking.spans import OTHER_TEMPLATE
from runner.rendering.messages import Message, Parts
from runner.rendering.weights import WEIGHT_KEYS, parse_weights, weight_notes

PER_TURN = "with rl_method=sft, data.history=per_turn trains"
_LEFT_OUT = "The chat template leaves out part of a turn, {}, in {{rows}}"
LOST_REASONING = _LEFT_OUT.format("its reasoning")
_ONCE_TURNS_FOLLOW = ", once later turns follow"

# Among these are the keys that tie a result to its call. Most templates go by order instead, which loses nothing.
_KEYS_OF_A_RESULT = {"tool_call_id", "name"}
_KEYS_OF_A_CALL = {"id", "type", "index", "function", "name", "arguments"}


class TurnNote(NamedTuple):
    """A note on one turn of a chat."""

    turn: int
    text: str

    @property
    def is_lost_to_later_turns(self) -> bool:
        """True if the note reports trained content that the template drops only because later turns follow."""
        return _ONCE_TURNS_FOLLOW in self.text


def omitted_piece_notes(chat: MarkedChat, whole: TemplateOutput, trained: Collection[int]) -> list[TurnNote]:
    """Return a note for each text, thought or tool call that the template left out of the rendering `whole`.

    Raise RowError where a trained answer makes no sense without it. `trained` holds the indices of the trained turns,
    and may include one that is yet to be written.
    """
    trained = set(trained)
    notes = []
    for piece in chat.pieces:
        if whole.has(piece):
            continue
        role = chat.messages[piece.turn].role
        if role == "assistant":
            note = _assistant_omission_note(chat, whole, piece, piece.turn in trained)
        elif role == "system":
            note = _LEFT_OUT.format("its system text") + "; data.fold_system=true moves it into a user turn"
        elif _next_assistant_index(chat.messages, piece.turn) in trained:
            raise RowError(f"the chat template leaves out its {role} turn. {OTHER_TEMPLATE}")
        elif role == "tool":
            note = _LEFT_OUT.format("a tool's result")
        else:
            note = _LEFT_OUT.format("a user's text")
        notes.append(TurnNote(piece.turn, note))
    return notes


def _next_assistant_index(messages: list[Message], index: int) -> int:
    """Return the index of the assistant's next turn, which may be one after the last."""
    return next((i for i in range(index, len(messages)) if messages[i].is_assistant), len(messages))


def _assistant_omission_note(chat: MarkedChat, whole: TemplateOutput, piece: Piece, is_trained: bool) -> str:
    """Return the note on a piece that is missing from an assistant's turn, or raise RowError."""
    if piece.kind == "call":
        name = "a tool call"
    elif piece.kind == "reasoning":
        name = "its reasoning"
    elif chat.messages[piece.turn].tool_calls:
        name = "its text beside a tool call"
    else:
        name = "an assistant's text"

    if not is_trained:
        return _LEFT_OUT.format(f"{name} in the history") + ", as it does at inference"
    if piece.kind == "call":
        if any(whole.has(other) for other in chat.turn_pieces(piece.turn) if other.kind == "call"):
            raise RowError(
                "the chat template leaves out its tool calls beyond one a turn. "
                "Give each call a turn of its own, followed by its result"
            )
        raise RowError(f"the chat template leaves out its tool calls. {OTHER_TEMPLATE}")
    if chat.render_excerpt_through(piece.turn).has(piece):
        return _LEFT_OUT.format(name + _ONCE_TURNS_FOLLOW) + f"; {PER_TURN} it"
    if piece.kind == "text" and chat.is_left_out(piece.turn, whole):
        raise RowError(f"the chat template leaves out its assistant turn. {OTHER_TEMPLATE}")
    return _LEFT_OUT.format(name)


def unread_key_note(key: str, of: str) -> str:
    """Return the note that a key has no effect. `of` says what it is a key of."""
    return f"The key {excerpt(key)} of {of} is not read, in {{rows}}"


def unread_input_notes(template: ChatTemplate, messages: list[Message], arguments: Arguments) -> set[str]:
    """Return notes on the keys, tools and arguments that neither training nor the template makes use of."""
    notes: set[str] = set()
    unknown_keys: set[str] = set()
    for message in messages:
        if isinstance(message.content, Parts):
            notes.update(message.content.notes)
        if not message.has_only_content:
            notes.update(_notes_on_weights_and_calls(template, message))
            unknown_keys.update(_unknown_keys(message))
    if not unknown_keys and not arguments:
        return notes

    text = template.text(messages, arguments)

    def renders_the_same(other_messages: list[Message], other_arguments: Arguments) -> bool:
        """True if the template gives `text` for these too."""
        try:
            return template.text(other_messages, other_arguments) == text
        except RowError:
            return False

    for key in unknown_keys:
        if not template.mentions(key) or renders_the_same([each.without_keys([key]) for each in messages], arguments):
            notes.add(unread_key_note(key, "a turn"))

    without_tools = {name: value for name, value in arguments.items() if name != "tools"}
    notes.update(unread_key_note(key, "chat_template_kwargs") for key in without_tools if not template.mentions(key))
    names = [str(tool.get("function", tool).get("name", "")) for tool in arguments.get("tools") or []]
    if names and (any(name not in text for name in names) or renders_the_same(messages, without_tools)):
        notes.add("The chat template does not show the model the tools of {rows}")
    return notes


def _notes_on_weights_and_calls(template: ChatTemplate, message: Message) -> list[str]:
    """Return notes on a message's loss weights that are ignored, and on unread keys of its tool calls."""
    notes = weight_notes(message.other_keys)
    if not message.is_assistant:
        for key, weight in parse_weights(message.other_keys).items():
            if weight:
                notes.append(unread_key_note(key, "a turn that is not the assistant's"))
    for call in message.tool_calls:
        for key in (*call.given, *call.given["function"]):
            if key not in _KEYS_OF_A_CALL and not template.mentions(key):
                notes.append(unread_key_note(key, "a tool call"))
    return notes


def _unknown_keys(message: Message) -> list[str]:
    """Return the message's non-empty keys that training does not read, though a template might."""
    known = {"tool_calls", *WEIGHT_KEYS}
    if message.role == "tool":
        known |= _KEYS_OF_A_RESULT
    return [key for key, value in message.other_keys.items() if key not in known and value not in ("", [], {})]
