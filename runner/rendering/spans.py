"""Which characters of a rendered chat the assistant wrote."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict

from runner.core.errors import RowError
from runner.core.row import shared_length
from runner.data.layouts.turns import is_assistant
from runner.rendering.content import Continued, Parts
from runner.rendering.marks import MarkedChat, Output
from runner.rendering.templating import any_of

Span = tuple[int, int]

OTHER_TEMPLATE = "Choose another template, as in model.chat_template=chatml"
INSEPARABLE = f"its turns cannot be told apart in the chat template's output. {OTHER_TEMPLATE}"
_HALF_TAG = re.compile(r"<[^<>\s]*\Z")


def as_served(chat: MarkedChat, index: int) -> Output:
    """The chat up to and with a turn, in the context that the model has when it writes that turn.

    Some templates lay the history out otherwise once the answer is there: Mistral v0.3 then loses the system text.
    """
    before, own = chat.before(index), chat.through(index)
    if (anchor := before.last_shared_mark(own)) is None:
        return own
    cut, resume, last = before.at[anchor], own.at[anchor], next(reversed(before.at))
    if last != anchor and (header := before.text[before.at[last] :]) and header in own.text[resume:]:
        cut, resume = before.at[last], own.text.index(header, resume)
    if before.text[:cut] == own.text[:resume]:
        return own
    later = {mark: at - resume + cut for mark, at in own.at.items() if at >= resume and mark not in before.at}
    return Output(before.text[:cut] + own.text[resume:], {m: at for m, at in before.at.items() if at <= cut} | later)


def turn_span(chat: MarkedChat, index: int, whole: Output) -> Span:
    """From where the model starts to write an assistant's turn, to the end of the token that it stops at."""
    before = chat.before_nearby(index) if index else Output("", {})
    anchor = before.last_shared_mark(whole)
    offset, header = (0, before.text) if anchor is None else (whole.at[anchor], before.text[before.at[anchor] :])
    following = range(bisect_left(whole.offsets, offset), len(whole.offsets))
    limit = next((whole.offsets[i] for i in following if chat.owner[whole.marks[i]] > index), None)
    gap = whole.text[offset:limit]
    in_gap = whole.marks[following.start : bisect_right(whole.offsets, offset + len(gap))]
    own = {mark: whole.at[mark] - offset for mark in in_gap if chat.owner[mark] == index}
    start = min([_answer_start(gap, header, chat.turns[index]["content"].strip()), *own.values()])
    if index == len(chat.turns) - 1:
        return offset + start, len(whole.text)
    alone = chat.through_nearby(index)
    last = next((mark for mark in reversed(own) if mark in alone.at), None)
    # An empty turn has no mark of its own.
    words_end, closing = (
        (start, alone.text[len(before.text) :]) if last is None else (own[last], alone.text[alone.at[last] :])
    )
    return offset + start, offset + words_end + _closing_length(chat, gap[words_end:], closing.rstrip(), header)


def _answer_start(gap: str, header: str, answer: str) -> int:
    start = shared_length(gap, header)
    if start < len(header):
        # The header goes on otherwise, as with an opening <think>, and may share characters with the answer's start.
        overlapping = gap.rfind(answer, max(start - len(answer) + 1, 0), start + len(answer)) if answer else -1
        half_tag = _HALF_TAG.search(gap, 0, start)
        return min(start if overlapping < 0 else overlapping, half_tag.start() if half_tag else start)
    return start


def _closing_length(chat: MarkedChat, rest: str, closing: str, header: str) -> int:
    """How much of what follows a turn's words is its own. `closing` is what follows them at the end of a chat."""
    template = chat.template
    closing = without_header(closing, header.rstrip(), template.stops)
    if rest.startswith(closing):
        end = len(closing)
    else:
        own_end = template.control.findall(closing)[-1:]
        found = any_of(own_end).search(rest) or any_of(template.stops).search(rest)
        end = found.end() if found else shared_length(rest, closing)
    if rest[:end].endswith(template.stops):
        return end
    following = template.control.match(rest, len(rest) - len(rest[end:].lstrip()))
    # Some templates close a turn only by opening the next, and the model stops on that token.
    if following and (template.closes_by_opening or following[0] in template.stops):
        return following.end()
    return end


def without_header(text: str, context: str, stops: tuple[str, ...]) -> str:
    """For templates that open the next answer even at the end of a finished chat, as they do in `context`."""
    end = max((text.rfind(stop) + len(stop) for stop in stops if stop in text), default=len(text))
    return text[:end] if text[end:].strip() and context.endswith(text[end:]) else text


def moved_spans(chat: MarkedChat, index: int, whole: Output, span: Span) -> list[Span]:
    """The turn's pieces that are printed elsewhere, with their stop: Gemma 4 puts text after the tool's result."""
    marks = (mark for piece in chat.pieces_of(index) if whole.has(piece) for mark in piece.marks)
    offsets = [whole.at[mark] for mark in marks if not span[0] <= whole.at[mark] <= span[1]]
    if not offsets:
        return []
    stop = any_of(chat.template.stops).match(whole.text, max(offsets))
    return [(min(offsets), stop.end() if stop else max(offsets))]


def switched_off_parts(chat: MarkedChat, index: int, whole: Output, span: Span) -> list[Span]:
    content, text = chat.turns[index]["content"], whole.text
    if not isinstance(content, Parts) or all(content.trained):
        return []
    found, cursor = [], span[0]
    pieces_by_part = defaultdict(list)
    for piece in chat.pieces_of(index):
        pieces_by_part[piece.part].append(piece)
    for number, (part, is_trained) in enumerate(zip(content.texts, content.trained, strict=True)):
        pieces = pieces_by_part[number]
        offsets = [whole.at[mark] for piece in pieces for mark in piece.marks if mark in whole.at]
        core = part.strip()
        if not is_trained and core:
            # The marks lie inside any tags at the part's edges.
            window = (max(max(offsets) - len(core), cursor), min(offsets) + len(core)) if offsets else (cursor, span[1])
            if (start := text.find(core, *window)) >= 0 and (offsets or not pieces):
                lead, _, trail = part.partition(core)
                end = start + len(core)
                offsets = [
                    start - len(lead) * text.endswith(lead, 0, start),
                    end + len(trail) * text.startswith(trail, end),
                ]
            if offsets:
                found.append((span[0] if isinstance(content, Continued) else min(offsets), max(offsets)))
        cursor = max([cursor, *offsets])
    return found


def without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """Return what is left of each span outside the holes."""
    if not holes:
        return spans
    merged: list[Span] = []
    for low, high in sorted(holes):
        if merged and low <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    rest = []
    for start, end in spans:
        first = bisect_right(merged, start, key=lambda hole: hole[1])
        for low, high in merged[first : bisect_left(merged, end, key=lambda hole: hole[0])]:
            rest.append((start, low))
            start = high
        rest.append((start, end))
    return [(start, end) for start, end in rest if start < end]


def check_only_assistant(chat: MarkedChat, whole: Output, spans: list[Span]) -> None:
    """Raise RowError if a span holds text of a turn that is not the assistant's."""
    for start, end in spans:
        inside = whole.marks[bisect_right(whole.offsets, start) : bisect_left(whole.offsets, end)]
        if not all(is_assistant(chat.turns[chat.owner[mark]]) for mark in inside):
            raise RowError(INSEPARABLE)
