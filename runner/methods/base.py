"""What a method declares and what it is given.

Methods import no torch, so that the validator can read them: they use the methods of the tensors they receive.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from runner.core.group import Group, RowKind
from runner.core.options import option
from runner.core.row import Branch, Row

if TYPE_CHECKING:
    from torch import Tensor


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


@dataclass(kw_only=True)
class Method:
    """An objective. Its fields are the keys under `rl_method`."""

    name: str = ""
    # The learning rates that apply unless `train.lr` is set: with an adapter, and in full tuning.
    lr_adapter: float = option(1e-5, above=0, below=1)
    lr_full: float = option(1e-6, above=0, below=1)

    row_kind: ClassVar[RowKind] = "pairs"
    # The engine averages `statistic` over the whole step before it calls `loss`.
    has_statistic: ClassVar[bool] = False
    scalar_head: ClassVar[bool] = False
    # The trainer that computes this loss on `engine=trl`, such as "DPO" for DPOTrainer. A subclass declares it anew.
    trl_trainer: ClassVar[str | None] = None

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
            rows.append(Row(group.prompt, branches))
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

    def trl_arguments(self, keys: dict[str, Any]) -> dict[str, Any]:
        """The arguments of TRL's config class, given the method's own keys with their values."""
        return keys

    def advice(self, desirable: int, undesirable: int) -> str | None:
        """A warning about the training data's labels, if there is one."""
        return None


def log_sigmoid(x: Tensor) -> Tensor:
    return -(-x).logaddexp(x.new_zeros(()))
