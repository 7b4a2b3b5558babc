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
    """Holds the model's scores of the branches of one role in one pack, in row order."""

    logps: Tensor  # per target token; for a scalar head, the one score of each branch
    owner: Tensor  # per target token, the index of its branch
    tokens: Tensor  # per branch, its number of target tokens
    values: dict[str, Tensor]  # per branch
    token_values: dict[str, Tensor]  # per target token

    def per_branch(self, per_token: Tensor) -> Tensor:
        """Return the sum of a per-token tensor over each branch."""
        # Summed in fp64: the difference of two long sums is the signal, and must not depend on their order.
        return per_token.new_zeros(len(self.tokens)).double().index_add(0, self.owner, per_token.double()).float()

    @cached_property
    def total(self) -> Tensor:
        """Return each branch's summed log-prob."""
        return self.per_branch(self.logps)

    @property
    def mean(self) -> Tensor:
        """Return each branch's mean log-prob per target token."""
        return self.total / self.tokens.clamp(min=1)

    @property
    def log_ratio(self) -> Tensor:
        """Return each branch's log-prob less the reference's. The method must declare `uses_reference`."""
        return self.total - self.values["reference"]


@dataclass
class Loss:
    """One pack's part of a step's loss, with its metrics.

    `terms` maps the name of a count over the whole step to the sum that it divides.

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
        """True if the loss needs the reference model's log-probs."""
        return False

    @property
    def reserved_tokens(self) -> int:
        """Return how much of `data.max_length` a prompt must leave free for sampling."""
        return 0

    @property
    def updates_per_batch(self) -> int:
        """Return how many optimizer steps are taken on one batch."""
        return 1

    @property
    def scoring_temperature(self) -> float:
        """Return the temperature that divides the logits before they are scored."""
        return 1.0

    def rows(self, groups: Sequence[Group], max_length: int) -> list[Row]:
        """Build one `Row` for each group, with a `chosen` and a `rejected` branch for a pair, or else `completion`s.

        A list of answers arrives as a group for each of its pairs: see lists.py.
        """
        rows = []
        for group in groups:
            if self.row_kind == "pairs":
                roles = ["chosen", "rejected"]
            else:
                roles = ["completion"] * len(group.completions)
            branches = [
                Branch(role, completion.ids, completion.trained)
                for role, completion in zip(roles, group.completions, strict=True)
            ]
            rows.append(Row(group.prompt, branches))
        return rows

    def counts(self, rows: Sequence[Row]) -> Mapping[str, float]:
        """Return the denominators that `Loss.terms` may name: `rows`, and `ROLE_tokens` for each role."""
        counts = Counter(rows=len(rows))
        for row in rows:
            for branch in row.branches:
                counts[f"{branch.role}_tokens"] += row.target_count(branch)
        return counts

    def statistic(self, scores: Mapping[str, Scores]) -> Tensor | None:
        """Return the values that the engine averages over the step and passes to `loss`, or None if there are none.

        There is one value for each detached branch in `scores`, such as KTO's estimates of the KL.
        """
        return None

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        """Return one pack's loss from its scores by role. `statistic` is the step's mean, if the method has one."""
        raise NotImplementedError

    def trl_arguments(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of TRL's config class, given the method's own keys with their values."""
        return keys

    def advice(self, desirable: int, undesirable: int) -> str | None:
        """Return a warning about imbalanced counts of desirable and undesirable rows, or None, as by default."""
        return None


def log_sigmoid(x: Tensor) -> Tensor:
    """Return log(sigmoid(x)), computed stably with tensor methods alone."""
    return -(-x).logaddexp(x.new_zeros(()))
