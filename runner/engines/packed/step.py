"""The forward and backward passes of one step, and of an evaluation."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from runner.core.pack import Pack, filler_pack
from runner.engines.packed.plan import StepPlan
from runner.engines.packed.reference import Reference
from runner.engines.packed.retention import Retention
from runner.engines.packed.strategies.base import Strategy
from runner.engines.packed.totals import Totals
from runner.methods.base import Method, Scores
from runner.scoring.scorer import evaluating, scores_by_role


class ForwardPass(NamedTuple):
    """A pack between its forward and its backward pass."""

    rows: int
    logps: Tensor
    scores: dict[str, Scores]
    balance: Tensor | None


@dataclass
class Stepper:
    method: Method
    strategy: Strategy
    balance_weight: float = 0.0
    reference: Reference | None = None
    retention: Retention | None = None

    def backward(self, plan: StepPlan) -> dict[str, float]:
        """Leaves the whole step's gradient on the parameters, and returns its loss and metrics."""
        if self.retention is None:
            return self._backward_rows(plan)
        retained = self.retention.backward()
        metrics = self._backward_rows(plan)
        self.retention.add_to(metrics, retained)
        return metrics

    def _backward_rows(self, plan: StepPlan) -> dict[str, float]:
        totals, statistic = Totals(), None
        totals.add_counts(plan.counts)
        early = self._score_without_gradients(plan.statistic_packs) if self.method.has_statistic else []
        packs, held = self.strategy.with_fillers(plan.packs, training=True), deque[ForwardPass]()
        if plan.held > 1:
            with self.strategy.accumulating(last=False):
                held += map(self._forward, packs[: plan.held])
                statistic = self._statistic([*early, *(passed.scores for passed in held)])
                while held:
                    self._backward(held.popleft(), statistic, plan, totals)
            # DDP combines gradients in the backward pass that directly follows a last forward pass.
            packs = packs[plan.held :] or [filler_pack()] * (self.strategy.world.size > 1)
        for index, pack in enumerate(packs):
            with self.strategy.accumulating(last=index == len(packs) - 1):
                passed = self._forward(pack)
                if index == 0 and plan.held == 1:
                    statistic = self._statistic([*early, passed.scores])
                self._backward(passed, statistic, plan, totals)
        totals.tally("tokens", sum(map(len, [*plan.packs, *plan.statistic_packs])))
        return self._finish(totals)

    def _forward(self, pack: Pack) -> ForwardPass:
        logps, balance = self.strategy.module(pack)
        return ForwardPass(pack.rows, logps, self._scores(pack, logps), balance)

    def _backward(self, passed: ForwardPass, statistic: Tensor | None, plan: StepPlan, totals: Totals) -> None:
        rows, logps, scores, balance = passed
        share = logps.sum() * 0  # all that a filler contributes
        if rows:
            loss = self.method.loss(scores, statistic)
            if balance is not None:
                loss.terms["rows"] = loss.terms.get("rows", 0) + self.balance_weight * balance * rows
                loss.metrics["aux_loss"] = balance.expand(rows)
            totals.add(loss)
            share = torch.stack([term / max(plan.counts[name], 1) for name, term in loss.terms.items()]).sum()
        self.strategy.backward(share)

    def _scores(self, pack: Pack, logps: Tensor) -> dict[str, Scores]:
        scores = scores_by_role(pack, logps)
        if self.reference:
            self.reference.take_from_policy(pack, scores)
        return scores

    def _finish(self, totals: Totals) -> dict[str, float]:
        if self.reference:
            self.reference.store_taken()
        return totals.reduce(self.strategy.world)

    def evaluate(self, plans: Iterable[StepPlan]) -> dict[str, float]:
        totals = Totals()
        with evaluating(self.strategy.scorer):
            for plan in plans:
                totals.add_counts(plan.counts)
                per_pack = self._score_without_gradients(plan.packs)
                statistic = self._statistic(per_pack)
                for scores in filter(None, per_pack):
                    totals.add(self.method.loss(scores, statistic))
        return self._finish(totals)

    @torch.no_grad()
    def _score_without_gradients(self, packs: list[Pack]) -> list[dict[str, Scores]]:
        packs = self.strategy.with_fillers(packs, training=False)
        return [self._scores(pack, self.strategy.scorer(pack)[0]) for pack in packs]

    @torch.no_grad()
    def _statistic(self, per_pack: Sequence[Mapping[str, Scores]]) -> Tensor | None:
        """The mean over all packs and processes, or 0 when there is nothing to average."""
        if not self.method.has_statistic:
            return None
        world = self.strategy.world
        values = [found for scores in per_pack if (found := self.method.statistic(scores)) is not None]
        joined = torch.cat([torch.zeros(0, device=world.device), *values])
        total, count = world.sum(torch.stack([joined.sum(), torch.ones_like(joined).sum()]))
        return total / count.clamp(min=1)
