"""Calls the tokenizer on a bounded amount of text at a time, as it needs about a hundred times the text's memory.

Short texts are joined into batches, and a long one is tokenized in overlapping windows.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.core.errors import Refusal
from runner.core.row import shared_length
from runner.rendering.masking.spans import Span

BATCH_CHARACTERS = 2**19
# A token does not depend on text that is further away than this, unless it lies in a run such as "=====".
_OVERLAP = 512
# In such a run, the overlap has to start where a token does, and no token is longer than this.
_LONGEST_TOKEN = 256
_CHECKED_TOKENS = 2


class TextWithSpans(NamedTuple):
    """A text to tokenize, with its trained characters if a mask is wanted."""

    text: str
    spans: tuple[Span, ...] | None = None


@dataclass(frozen=True)
class Tokenized:
    """The tokens of a text, with their loss mask if one was asked for."""

    ids: list[int]
    trained: list[bool] | None = None


class IncrementalTokenizer:
    """Tokenizes a growing prefix of a text, in time that is linear in the text's length.

    Each step tokenizes the end of the prefix once alone and once with what follows. The tokens in which the two
    differ are those that the new text changes, and are replaced.
    """

    def __init__(self, tokenize: Callable[[int, int], Tokenized]) -> None:
        """Start with an empty prefix. `tokenize` returns the tokens of the characters between two offsets."""
        self.ids: list[int] = []
        self.trained: list[bool] = []
        self._tokenize = tokenize
        self._end = 0

    def grow_to(self, end: int) -> None:
        """Tokenize the text up to the character offset `end`, updating `ids` and `trained`."""
        while self._end < end:
            self._add_window(min(end, self._end + BATCH_CHARACTERS))

    def _add_window(self, end: int) -> None:
        """Extend the prefix to `end`, by tokenizing from a point before its current end at which the tokens agree.

        If there is no such point, tokenize from the text's start.
        """
        first_start = self._end - _OVERLAP
        for start in range(first_start, max(first_start - _LONGEST_TOKEN, 0), -1):
            old = self._tokenize(start, self._end).ids
            if old[-_CHECKED_TOKENS:] != self.ids[-min(len(old), _CHECKED_TOKENS) :]:
                continue
            new = self._tokenize(start, end)
            shared = shared_length(old, new.ids)
            kept = len(self.ids) - len(old) + shared
            if shared and self.ids[kept - 1 :] == old[shared - 1 :]:
                self._replace_end(kept, new, shared)
                break
        else:
            self._replace_end(0, self._tokenize(0, end), 0)
        self._end = end

    def _replace_end(self, kept: int, new: Tokenized, skipped: int) -> None:
        """Keep the first `kept` tokens, and follow them with those of `new` after its first `skipped`."""
        self.ids[kept:] = new.ids[skipped:]
        if new.trained is not None:
            self.trained[kept:] = new.trained[skipped:]


def incremental_tokenizer_for(text: str, to_ids: Callable[[str], list[int]]) -> IncrementalTokenizer:
    """Return an `IncrementalTokenizer` at the start of `text`, which tokenizes with `to_ids`."""
    return IncrementalTokenizer(lambda start, end: Tokenized(to_ids(text[start:end])))


def tokenize_in_windows(text: str, to_ids: Callable[[str], list[int]]) -> list[int]:
    """Return `to_ids(text)`, tokenizing a long text in overlapping windows to bound the memory."""
    if len(text) <= BATCH_CHARACTERS:
        return to_ids(text)
    prefix = incremental_tokenizer_for(text, to_ids)
    prefix.grow_to(len(text))
    return prefix.ids


def tokenize_all(tokenizer: Any, texts: Iterable[TextWithSpans]) -> dict[TextWithSpans, Tokenized]:
    """Return the tokens of each text. Short texts go to the tokenizer's threads together."""
    distinct = list(dict.fromkeys(texts))
    found: dict[TextWithSpans, Tokenized] = {}
    for batch in _batches(each for each in distinct if len(each.text) <= BATCH_CHARACTERS):
        found.update(zip(batch, _tokenize_batch(tokenizer, batch), strict=True))

    plain_windows: dict[TextWithSpans, Tokenized] = {}  # A long prompt comes once alone and once with each answer.

    def tokenize_window(window: TextWithSpans) -> Tokenized:
        """Return the tokens of one window of a long text."""
        if window in plain_windows:
            return plain_windows[window]
        (tokens,) = _tokenize_batch(tokenizer, [window])
        if window.spans is None:
            plain_windows[window] = tokens
        return tokens

    for each in distinct:
        if each not in found:
            found[each] = _tokenize_long(each, tokenize_window)
    return found


def _batches(texts: Iterable[TextWithSpans]) -> Iterator[list[TextWithSpans]]:
    """Yield the texts in batches of about `BATCH_CHARACTERS`."""
    batch: list[TextWithSpans] = []
    size = 0
    for each in texts:
        batch.append(each)
        size += len(each.text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _tokenize_batch(tokenizer: Any, batch: list[TextWithSpans]) -> list[Tokenized]:
    """Return the tokens of some texts, from one call of the tokenizer."""
    texts = [each.text for each in batch]
    output = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    found = []
    for index, (each, ids) in enumerate(zip(batch, output["input_ids"], strict=True)):
        if each.spans is None:
            found.append(Tokenized(ids))
        elif output.encodings is None:
            raise Refusal("Chats of several turns need a tokenizer with a tokenizer.json. Convert this one.")
        else:
            found.append(Tokenized(ids, _mask_from_spans(output.encodings[index].offsets, each.spans)))
    return found


def _tokenize_long(whole: TextWithSpans, tokenize_window: Callable[[TextWithSpans], Tokenized]) -> Tokenized:
    """Return the tokens of a text that is too long for one call of the tokenizer."""

    def tokenize_range(start: int, end: int) -> Tokenized:
        """Return the tokens of the characters between two offsets."""
        if whole.spans is None:
            return tokenize_window(TextWithSpans(whole.text[start:end]))
        spans = tuple((low - start, high - start) for low, high in whole.spans if low < end and high > start)
        return tokenize_window(TextWithSpans(whole.text[start:end], spans))

    prefix = IncrementalTokenizer(tokenize_range)
    prefix.grow_to(len(whole.text))
    if whole.spans is None:
        return Tokenized(prefix.ids)
    return Tokenized(prefix.ids, prefix.trained)


def _mask_from_spans(offsets: list[tuple[int, int]], spans: Sequence[Span]) -> list[bool]:
    """Return for each token whether any of its characters lies in a span."""
    mask = []
    current = 0
    for start, end in offsets:
        # Tokenizers that trim white space from offsets give a lone space no width, at the position after it.
        start = min(start, end - 1)
        while current < len(spans) and spans[current][1] <= start:
            current += 1
        mask.append(current < len(spans) and end > spans[current][0])
    return mask
