"""Finding the pieces of a chat in a template's output.

Templates drop, move and rewrite text, and turns repeat each other, so a search for the text proves nothing. The chat
is rendered with a numbered mark at the edges of every piece instead.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from runner.data.content import Parts, Structured
from runner.data.templating import THINKING_TAG, ChatTemplate
from runner.data.turns import REASONING_KEYS, Turn, calls, is_assistant

# It starts with a character that sorts first, so that keys keep their order in a template that sorts them.
_MARK = re.compile(r"!ESPALIER(\d+)!", re.IGNORECASE)

Kind = Literal["text", "reasoning", "call"]


@dataclass(frozen=True)
class Piece:
    turn: int
    kind: Kind
    marks: range
    part: int | None = None  # which part of the turn's content it is in, if it is in the content


@dataclass(frozen=True)
class Output:
    """A rendering without its marks. `at` has the offset of each mark that was printed, in their order."""

    text: str
    at: dict[int, int]

    def has(self, piece: Piece) -> bool:
        return all(mark in self.at for mark in piece.marks)

    def last_shared_mark(self, other: "Output") -> int | None:
        return next((mark for mark in reversed(self.at) if mark in other.at), None)


class MarkedChat:
    def __init__(self, template: ChatTemplate, turns: list[Turn], arguments: Mapping[str, Any]) -> None:
        self.template, self.turns, self._arguments = template, turns, arguments
        self.pieces: list[Piece] = []
        self.owner: list[int] = []  # per mark, the index of its turn
        self._marked = [self._turn(turn, index) for index, turn in enumerate(turns)]
        self._outputs: dict[tuple[int, bool], Output] = {}

    def before(self, index: int) -> Output:
        """What the model is given when it is to write this turn."""
        return self._render(index, to_answer=True)

    def through(self, index: int) -> Output:
        """The chat with this turn as its last."""
        return self._render(index + 1, to_answer=False)

    def pieces_of(self, index: int) -> list[Piece]:
        return [piece for piece in self.pieces if piece.turn == index]

    def _render(self, count: int, *, to_answer: bool) -> Output:
        if (count, to_answer) not in self._outputs:
            marked = self.template.text(self._marked[:count], self._arguments, to_answer=to_answer)
            at: dict[int, int] = {}
            removed = 0
            for found in _MARK.finditer(marked):
                if int(found[1]) < len(self.owner):
                    at.setdefault(int(found[1]), found.start() - removed)
                removed += len(found[0])
            self._outputs[count, to_answer] = Output(_MARK.sub("", marked), at)
        return self._outputs[count, to_answer]

    def _mark(self, index: int) -> str:
        self.owner.append(index)
        return f"!ESPALIER{len(self.owner) - 1}!"

    def _close(self, first: int, index: int, kind: Kind, part: int | None = None) -> None:
        self.pieces.append(Piece(index, kind, range(first, len(self.owner)), part))

    def _turn(self, turn: Turn, index: int) -> Turn:
        marked, content, first = dict(turn), turn["content"], len(self.owner)
        if isinstance(content, Structured):
            value = self._keys(content.value, index)
            marked["content"] = Structured.of(value) if len(self.owner) > first else self._text(content, index, "text")
            self._close(first, index, "text")
        elif isinstance(content, Parts):
            texts = [self._text(text, index, "text", part) for part, text in enumerate(content.texts)]
            marked["content"] = content.with_texts(texts)
        else:
            marked["content"] = self._text(content, index, "text", 0)
        if len(self.owner) == first and turn["role"] in ("user", "tool"):
            # Even without text, the turn tells where the answers around it start and end.
            marked["content"] = content + self._mark(index)
            self._close(first, index, "text")
        thoughts = {key: turn[key] for key in REASONING_KEYS if isinstance(turn.get(key), str)}
        once = {text: self._text(text, index, "reasoning") for text in dict.fromkeys(thoughts.values())}
        marked |= {key: once[text] for key, text in thoughts.items()}
        if calls(turn):
            marked["tool_calls"] = [self._call(call, index) for call in calls(turn)]
        return marked

    def _text(self, text: str, index: int, kind: Kind, part: int | None = None) -> str:
        """Marks go inside white space, which templates trim, and between the tags that they act on."""
        tags = [*self.template.markup.findall(text), ""]
        thought_ends = [i for i, tag in enumerate(tags) if THINKING_TAG.search(tag)]
        thought_end = thought_ends[-1] if thought_ends and is_assistant(self.turns[index]) else -1
        marked = []
        for number, (stretch, tag) in enumerate(zip(self.template.markup.split(text), tags, strict=True)):
            if core := stretch.strip():
                first, (lead, _, trail) = len(self.owner), stretch.partition(core)
                marked += [lead, self._mark(index), core, self._mark(index), trail, tag]
                self._close(first, index, "reasoning" if number <= thought_end else kind, part)
            else:
                marked += [stretch, tag]
        return "".join(marked)

    def _keys(self, value: Any, index: int) -> Any:
        """Marks in keys leave the values' types alone."""
        if isinstance(value, dict):
            return {f"{key}{self._mark(index)}": item for key, item in value.items()}
        return [self._keys(item, index) for item in value] if isinstance(value, list) else value

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        first = len(self.owner)
        function = {**call["function"], "arguments": self._keys(call["function"]["arguments"], index)}
        if len(self.owner) == first:
            function["name"] += self._mark(index)
        self._close(first, index, "call")
        return {**call, "function": function}
