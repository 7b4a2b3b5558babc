"""Reads what a model wrote: its message with any tool calls, and the part of it that a reader would see."""

import copy
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from runner.core.errors import Refusal, RowError
from runner.rendering.chat_template import ChatTemplate
from runner.rendering.messages import REASONING_KEYS, MessageDict, TextOrDicts, get_tool_calls, is_assistant
from runner.rendering.probes import QUESTION, TOOL_SCHEMA, dummy_call
from runner.rendering.thoughts import extract_answer
from runner.rendering.tool_schemas import ToolSchema


def without_thoughts(completion: TextOrDicts) -> TextOrDicts:
    """Return a completion without its reasoning. A message whose thought never ends is left empty."""
    if isinstance(completion, str):
        return extract_answer(completion) or ""
    messages = []
    for message in completion:
        shown = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        if is_assistant(message):
            shown["content"] = extract_answer(str(message.get("content") or "")) or ""
        messages.append(shown)
    return messages


def is_cut_off_in_thought(completion: TextOrDicts) -> bool:
    """True if a completion ends inside a thought, and so has no answer."""
    if isinstance(completion, str):
        return extract_answer(completion) is None
    return extract_answer(str(completion[-1].get("content") or "")) is None


class MalformedCall(ValueError):
    """The model wrote a tool call that cannot be read."""


class MessageParser:
    """Parses sampled tokens with the first of transformers' response templates that fits the chat template."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        """Choose the first response template that parses a dummy tool call correctly, or refuse if none does."""
        self._tokenizer = tokenizer
        self._stop_ids = list(stop_ids)
        for response_template in _response_templates(tokenizer):
            self._response_template = response_template
            with suppress(MalformedCall, RowError):
                if self._round_trips_tool_call():
                    return
        raise Refusal(
            "The chat template writes no tool calls, or none that can be read back. Train with "
            "model.chat_template=chatml, or give the tokenizer a response_template."
        )

    def parse(self, context: list[int], ids: list[int], schemas: list[ToolSchema]) -> MessageDict:
        """Parse the tokens `ids`, which follow `context` and end with a stop, into a message. Raises MalformedCall."""
        # A template expects one stop after a call, and a model may use another, as Llama 3.1 does.
        for stop in dict.fromkeys([ids[-1], *self._stop_ids]):
            try:
                return self._parse_exactly(context, [*ids[:-1], stop], schemas)
            except (ValueError, TypeError, RecursionError) as error:
                cause = error
        raise MalformedCall(str(cause))

    def _parse_exactly(self, context: list[int], ids: list[int], schemas: list[ToolSchema]) -> MessageDict:
        """Parse the tokens without trying other stop tokens. Raise ValueError for a malformed tool call."""
        message = self._tokenizer.parse_response(ids, self._response_template, prefix=context, tools=schemas)
        message["content"] = str(message.get("content") or "").removesuffix(self._tokenizer.decode(ids[-1:]))
        for call in get_tool_calls(message):
            function = None
            if isinstance(call, dict):
                function = call.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError("it names no tool")
            function["arguments"] = function.get("arguments") or {}
            if not isinstance(function["arguments"], dict):
                raise ValueError("its arguments are not an object")
        return dict(message)

    def _round_trips_tool_call(self) -> bool:
        """True if the response template gives back a dummy call that the chat template has written."""
        written = dummy_call(call_id=None)
        text = ChatTemplate(self._tokenizer, {}).text([QUESTION, written], {"tools": [TOOL_SCHEMA]}).rstrip()
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        if ids[-1] not in self._stop_ids:
            ids += self._stop_ids[:1]
        # The parser finds the message's start in the context by itself.
        read = self.parse(ids[:-1], ids[-1:], [TOOL_SCHEMA])
        return [call["function"] for call in get_tool_calls(read)] == [
            call["function"] for call in get_tool_calls(written.as_dict())
        ]


def _response_templates(tokenizer: Any) -> Iterator[dict[str, Any]]:
    """Yield the response templates that may fit the tokenizer, the likeliest first."""
    from trl import chat_template_utils as known

    if not tokenizer.chat_template:
        return
    if own := getattr(tokenizer, "response_template", None):
        yield own
    with suppress(ValueError):  # TRL knows a template by its whole text. The copy keeps its choice out of final/.
        yield known.add_response_schema(copy.copy(tokenizer)).response_template
    yield from (known.qwen3_template, known.qwen3_5_template, known.llama3_template)
