"""A row after tokenization: one prompt with its completions."""

from dataclasses import dataclass, field
from typing import Any, Literal

from runner.core.prompt import Prompt
from runner.core.row import tree_tokens

# What one row holds for a method:
#   pairs        two completions, the chosen one first
#   labels       one completion with a label
#   completions  one completion to imitate; with data.history=per_turn, a branch for each turn of a chat
#   text         no prompt; the completions are windows of unrelated documents
#   prompts      no completions; the policy writes them
RowKind = Literal["pairs", "labels", "completions", "text", "prompts"]


@dataclass(frozen=True)
class Completion:
    """`trained` is None when every token is. A token at position zero has no context, so it is never trained."""

    ids: list[int]
    label: bool | None = None
    trained: list[bool] | None = None

    @property
    def trained_tokens(self) -> int:
        return len(self.ids) if self.trained is None else sum(self.trained)

    def after(self, context: list[int]) -> "Completion":
        """With tokens before it that are not trained."""
        if not context:
            return self
        return Completion(
            context + self.ids, self.label, [False] * len(context) + (self.trained or [True] * len(self.ids))
        )

    def beyond(self, count: int) -> "Completion":
        """Without its first tokens."""
        trained = self.trained and self.trained[count:]
        return Completion(self.ids[count:], self.label, trained if trained and not all(trained) else None)


@dataclass(frozen=True)
class Group:
    """`extras` holds what is not tokens: a pair's `margin`, or a prompt row's `prompt` and other columns."""

    prompt: Prompt
    completions: list[Completion]
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """Tokens in a pack, where the prompt and all else that its completions share stands once."""
        if not self.prompt:
            return self.stored_tokens
        return len(self.prompt) + tree_tokens(completion.ids for completion in self.completions)

    @property
    def stored_tokens(self) -> int:
        return len(self.prompt) + sum(len(completion.ids) for completion in self.completions)
