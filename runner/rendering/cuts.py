"""Where a rendered chat can be cut without changing a token, so that its prompt is tokenized once."""

from collections.abc import Collection
from typing import Any


class Cuts:
    """The tokenizers library splits a text at its added tokens first, and treats each stretch between them alone."""

    def __init__(self, tokenizer: Any, candidates: Collection[str]) -> None:
        is_split = hasattr(tokenizer, "backend_tokenizer") and not tokenizer.split_special_tokens
        added = {token.content: token for token in tokenizer.added_tokens_decoder.values()} if is_split else {}
        # Whether such a token matches depends on its neighbours.
        if any(token.single_word for token in added.values()):
            added = {}
        self._tokens = [
            text
            for text in candidates
            if text in added
            and not (added[text].lstrip or added[text].normalized)
            and not any(_can_cover(other, text) for other in added)
            and _adds_up(tokenizer, f"One.\n{text}", f"{text}Two {text} three")
        ]

    def shared(self, context: str, text: str) -> int:
        """The last such place in the context that the text has too, or else 0."""
        place, token = max(((context.rfind(token), token) for token in self._tokens), default=(0, ""))
        return place if place > 0 and text.startswith(context[: place + len(token)]) else 0


def _can_cover(other: str, token: str) -> bool:
    """Whether another match could take the token's first character."""
    ends = (other[start:] for start in range(other == token, len(other)))
    return any(token.startswith(end) or end.startswith(token) for end in ends)


def _adds_up(tokenizer: Any, head: str, tail: str) -> bool:
    """A tokenizer's class may change a text before the library sees it."""
    first, second, whole = tokenizer([head, tail, head + tail], add_special_tokens=False)["input_ids"]
    return bool(first + second == whole)
