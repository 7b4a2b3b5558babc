"""Finding the pieces of a chat in a template's output.

Templates drop, move and rewrite text, and turns repeat each other, so a search for the text proves nothing. The chat
is rendered with a numbered mark at the edges of every piece instead.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from runner.core.errors import RowError
from runner.data.layouts.turns import REASONING_KEYS, Turn, calls, is_assistant
from runner.rendering.content import Parts, Structured
from runner.rendering.excerpts import SHORT_CHAT, Excerpts, check_length_without_excerpts
from runner.rendering.templating import THINKING_TAG, ChatTemplate

# It starts with a character that sorts first, so that keys keep their order in a template that sorts them.
_MARK = re.compile(r"!ESPALIER(\d+)!", re.IGNORECASE)
# A piece costs about a kilobyte, and a row of nothing but tags could hold a million.
MAX_PIECES = 100_000
# A rendering is asked for several times in a row, and keeping all would take the square of a chat's size.
_KEPT_OUTPUTS = 8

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

    @cached_property
    def offsets(self) -> list[int]:
        """Return the marks' offsets, which ascend."""
        return list(self.at.values())

    @cached_property
    def marks(self) -> list[int]:
        """Return the marks in the order of `offsets`."""
        return list(self.at)

    def ending(self) -> str:
        """Return the text after the last mark."""
        return self.text[next(reversed(self.at.values()), 0) :]


class MarkedChat:
    def __init__(self, template: ChatTemplate, turns: list[Turn], arguments: Mapping[str, Any]) -> None:
        self.template, self.turns, self._arguments = template, turns, arguments
        self.pieces: list[Piece] = []
        self.owner: list[int] = []  # per mark, the index of its turn
        self._pieces_by_turn: list[list[Piece]] = [[] for _ in turns]
        self._marked = [self._turn(turn, index) for index, turn in enumerate(turns)]
        self._outputs: dict[tuple[int, int, bool], Output] = {}

    def before(self, index: int) -> Output:
        """What the model is given when it is to write this turn."""
        return self._render(index, to_answer=True)

    def through(self, index: int) -> Output:
        """The chat with this turn as its last."""
        return self._render(index + 1, to_answer=False)

    def before_nearby(self, index: int) -> Output:
        """Like `before`, for a caller that reads only its end. Far into a chat, the older turns are left out."""
        return self._render(index, to_answer=True, start=self._nearby_start(index))

    def through_nearby(self, index: int) -> Output:
        """Like `through`, without the turns that `before_nearby` leaves out."""
        return self._render(index + 1, to_answer=False, start=self._nearby_start(index))

    def pieces_of(self, index: int) -> list[Piece]:
        return self._pieces_by_turn[index]

    @cached_property
    def _excerpts(self) -> Excerpts:
        return Excerpts(self.turns)

    def _nearby_start(self, index: int) -> int:
        if index <= SHORT_CHAT or index >= len(self.turns) - 1:
            return 0
        start = self._excerpts.start_near(index)
        # A turn is found from the last mark before it, so the excerpt has to hold one.
        if self._excerpts_agree and any(self._pieces_by_turn[start:index]):
            return start
        check_length_without_excerpts(self.turns)
        return 0

    @cached_property
    def _excerpts_agree(self) -> bool:
        """Whether an answer opens and closes in an excerpt as in the whole chat. A template may number its turns."""
        answers = [index for index, turn in enumerate(self.turns) if is_assistant(turn)]
        for index in answers[-2:]:
            start = self._excerpts.start_near(index)
            for count, to_answer in ((index, True), (index + 1, False)):
                try:
                    excerpt = self._render(count, to_answer=to_answer, start=start)
                except RowError:
                    return False
                if excerpt.ending() != self._render(count, to_answer=to_answer).ending():
                    return False
        return True

    def _render(self, count: int, *, to_answer: bool, start: int = 0) -> Output:
        """Render the first `count` turns, or their excerpt from `start` on."""
        key = (start, count, to_answer)
        if key not in self._outputs:
            indices = self._excerpts.indices(start, count) if start else range(count)
            marked = self.template.text([self._marked[i] for i in indices], self._arguments, to_answer=to_answer)
            at: dict[int, int] = {}
            removed = 0
            for found in _MARK.finditer(marked):
                if int(found[1]) < len(self.owner):
                    at.setdefault(int(found[1]), found.start() - removed)
                removed += len(found[0])
            if len(self._outputs) >= _KEPT_OUTPUTS:
                del self._outputs[next(iter(self._outputs))]
            self._outputs[key] = Output(_MARK.sub("", marked), at)
        return self._outputs[key]

    def _mark(self, index: int) -> str:
        self.owner.append(index)
        return f"!ESPALIER{len(self.owner) - 1}!"

    def _close(self, first: int, index: int, kind: Kind, part: int | None = None) -> None:
        if len(self.pieces) >= MAX_PIECES:
            raise RowError(
                f"the chat has over {MAX_PIECES:,} tags, text parts and tool calls. Split it into shorter chats"
            )
        piece = Piece(index, kind, range(first, len(self.owner)), part)
        self.pieces.append(piece)
        self._pieces_by_turn[index].append(piece)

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
