"""Tokenizes rendered texts into sequences: their token ids, where the answer starts, and what is trained."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from runner.core.row import shared_length
from runner.rendering.chat_template import ChatTemplate
from runner.rendering.masking.chat_masker import RenderedText
from runner.rendering.masking.spans import Span
from runner.rendering.probes import leading_ids
from runner.rendering.tokenizing.batches import (
    TextWithSpans,
    incremental_tokenizer_for,
    tokenize_all,
    tokenize_in_windows,
)
from runner.rendering.tokenizing.typed_tokens import TypedTokens

# How many tokens at the end of a text may change when more text follows.
_UNSETTLED_TOKENS = 64


@dataclass(frozen=True)
class TokenSequence:
    """The tokens of a prompt with one answer."""

    ids: list[int]
    answer_start: int  # the first token that is not the context's
    trained: list[bool] | None  # for each token; None: all from `answer_start` on
    context: str  # what the model is given before it answers
    context_ids: list[int]
    previous_context_ids: list[int]  # of `RenderedText.previous_context`


class CutPoints:
    """Finds where a rendered chat can be cut without changing a token, so that its prompt is tokenized once.

    The tokenizers library splits a text at its added tokens first, and treats each stretch between them alone.
    """

    def __init__(self, tokenizer: Any, candidates: Collection[str]) -> None:
        """Keep the tokens among `candidates` before which a text can be cut without changing its tokenization."""
        self._tokens: list[str] = []
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.split_special_tokens:
            return
        added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
        # Whether such a token matches depends on its neighbours.
        if any(token.single_word for token in added.values()):
            return
        for text in candidates:
            if text not in added or added[text].lstrip or added[text].normalized:
                continue
            if any(_can_overlap(other, text) for other in added):
                continue
            if _tokens_add_up(tokenizer, f"One.\n{text}", f"{text}Two {text} three"):
                self._tokens.append(text)

    def last_shared(self, context: str, text: str) -> int:
        """Return the offset of the context's last cut point if `text` is the same up to there, or else 0."""
        place, token = max(((context.rfind(token), token) for token in self._tokens), default=(0, ""))
        if place > 0 and text.startswith(context[: place + len(token)]):
            return place
        return 0


def _can_overlap(other: str, token: str) -> bool:
    """True if a match of another token, or an earlier match of this one, could take the token's first character."""
    first_start = int(other == token)
    endings = (other[start:] for start in range(first_start, len(other)))
    return any(token.startswith(ending) or ending.startswith(token) for ending in endings)


def _tokens_add_up(tokenizer: Any, head: str, tail: str) -> bool:
    """True if two texts have the same tokens apart as together. A tokenizer's class may change a text beforehand."""
    first, second, whole = tokenizer([head, tail, head + tail], add_special_tokens=False)["input_ids"]
    return bool(first + second == whole)


class _CutText(NamedTuple):
    """A rendering split into the strings to tokenize, so that the start of its context is tokenized once."""

    shared_start: TextWithSpans  # of the context and the text
    rest_of_context: TextWithSpans
    rest_of_text: TextWithSpans
    previous_context: TextWithSpans


class SequenceTokenizer:
    """Tokenizes text as training does: with one BOS at most, and with typed control tokens kept as text."""

    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self.leading_ids = leading_ids(tokenizer)
        self.bos_id: int | None = tokenizer.bos_token_id
        if self.leading_ids:
            self.bos_id = self.leading_ids[0]

    @cached_property
    def typed_tokens(self) -> TypedTokens:
        """Return the `TypedTokens` that keeps control tokens typed inside a message as ordinary text."""
        return TypedTokens(self._tokenizer, self._template.frame_tokens)

    @cached_property
    def _cut_points(self) -> CutPoints:
        """Return the `CutPoints` that finds the prefix which a context and its full text can share."""
        return CutPoints(self._tokenizer, self._template.frame_tokens)

    def plain_ids(self, text: str) -> list[int]:
        """Return the tokens of plain text, after any that the tokenizer puts before a text."""

        def tokenize(window: str) -> list[int]:
            """Return the tokens of one window of the text, with none added."""
            return self._tokenizer(window, add_special_tokens=False, verbose=False)["input_ids"]

        return self._with_one_bos(self.leading_ids + tokenize_in_windows(text, tokenize))

    def chat_ids(self, text: str) -> list[int]:
        """Return the tokens of a rendered chat, which may hold placeholders. Raises RowError."""
        return self._with_one_bos(self.typed_tokens.tokenize(text))

    def tokenize_batch(self, texts: Sequence[tuple[RenderedText, bool]]) -> Iterator[TokenSequence]:
        """Yield a token sequence for each (rendering, is a chat) pair. None may hold placeholders for typed tokens."""
        cut_texts = [self._split_shared_prefix(rendered) for rendered, _ in texts]
        tokens = tokenize_all(self._tokenizer, chain.from_iterable(cut_texts))
        for (rendered, is_chat), cut in zip(texts, cut_texts, strict=True):
            head: list[int] = []
            if not is_chat:  # A chat template writes the BOS itself.
                head = self.leading_ids
            if cut.shared_start.text:  # Some tokenizers make a token of the empty text.
                head = head + tokens[cut.shared_start].ids
            context_ids = self._with_one_bos(head + tokens[cut.rest_of_context].ids)

            rest = tokens[cut.rest_of_text]
            ids = self._with_one_bos(head + rest.ids)
            trained = rest.trained
            if trained is not None and len(ids) < len(rest.ids):  # A doubled BOS was dropped.
                trained = trained[len(rest.ids) - len(ids) :]

            previous_ids = []
            if rendered.previous_context:
                previous_ids = self._with_one_bos(tokens[cut.previous_context].ids)
            answer_start = shared_length(context_ids, ids)
            yield TokenSequence(ids, answer_start, trained, rendered.context, context_ids, previous_ids)

    def tokenize_with_stand_ins(self, rendered: RenderedText) -> TokenSequence:
        """Return the sequence of a chat that holds placeholders for typed control tokens. Raises RowError."""
        all_ids = self.typed_tokens.tokenize(rendered.text)
        ids = self._with_one_bos(all_ids)
        context_ids = self.chat_ids(rendered.context)
        trained = None
        if rendered.spans is not None:
            trained = self._mask_without_offsets(rendered.text, all_ids, rendered.spans)[len(all_ids) - len(ids) :]
        previous_ids = []
        if rendered.previous_context:
            previous_ids = self.chat_ids(rendered.previous_context)
        return TokenSequence(ids, shared_length(context_ids, ids), trained, rendered.context, context_ids, previous_ids)

    def _mask_without_offsets(self, text: str, ids: list[int], spans: list[Span]) -> list[bool]:
        """Return the loss mask of tokens that have no offsets. Each span's edge is found from the text before it."""
        prefix = incremental_tokenizer_for(text, self.typed_tokens.tokenize)
        token_at = {}
        for edge in sorted(chain.from_iterable(spans)):
            prefix.grow_to(edge)
            settled = max(len(prefix.ids) - _UNSETTLED_TOKENS, 0)
            token_at[edge] = settled + shared_length(prefix.ids[settled:], ids[settled : len(prefix.ids)])

        trained = [False] * len(ids)
        for start, end in spans:
            trained[token_at[start] : token_at[end]] = [True] * (token_at[end] - token_at[start])
        return trained

    def _split_shared_prefix(self, rendered: RenderedText) -> _CutText:
        """Split a rendering so that the start which its context and its text share is tokenized once."""
        cut = 0
        spans = None
        if rendered.spans is None:
            cut = self._cut_points.last_shared(rendered.context, rendered.text)
        else:  # Spans need the offsets of a whole text.
            spans = tuple(rendered.spans)
        return _CutText(
            TextWithSpans(rendered.text[:cut]),
            TextWithSpans(rendered.context[cut:]),
            TextWithSpans(rendered.text[cut:], spans),
            TextWithSpans(rendered.previous_context),
        )

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        """Return the tokens with at most one BOS at their start."""
        start = 0
        while ids[start : start + 2] == [self.bos_id, self.bos_id]:
            start += 1
        if start:
            return ids[start:]
        return ids
