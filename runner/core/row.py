"""What is scored: a prompt with its branches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from runner.core.prompt import Prompt


def shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the start that two texts or lists have in common."""
    length = min(len(a), len(b))
    if not length or a[0] != b[0]:
        return 0
    if a[:length] == b[:length]:
        return length
    # The first difference lies between these two. Comparing slices is much faster than comparing item by item.
    low, high = 0, length
    while high - low > 1:
        middle = (low + high) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle
    return low


def tree_tokens(branches: Iterable[list[int]]) -> int:
    """The tokens of branches that leave one point, where a start that they have in common stands once."""
    ordered = sorted(branches)
    return sum(map(len, ordered)) - sum(shared_length(*pair) for pair in pairwise(ordered))


@dataclass(frozen=True)
class Branch:
    """A continuation of a row's prompt to be scored, filed under a role such as "chosen"."""

    role: str
    ids: list[int]
    trained: list[bool] | None = None
    scores_prompt: bool = False  # the prompt's own tokens are targets too
    detached: bool = False  # feeds the step's statistic only, and gets no gradient
    # These reach the loss as tensors of `Scores`. The engine adds the reference's log-probs to them.
    values: dict[str, float] = field(default_factory=dict)
    token_values: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    """The unit of packing: branches whose loss must be computed together."""

    prompt: Prompt
    branches: list[Branch]
    longest_of_whole: int = 0  # if this is part of a row, whose longest sequence may choose RoPE's frequencies

    @property
    def tokens(self) -> int:
        """Tokens in a pack, where the prompt and all else that branches share stands once."""
        return len(self.prompt) + tree_tokens(branch.ids for branch in self.branches)

    @property
    def longest(self) -> int:
        return self.longest_of_whole or len(self.prompt) + max(len(branch.ids) for branch in self.branches)

    def keeping(self, keep: Callable[[Branch], bool]) -> Row:
        return Row(self.prompt, [branch for branch in self.branches if keep(branch)], self.longest)

    def targets(self, branch: Branch) -> list[int]:
        """Positions, counted from the prompt's start, of the tokens that the branch is scored on."""
        start = len(self.prompt)
        prompt = range(1, start) if branch.scores_prompt else ()
        own = (start + i for i in range(len(branch.ids)) if branch.trained is None or branch.trained[i])
        return [*prompt, *(position for position in own if position > 0)]
