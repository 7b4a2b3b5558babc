"""What a model is given before it answers, and every key that tells one prompt from another.

Prefix sharing, the reference cache, the token cache, the check of a resumed run's data and the held-out split all take
their keys from here. Whatever a prompt holds beside its tokens must enter those keys in this file.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import xxhash


@dataclass(frozen=True, slots=True)
class Prompt:
    """A tokenized prompt. It is empty, and so false, in a row of raw text."""

    ids: list[int]

    def __len__(self) -> int:
        """Return the number of tokens in the prompt."""
        return len(self.ids)

    def __hash__(self) -> int:
        """Return the hash of `key`."""
        return hash(tuple(self.key))

    @property
    def key(self) -> list[int]:
        """Return the prompt's key for prefix sharing, with one integer for each position: its token ids.

        A model computes the same activations for two prompts as far as their keys agree.
        Packing sorts and shares prompts by it, and the reference cache stores hashes of it.
        """
        return self.ids

    def followed_by(self, ids: list[int]) -> Prompt:
        """Return this prompt with more tokens at its end."""
        return Prompt(self.ids + ids)

    def to_bytes(self) -> bytes:
        """Return the prompt as the token cache holds it. A resumed run checks its data by a digest of these bytes."""
        return array("i", self.ids).tobytes()

    def to_json(self) -> dict[str, Any]:
        """Return the fields that stand for the prompt in a stored record, such as a checkpoint's rollout."""
        return {"prompt_ids": self.ids}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Prompt:
        """Return the prompt of a record that has the fields of `to_json`."""
        return cls(record["prompt_ids"])


def split_key(texts: Iterable[str]) -> int:
    """Return the hash of a prompt's text, or of its turns' texts, that decides whether the prompt is held out.

    It is made before tokenizing, so that runs with different tokenizers and templates hold out the same prompts.
    """
    joined = "\0".join(text.strip() for text in texts)
    return xxhash.xxh3_64_intdigest(joined.encode(errors="replace")) >> 1
