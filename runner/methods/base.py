"""What a method declares and what it is given.

Methods import no torch, so that the validator can read them: they use the methods of the tensors they receive.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from runner.config.fields import option
from runner.group import Group, RowKind

if TYPE_CHECKING:
    from torch import Tensor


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

    prompt_ids: list[int]
    branches: list[Branch]
    longest_of_whole: int = 0  # if this is part of a row, whose longest sequence may choose RoPE's frequencies

    @property
    def tokens(self) -> int:
        return len(self.prompt_ids) + sum(map(len, {tuple(branch.ids) for branch in self.branches}))

    @property
    def longest(self) -> int:
        return self.longest_of_whole or len(self.prompt_ids) + max(len(branch.ids) for branch in self.branches)

    def keeping(self, keep: Callable[[Branch], bool]) -> Row:
        return Row(self.prompt_ids, [branch for branch in self.branches if keep(branch)], self.longest)

    def targets(self, branch: Branch) -> list[int]:
        """Positions, counted from the prompt's start, of the tokens that the branch is scored on."""
        start = len(self.prompt_ids)
        prompt = range(1, start) if branch.scores_prompt else ()
        own = (start + i for i in range(len(branch.ids)) if branch.trained is None or branch.trained[i])
        return [*prompt, *(position for position in own if position > 0)]


@dataclass
class Scores:
    """The branches of one role in one pack, in row order."""

    logps: Tensor  # per target token; for a scalar head, the one score of each branch
    owner: Tensor  # per target token, the index of its branch
    tokens: Tensor  # per branch, its number of target tokens
    values: dict[str, Tensor]  # per branch
    token_values: dict[str, Tensor]  # per target token

    def per_branch(self, per_token: Tensor) -> Tensor:
        # Summed in fp64: the difference of two long sums is the signal, and must not depend on their order.
        return per_token.new_zeros(len(self.tokens)).double().index_add(0, self.owner, per_token.double()).float()

    @cached_property
    def total(self) -> Tensor:
        return self.per_branch(self.logps)

    @property
    def mean(self) -> Tensor:
        return self.total / self.tokens.clamp(min=1)

    @property
    def log_ratio(self) -> Tensor:
        """Per branch, the policy's log-prob less the reference's. The method must declare `uses_reference`."""
        return self.total - self.values["reference"]


@dataclass
class Loss:
    """`terms` maps the name of a count over the whole step to the sum that it divides.

    `metrics` holds one value per item, and the engine averages each over the step. A (values, weights) pair gives a
    weighted mean.
    """

    terms: dict[str, Tensor]
    metrics: dict[str, Tensor | tuple[Tensor, Tensor]] = field(default_factory=dict)


@dataclass
class Method:
    """An objective. Its fields are the keys under `rl_method`."""

    name: str = ""
    lr_adapter: float = option(1e-5, above=0, below=1)
    lr_full: float = option(1e-6, above=0, below=1)

    row_kind: ClassVar[RowKind] = "pairs"
    # The engine averages `statistic` over the whole step before it calls `loss`.
    has_statistic: ClassVar[bool] = False
    scalar_head: ClassVar[bool] = False

    @property
    def uses_reference(self) -> bool:
        return False

    @property
    def reserved_tokens(self) -> int:
        """How much of `data.max_length` a prompt must leave free for sampling."""
        return 0

    @property
    def updates_per_batch(self) -> int:
        return 1

    @property
    def scoring_temperature(self) -> float:
        return 1.0

    def rows(self, groups: Sequence[Group], max_length: int) -> list[Row]:
        """What to score for one step's groups."""
        rows = []
        for group in groups:
            roles = ["chosen", "rejected"] if self.row_kind == "pairs" else ["completion"] * len(group.completions)
            branches = [Branch(role, c.ids, c.trained) for role, c in zip(roles, group.completions, strict=True)]
            rows.append(Row(group.prompt_ids, branches))
        return rows

    def counts(self, rows: Sequence[Row]) -> Mapping[str, float]:
        """The denominators that `Loss.terms` may name: `rows`, and `ROLE_tokens` for each role."""
        counts = Counter(rows=len(rows))
        for row in rows:
            for branch in row.branches:
                counts[f"{branch.role}_tokens"] += len(row.targets(branch))
        return counts

    def statistic(self, scores: Mapping[str, Scores]) -> Tensor | None:
        """One value for each detached branch in `scores`, or None if it has none."""
        return None

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        raise NotImplementedError

    def advice(self, desirable: int, undesirable: int) -> str | None:
        """A warning about the training data's labels, if there is one."""
        return None


def log_sigmoid(x: Tensor) -> Tensor:
    return -(-x).logaddexp(x.new_zeros(()))
