"""Control tokens that were typed inside a message, kept as text so that they forge no turn and no stop.

While a chat is rendered, a plain word stands in for each. It is tokenized the way that transformers'
`sanitize_control_tokens` does it.
"""

import re
from collections.abc import Collection
from typing import Any

from runner.core.errors import RowError
from runner.rendering.content import Parts, Structured
from runner.rendering.templating import any_of
from runner.rendering.tokenizing import in_windows

_STAND_IN = re.compile(r"ESPALIERTYPED(\d+)X")


class Literals:
    def __init__(self, tokenizer: Any, tokens: Collection[str]) -> None:
        self._tokenizer, self._tokens, self.pattern = tokenizer, sorted(tokens), any_of(tokens)

    def hidden(self, value: Any) -> Any:
        """Turns or template arguments with stand-ins. They equal `value` if nothing was typed."""
        if isinstance(value, dict):
            return {self.hidden(key): self.hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hidden(item) for item in value]
        if not isinstance(value, str) or not self.pattern.search(value):
            return value
        if isinstance(value, Structured):
            return Structured.of(self.hidden(value.value))
        if not isinstance(value, Parts):
            return self.pattern.sub(lambda found: f"ESPALIERTYPED{self._tokens.index(found[0])}X", value)
        if split := self.pattern.search(parts := value.with_texts(self.hidden(value.texts))):
            raise RowError(f"two of its text parts together spell the control token {split[0]}. Join them")
        return parts

    def restored(self, text: str) -> str:
        """With the tokens themselves in place of their stand-ins."""
        return self._replaced(text, self._tokens)

    def _replaced(self, text: str, spellings: list[str]) -> str:
        by_number = {str(number): spelling for number, spelling in enumerate(spellings)}
        return _STAND_IN.sub(lambda found: by_number.get(found[1], found[0]), text)

    def ids(self, text: str) -> list[int]:
        """The tokens of a rendering that may hold stand-ins."""
        return in_windows(text, self._ids)

    def _ids(self, text: str) -> list[int]:
        if not _STAND_IN.search(text):
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        from transformers.utils.chat_template_utils import mark_control_tokens

        marked = self._replaced(text, [mark_control_tokens(token, self.pattern) for token in self._tokens])
        try:
            output = self._tokenizer(marked, add_special_tokens=False, sanitize_control_tokens=True, verbose=False)
        except ValueError as error:
            raise RowError(f"a control token typed in it cannot be spelled as text ({error}). Remove it") from None
        return list(output["input_ids"])
