"""Reads an assistant's turn, with its tool calls, from the tokens that it sampled."""

import copy
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from runner.core.errors import Refusal, RowError
from runner.data.layouts.turns import Turn, calls
from runner.rendering.render import Renderer
from runner.rendering.tokenizer import stop_token_ids

Schema = dict[str, Any]

_QUESTION = [{"role": "user", "content": "Question"}]
_CALL = {"name": "probe", "arguments": {"word": "Seven"}}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
_SCHEMA = {"type": "function", "function": {"name": "probe", "description": "A probe.", "parameters": _PARAMETERS}}


class MalformedCall(ValueError):
    pass


class CallParser:
    """Takes the first of transformers' response templates that reads back a call as the chat template writes it."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int] | None = None) -> None:
        self._tokenizer, self._stop_ids = tokenizer, list(stop_ids or stop_token_ids(tokenizer))
        for template in _response_templates(tokenizer):
            self._template = template
            with suppress(MalformedCall, RowError):
                if self._reads_back():
                    return
        raise Refusal(
            "The chat template writes no tool calls, or none that can be read back. Train with "
            "model.chat_template=chatml, or give the tokenizer a response_template."
        )

    def parse(self, context: list[int], ids: list[int], schemas: list[Schema]) -> Turn:
        """`ids` follow `context`, and end with a stop token. Raises MalformedCall."""
        # A template expects one stop after a call, and a model may use another, as Llama 3.1 does.
        for stop in dict.fromkeys([ids[-1], *self._stop_ids]):
            try:
                return self._parse(context, [*ids[:-1], stop], schemas)
            except (ValueError, TypeError, RecursionError) as error:
                cause = error
        raise MalformedCall(str(cause))

    def _parse(self, context: list[int], ids: list[int], schemas: list[Schema]) -> Turn:
        turn = self._tokenizer.parse_response(ids, self._template, prefix=context, tools=schemas)
        turn["content"] = str(turn.get("content") or "").removesuffix(self._tokenizer.decode(ids[-1:]))
        for call in calls(turn):
            function = call.get("function") if isinstance(call, dict) else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError("it names no tool")
            function["arguments"] = function.get("arguments") or {}
            if not isinstance(function["arguments"], dict):
                raise ValueError("its arguments are not an object")
        return dict(turn)

    def _reads_back(self) -> bool:
        answer = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _CALL}]}
        text = Renderer(self._tokenizer).text([*_QUESTION, answer], {"tools": [_SCHEMA]}).rstrip()
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        ids += [] if ids[-1] in self._stop_ids else self._stop_ids[:1]
        # The parser finds the turn's start in the context by itself.
        turn = self.parse(ids[:-1], ids[-1:], [_SCHEMA])
        return [call["function"] for call in calls(turn)] == [_CALL]


def _response_templates(tokenizer: Any) -> Iterator[dict[str, Any]]:
    from trl import chat_template_utils as known

    if not tokenizer.chat_template:
        return
    if own := getattr(tokenizer, "response_template", None):
        yield own
    with suppress(ValueError):  # TRL knows a template by its whole text. The copy keeps its choice out of final/.
        yield known.add_response_schema(copy.copy(tokenizer)).response_template
    yield from (known.qwen3_template, known.qwen3_5_template, known.llama3_template)
