"""Makes up the ids that tie a tool's result to its call, for chat templates that need them.

ShareGPT, Gemini and sampled episodes have no such ids, and Mistral's templates reject any but nine letters and digits.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from string import ascii_letters, digits
from typing import Any

import xxhash

from runner.core.errors import RowError
from runner.rendering import probes
from runner.rendering.chat_template import ChatTemplate
from runner.rendering.messages import Message, ToolCall

_ALPHABET = ascii_letters + digits
_LENGTH = len(probes.CALL_ID)
# Longer ids are probed as ids of this length.
_LONGEST_PROBED = 64
_PROBE_IDS = (probes.CALL_ID, "other0007")


class CallIds:
    """Knows what one template asks of call ids, and gives a chat the ids that it lacks."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._accepted: dict[tuple[int, bool], bool] = {}

    def complete(self, prompt: list[Message], answers: list[list[Message]]) -> list[list[Message]]:
        """Return the prompt and then each answer, with an id that the template takes on every call and result.

        An id depends only on its call and on the turns before it, so answers that start alike stay alike. The chats
        are returned as they are if the template needs no ids.
        """
        chats = [prompt, *answers]
        has_tools = any(message.tool_calls or message.role == "tool" for chat in chats for message in chat)
        if not has_tools or not self._are_needed:
            return chats
        before = _Numbering(self)
        completed = [list(before.complete(prompt))]
        for answer in answers:
            numbering = replace(before, waiting=list(before.waiting))
            completed.append(list(numbering.complete(answer)))
        return completed

    def accepts(self, call_id: Any) -> bool:
        """True if a row's own id can stay: there is one, and the template takes one of its length and characters."""
        if call_id is None or call_id == "":
            return False
        text = str(call_id)
        shape = (min(len(text), _LONGEST_PROBED), text.isalnum())
        if shape not in self._accepted:
            length, is_alphanumeric = shape
            sample = "7" * length
            if not is_alphanumeric:
                sample = "_" + sample[1:]
            self._accepted[shape] = self._render([sample]) is not None
        return self._accepted[shape] and (isinstance(call_id, str) or self._render([call_id]) is not None)

    @cached_property
    def _are_needed(self) -> bool:
        """True if the template fails without ids, leaves a gap for them, or takes a result for another call's.

        A template that shows an id only where there is one does not need any.
        """
        for ids in (_PROBE_IDS, _PROBE_IDS[:1]):  # some templates take only one call a turn
            with_ids = self._render(list(ids))
            if with_ids is None:
                continue
            without_ids = self._render([None] * len(ids))
            if without_ids is None:
                return True
            if not any(call_id in with_ids for call_id in ids):
                return with_ids != without_ids
            return without_ids in (_replaced(with_ids, ids, gap) for gap in ("", "None"))
        return False

    def _render(self, ids: list[Any]) -> str | None:
        """Return a dummy chat with a call and a result for each id, where None is no id, or None if it is rejected."""
        calls: list[ToolCall] = []
        results = []
        for number, call_id in enumerate(ids):
            name = f"tool{number}7"
            calls += probes.dummy_call(name, call_id).tool_calls
            keys = {"name": name}
            if call_id is not None:
                keys["tool_call_id"] = call_id
            results.append(replace(probes.RESULT, other_keys=keys))
        chat = [probes.QUESTION, replace(probes.CALL, tool_calls=tuple(calls)), *results, probes.ANSWER]
        try:
            return self._template.text(chat, {})
        except RowError:
            return None


def _replaced(text: str, ids: tuple[str, ...], gap: str) -> str:
    """Return the text with `gap` in the place of each id."""
    for call_id in ids:
        text = text.replace(call_id, gap)
    return text


@dataclass(frozen=True)
class _WaitingCall:
    """A call whose result has not come yet."""

    name: str
    given_id: Any  # as the row has it, or None
    id: Any  # as the template gets it


@dataclass
class _Numbering:
    """Walks through one chat, gives its calls ids, and matches the results to them."""

    ids: CallIds
    count: int = 0  # of the ids that calls and results have been given so far
    waiting: list[_WaitingCall] = field(default_factory=list)
    follows_call: bool = False

    def complete(self, messages: list[Message]) -> Iterator[Message]:
        """Yield the chat's next messages with their ids."""
        for message in messages:
            if message.role == "tool":
                yield self._complete_result(message)
            elif message.tool_calls:
                # ShareGPT writes calls that are made together as turns that follow each other.
                if not self.follows_call:
                    self.waiting = []
                yield replace(message, tool_calls=tuple(map(self._complete_call, message.tool_calls)))
            else:
                yield message
            self.follows_call = bool(message.tool_calls)

    def _complete_call(self, call: ToolCall) -> ToolCall:
        """Return a call with an id, and let it wait for its result."""
        given_id = call.given.get("id")
        call_id = self._usable_id(given_id, [call.name, call.arguments])
        self.waiting.append(_WaitingCall(call.name, given_id, call_id))
        if call_id == given_id:
            return call
        # The keys stand as those of a call that came with an id, since a template may print them all.
        return replace(call, given={"type": "function", "id": call_id, **call.given} | {"id": call_id})

    def _complete_result(self, result: Message) -> Message:
        """Return a result with the id of its call."""
        given_id = result.other_keys.get("tool_call_id")
        call = self._answered_call(given_id, result.other_keys.get("name"))
        if call is None:
            call_id = self._usable_id(given_id, result.other_keys.get("name"))
        else:
            self.waiting.remove(call)
            call_id = call.id
        return replace(result, other_keys={**result.other_keys, "tool_call_id": call_id})

    def _answered_call(self, given_id: Any, name: Any) -> _WaitingCall | None:
        """Return the waiting call that a result answers: by its id, or else by its name, or else the first one.

        A result with an id of its own answers no call that has another.
        """
        candidates = self.waiting
        if given_id is not None:
            for call in self.waiting:
                if call.given_id == given_id:
                    return call
            candidates = [call for call in self.waiting if call.given_id is None]
        for call in candidates:
            if call.name == name:
                return call
        return next(iter(candidates), None)

    def _usable_id(self, given_id: Any, content: Any) -> Any:
        """Return the row's own id if the template takes it, or else one that is made of its place and `content`."""
        self.count += 1
        if self.ids.accepts(given_id):
            return given_id
        number = xxhash.xxh3_64_intdigest(json.dumps([self.count, content], default=str).encode())
        characters = []
        for _ in range(_LENGTH):
            number, index = divmod(number, len(_ALPHABET))
            characters.append(_ALPHABET[index])
        return "".join(characters)
