"""Chats as text, and which stretches of that text the assistant wrote."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Any

from runner.data.records import RowError, shared_length
from runner.data.tokenizer import turn_end_ids
from runner.data.turns import Turn, is_assistant

_MARK = re.compile(r"ESPALIERMARK(\d+)([AZ])")
_HALF_TAG = re.compile(r"<[^<>\s]*\Z")
_OTHER_TEMPLATE = "Choose another template, as in model.chat_template=chatml"
# For templates that print the date, as tokens must not depend on the day. Llama 3 falls back on this one.
_TODAY = datetime(2024, 7, 26)
# Only plain data can be passed to a template, so a macro stands in for the function.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{_TODAY.strftime(f'%{code}')}')" for code in "aAbBcdDeFHIjmMpSTwxXyYzZ")
    + " | replace('%-d', '26') | replace('%-m', '7') }}{% endmacro %}\n"
)


@dataclass(frozen=True)
class Rendered:
    text: str
    context: str  # what the model is given before it answers
    spans: list[tuple[int, int]] | None = None  # the trained characters; None: all after the context


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.stop_ids = list(dict.fromkeys([tokenizer.eos_token_id, *turn_end_ids(tokenizer)]))
        self._stops = tuple(tokenizer.convert_ids_to_tokens(self.stop_ids))
        self._control_tokens = tuple(token for token in tokenizer.get_added_vocab() if token.strip())

    def text(self, turns: list[Turn], arguments: dict[str, Any], *, to_answer: bool = False) -> str:
        given = {**arguments, "add_generation_prompt": to_answer}
        try:
            if "strftime_now" in (template := self._tokenizer.get_chat_template(tools=arguments.get("tools"))):
                given["chat_template"] = _FIXED_CLOCK + template
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False, **given))
        # A template is a program, and can raise anything.
        except Exception as error:
            if isinstance(error, TypeError) and (spelled := [*map(_with_spelled_arguments, turns)]) != turns:
                return self.text(spelled, arguments, to_answer=to_answer)
            cause = " ".join(str(error).split()).rstrip(".")
            raise RowError(f"the chat template rejects it ({cause}). Change the row or model.chat_template") from None

    def without_stops(self, text: str) -> str:
        """The terminator is the template's or the encoder's to add."""
        while (bare := text.rstrip()).endswith(self._stops):
            text = next(bare.removesuffix(stop) for stop in self._stops if bare.endswith(stop))
        return text

    def answer(self, prompt: list[Turn], context: str, answer: list[Turn], arguments: dict[str, Any]) -> Rendered:
        """`context` is the prompt as rendered for generation, and `answer` starts and ends with an assistant turn."""
        turns = prompt + answer
        text = self.text(turns, arguments)
        for turn in answer:
            if any(call["function"]["name"] not in text[shared_length(context, text) :] for call in calls(turn)):
                raise RowError(f"the chat template leaves out its tool calls. {_OTHER_TEMPLATE}")
        if len(answer) == 1 and text.startswith(context) and answer[0].get("weight", 1):
            return Rendered(text, context)
        spans = self._spans(turns, len(prompt), text, arguments)
        if not spans:
            return Rendered(text, text, [])
        start = spans[0][0]
        return Rendered(text, text[:start], None if spans == [(start, len(text))] else spans)

    def _spans(self, turns: list[Turn], first: int, text: str, arguments: dict[str, Any]) -> list[tuple[int, int]]:
        """Templates rewrite earlier turns as a chat grows, so the length of a shorter rendering locates nothing.

        The turns around each answer are marked instead, and the answer is sought between the marks.
        """
        runs = [list(run) for own, run in groupby(range(first, len(turns)), lambda i: is_assistant(turns[i])) if own]
        neighbours = {index for run in runs for index in (run[0] - 1, run[-1] + 1)}
        marked = [_marked(turn, index) if index in neighbours else turn for index, turn in enumerate(turns)]
        marked_text = self.text(marked, arguments)
        positions, removed = {}, 0
        for found in _MARK.finditer(marked_text):
            positions[int(found[1]), found[2]] = found.start() - removed
            removed += len(found[0])
        positions[len(turns), "A"] = len(text)
        for index in sorted(neighbours - {len(turns)}):
            if (index, "A") not in positions or (index, "Z") not in positions:
                raise RowError(f"the chat template leaves out its {turns[index]['role']} turn. {_OTHER_TEMPLATE}")
        if _MARK.sub("", marked_text) != text:
            raise RowError(f"its turns cannot be told apart in the chat template's output. {_OTHER_TEMPLATE}")

        spans = []
        for run in runs:
            weights = {bool(turns[index].get("weight", 1)) for index in run}
            if len(weights) > 1:
                raise RowError("two assistant turns in a row have different weights. Join them")
            if weights == {False}:
                continue
            before, after = run[0] - 1, run[-1] + 1
            offset, mark = positions[before, "Z"], f"ESPALIERMARK{before}Z"
            gap = text[offset : positions[after, "A"]]
            header = self.text(marked[: run[0]], arguments, to_answer=True).rpartition(mark)[2]
            start, end = _answer_start(gap, header, turns[run[0]]["content"].strip()), len(gap)
            if after < len(turns):
                end = self._answer_end(gap, start, self.text(marked[:after], arguments).rpartition(mark)[2].rstrip())
            spans.append((offset + start, offset + end))
        return spans

    def _answer_end(self, gap: str, start: int, as_last_turn: str) -> int:
        """Where an answer ends, its stop token included, in text that goes on into the next turn's header."""
        if gap.startswith(as_last_turn):
            rest = gap[len(as_last_turn) :]
            if as_last_turn.endswith(self._stops):
                return len(as_last_turn)
            # Some templates close a turn only by opening the next, and the model stops on that token.
            if rest.lstrip().startswith(self._stops) or not as_last_turn.endswith(self._control_tokens):
                opener = max((token for token in self._control_tokens if rest.lstrip().startswith(token)), default="")
                return len(as_last_turn) + (rest.index(opener) + len(opener))
            return len(as_last_turn)
        stops = [gap.rindex(stop) + len(stop) for stop in self._stops if stop in gap[start:]]
        if stops:
            return max(stops)
        ending = as_last_turn[-8:]
        return gap.rindex(ending) + len(ending) if ending in gap[start:] else shared_length(gap, as_last_turn)


def calls(turn: Turn) -> list[dict[str, Any]]:
    return turn.get("tool_calls") or []


def _with_spelled_arguments(turn: Turn) -> Turn:
    """For templates that join a tool call's arguments to a string."""
    spelled = []
    for call in calls(turn):
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        spelled.append({**call, "function": {**call["function"], "arguments": text}})
    return {**turn, "tool_calls": spelled} if spelled else turn


def _marked(turn: Turn, index: int) -> Turn:
    # Inside any outer white space, which templates trim.
    content = turn["content"]
    start = len(content) - len(content.lstrip())
    end = max(len(content.rstrip()), start)
    inner = f"ESPALIERMARK{index}A{content[start:end]}ESPALIERMARK{index}Z"
    return {**turn, "content": content[:start] + inner + content[end:]}


def _answer_start(gap: str, header: str, answer: str) -> int:
    start = shared_length(gap, header)
    if start < len(header):
        # The header goes on otherwise, as with an opening <think>, and may share characters with the answer's start.
        overlapping = gap.rfind(answer, max(start - len(answer) + 1, 0), start + len(answer)) if answer else -1
        half_tag = _HALF_TAG.search(gap, 0, start)
        return min(start if overlapping < 0 else overlapping, half_tag.start() if half_tag else start)
    return start
