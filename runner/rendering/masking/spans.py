"""Finds the spans of characters that the assistant wrote in a rendered chat."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict

from runner.core.errors import RowError
from runner.core.row import shared_length
from runner.rendering.chat_template import ChatTemplate, pattern_for_any
from runner.rendering.masking.marked_chat import MarkedChat, TemplateOutput
from runner.rendering.messages import Parts

# The offsets of a first character and of the one after the last.
Span = tuple[int, int]

OTHER_TEMPLATE = "Choose another template, as in model.chat_template=chatml"
INSEPARABLE = f"its turns cannot be told apart in the chat template's output. {OTHER_TEMPLATE}"
_HALF_TAG = re.compile(r"<[^<>\s]*\Z")


def render_as_at_inference(chat: MarkedChat, index: int) -> TemplateOutput:
    """Render the chat through turn `index`, with the history as the model sees it when it generates that turn.

    Some templates lay the history out otherwise once the answer is there: Mistral v0.3 then loses the system text.
    """
    prompt = chat.render_before(index)
    answered = chat.render_through(index)
    anchor = prompt.last_shared_mark(answered)
    if anchor is None:
        return answered

    # The result is the prompt up to `cut`, and then the answered chat from `resume` on.
    cut = prompt.offset_of[anchor]
    resume = answered.offset_of[anchor]
    last_mark = next(reversed(prompt.offset_of))
    header = prompt.text_after_last_mark()
    if last_mark != anchor and header and header in answered.text[resume:]:
        cut = prompt.offset_of[last_mark]
        resume = answered.text.index(header, resume)
    if prompt.text[:cut] == answered.text[:resume]:
        return answered

    offset_of = {mark: offset for mark, offset in prompt.offset_of.items() if offset <= cut}
    for mark, offset in answered.offset_of.items():
        if offset >= resume and mark not in prompt.offset_of:
            offset_of[mark] = offset - resume + cut
    return TemplateOutput(prompt.text[:cut] + answered.text[resume:], offset_of)


def turn_span(chat: MarkedChat, index: int, whole: TemplateOutput) -> Span:
    """Return the span from where the model starts to write a turn, to the end of the token that it stops at."""
    prompt = TemplateOutput("", {})
    if index:
        prompt = chat.render_excerpt_before(index)

    # The header is what the generation prompt has after the last marker that the whole chat has too.
    anchor = prompt.last_shared_mark(whole)
    gap_start = 0
    header = prompt.text
    if anchor is not None:
        gap_start = whole.offset_of[anchor]
        header = prompt.text[prompt.offset_of[anchor] :]

    # The turn lies in the gap between that marker and the first marker of a later turn.
    following = range(bisect_left(whole.offsets, gap_start), len(whole.offsets))
    gap_end = next((whole.offsets[i] for i in following if chat.turn_of_mark[whole.marks[i]] > index), None)
    gap = whole.text[gap_start:gap_end]
    marks_in_gap = whole.marks[following.start : bisect_right(whole.offsets, gap_start + len(gap))]
    own_offsets = {mark: whole.offset_of[mark] - gap_start for mark in marks_in_gap if chat.turn_of_mark[mark] == index}
    start = min([_answer_start(gap, header, chat.messages[index].text.strip()), *own_offsets.values()])
    if index == len(chat.messages) - 1:
        return gap_start + start, len(whole.text)

    # A chat that ends with this turn shows how the template closes it.
    as_last = chat.render_excerpt_through(index)
    last_mark = next((mark for mark in reversed(own_offsets) if mark in as_last.offset_of), None)
    if last_mark is None:  # An empty turn has no mark of its own.
        words_end = start
        closing = as_last.text[len(prompt.text) :]
    else:
        words_end = own_offsets[last_mark]
        closing = as_last.text[as_last.offset_of[last_mark] :]
    end = words_end + _closing_length(chat.template, gap[words_end:], closing.rstrip(), header)
    return gap_start + start, gap_start + end


def _answer_start(gap: str, header: str, answer: str) -> int:
    """Return where the answer starts in `gap`, which opens with all or some of the generation prompt's header."""
    start = shared_length(gap, header)
    if start == len(header):
        return start

    # The header goes on otherwise, as with an opening <think>, and may share characters with the answer's start.
    candidates = [start]
    if answer:
        overlapping = gap.rfind(answer, max(start - len(answer) + 1, 0), start + len(answer))
        if overlapping >= 0:
            candidates.append(overlapping)
    if half_tag := _HALF_TAG.search(gap, 0, start):
        candidates.append(half_tag.start())
    return min(candidates)


def _closing_length(template: ChatTemplate, rest: str, closing: str, header: str) -> int:
    """Return how many characters of `rest`, the text after a turn's words, close that turn.

    `closing` is what follows the words at the end of a chat.
    """
    closing = without_trailing_header(closing, header.rstrip(), template.terminators)
    if rest.startswith(closing):
        end = len(closing)
    else:
        own_end = template.control_pattern.findall(closing)[-1:]
        found = pattern_for_any(own_end).search(rest) or pattern_for_any(template.terminators).search(rest)
        if found:
            end = found.end()
        else:
            end = shared_length(rest, closing)
    if rest[:end].endswith(template.terminators):
        return end

    # Some templates close a turn only by opening the next, and the model stops on that token.
    following = template.control_pattern.match(rest, len(rest) - len(rest[end:].lstrip()))
    if following and (template.closes_by_opening or following[0] in template.terminators):
        return following.end()
    return end


def without_trailing_header(text: str, context: str, terminators: tuple[str, ...]) -> str:
    """Return a finished chat without the opening of another assistant turn, which some templates always append.

    That opening is recognised as text after the last terminator with which `context` ends too.
    """
    end = max((text.rfind(each) + len(each) for each in terminators if each in text), default=len(text))
    if text[end:].strip() and context.endswith(text[end:]):
        return text[:end]
    return text


def moved_spans(chat: MarkedChat, index: int, whole: TemplateOutput, span: Span) -> list[Span]:
    """Return the span of a turn's pieces that are printed outside its `span`, with their terminator.

    Gemma 4 puts an answer's text after the result of its tool call.
    """
    start, end = span
    offsets = []
    for piece in filter(whole.has, chat.turn_pieces(index)):
        offsets += [whole.offset_of[mark] for mark in piece.marks if not start <= whole.offset_of[mark] <= end]
    if not offsets:
        return []
    if terminator := pattern_for_any(chat.template.terminators).match(whole.text, max(offsets)):
        return [(min(offsets), terminator.end())]
    return [(min(offsets), max(offsets))]


def untrained_part_spans(chat: MarkedChat, index: int, whole: TemplateOutput, span: Span) -> list[Span]:
    """Return the spans of a turn's content parts that are switched off. The turn lies within `span`."""
    message = chat.messages[index]
    if not isinstance(message.content, Parts) or not message.has_untrained_part:
        return []
    marks_by_part: dict[int | None, list[int]] = defaultdict(list)
    for piece in chat.turn_pieces(index):
        marks_by_part[piece.part] += piece.marks

    found = []
    cursor = span[0]
    for number, part in enumerate(message.content.items):
        marks = marks_by_part[number]
        offsets = [whole.offset_of[mark] for mark in marks if mark in whole.offset_of]
        is_left_out = bool(marks) and not offsets
        if not part.trained and part.text.strip() and not is_left_out:
            offsets = _part_edges(whole.text, part.text, offsets, (cursor, span[1]))
            if offsets and message.continues_prompt:
                found.append((span[0], max(offsets)))
            elif offsets:
                found.append((min(offsets), max(offsets)))
        cursor = max([cursor, *offsets])
    return found


def _part_edges(text: str, part: str, offsets: list[int], within: Span) -> list[int]:
    """Return [start, end] of a content part in `text`, or its markers' `offsets` if the template rewrote it.

    The markers lie inside any tags and white space at the part's edges, and a part of nothing but tags has none.
    """
    words = part.strip()
    low, high = within
    if offsets:
        low = max(max(offsets) - len(words), low)
        high = min(offsets) + len(words)
    start = text.find(words, low, high)
    if start < 0:
        return offsets

    end = start + len(words)
    space_before, _, space_after = part.partition(words)
    if text.endswith(space_before, 0, start):
        start -= len(space_before)
    if text.startswith(space_after, end):
        end += len(space_after)
    return [start, end]


def subtract_spans(spans: list[Span], holes: list[Span]) -> list[Span]:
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


def check_only_assistant(chat: MarkedChat, whole: TemplateOutput, spans: list[Span]) -> None:
    """Raise RowError if a span holds text of a turn that is not the assistant's."""
    for start, end in spans:
        inside = whole.marks[bisect_right(whole.offsets, start) : bisect_left(whole.offsets, end)]
        if not all(chat.messages[chat.turn_of_mark[mark]].is_assistant for mark in inside):
            raise RowError(INSEPARABLE)
