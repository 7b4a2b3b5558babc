"""Keeps control tokens that were typed inside a message as text, so that they forge no turn and no stop.

While a chat is rendered, a plain word stands in for each. It is tokenized the way that transformers'
`sanitize_control_tokens` does it.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from runner.core.errors import RowError
from runner.rendering.chat_template import pattern_for_any
from runner.rendering.messages import Content, JsonResult, Message
from runner.rendering.tokenizing.batches import tokenize_in_windows

_STAND_IN = re.compile(r"ESPALIERTYPED(\d+)X")


class TypedTokens:
    """Replaces control tokens typed inside messages with placeholders, and tokenizes those as ordinary text."""

    def __init__(self, tokenizer: Any, tokens: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._tokens = sorted(tokens)
        self._pattern = pattern_for_any(tokens)

    def occur_in(self, text: str) -> bool:
        """True if the text contains one of the control tokens."""
        return self._pattern.search(text) is not None

    def escape_message(self, message: Message) -> Message:
        """Return the message with a placeholder for each control token typed in it. Raises RowError."""
        content = self._escape_content(message.content)
        if message.has_only_content and content is message.content:
            return message
        others = self.escape_value(message.as_dict() | {"content": ""})
        return Message.from_dict(others | {"content": content})

    def escape_value(self, value: Any) -> Any:
        """Return a JSON value with a placeholder for each control token typed in its strings and keys."""
        if isinstance(value, dict):
            return {self.escape_value(key): self.escape_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_value(item) for item in value]
        if isinstance(value, str) and self.occur_in(value):
            return self._pattern.sub(lambda found: f"ESPALIERTYPED{self._tokens.index(found[0])}X", value)
        return value

    def _escape_content(self, content: Content) -> Content:
        """Return a message's content with placeholders, or the same object if it has no control token.

        Raise RowError for a control token that is split between two parts.
        """
        if isinstance(content, str):
            return self.escape_value(content)
        if not self.occur_in(content.text):
            return content
        if isinstance(content, JsonResult):
            return replace(content, value=self.escape_value(content.value))
        parts = content.with_texts(self.escape_value(content.texts))
        if split_token := self._pattern.search(parts.text):
            raise RowError(f"two of its text parts together spell the control token {split_token[0]}. Join them")
        return parts

    def restore(self, text: str) -> str:
        """Return the text with each placeholder replaced by the control token that it stands for."""
        return _replace_stand_ins(text, self._tokens)

    def tokenize(self, text: str) -> list[int]:
        """Tokenize a rendering, with each placeholder as its control token's plain text. Raises RowError."""
        return tokenize_in_windows(text, self._tokenize_window)

    def _tokenize_window(self, text: str) -> list[int]:
        """Return the tokens of a text that is short enough for one call of the tokenizer."""
        if not _STAND_IN.search(text):
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        from transformers.utils.chat_template_utils import mark_control_tokens

        marked = _replace_stand_ins(text, [mark_control_tokens(token, self._pattern) for token in self._tokens])
        try:
            output = self._tokenizer(marked, add_special_tokens=False, sanitize_control_tokens=True, verbose=False)
        except ValueError as error:
            raise RowError(f"a control token typed in it cannot be spelled as text ({error}). Remove it") from None
        return list(output["input_ids"])


def _replace_stand_ins(text: str, spellings: list[str]) -> str:
    """Return the text with each placeholder replaced by the entry of `spellings` that its number indexes."""
    by_number = {str(number): spelling for number, spelling in enumerate(spellings)}
    return _STAND_IN.sub(lambda found: by_number.get(found[1], found[0]), text)
