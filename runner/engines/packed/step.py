"""The forward and backward passes of one step, and of an evaluation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.data.packing import Pack
from runner.engines.packed.plan import StepPlan
from runner.engines.packed.strategies.base import Strategy
from runner.engines.packed.totals import Totals
from runner.methods.base import Method, Scores
from runner.models.scorer import evaluating, scores_by_role


@dataclass
class Stepper:
    method: Method
    strategy: Strategy
    balance_weight: float = 0.0

    def backward(self, plan: StepPlan) -> dict[str, float]:
        """Leaves the whole step's gradient on the parameters, and returns its loss and metrics."""
        totals, statistic = Totals(), None
        totals.add_counts(plan.counts)
        early = self._score_without_gradients(plan.statistic_packs) if self.method.has_statistic else []
        packs = self.strategy.with_fillers(plan.packs, training=True)
        for index, pack in enumerate(packs):
            last = index == len(packs) - 1
            with self.strategy.accumulating(last=last):
                logps, balance = self.strategy.module(pack)
                scores = scores_by_role(pack, logps)
                if index == 0:
                    statistic = self._statistic([*early, scores])
                share = logps.sum() * 0  # all that a filler contributes
                if pack.rows:
                    loss = self.method.loss(scores, statistic)
                    if balance is not None:
                        loss.terms["rows"] = loss.terms.get("rows", 0) + self.balance_weight * balance * pack.rows
                        loss.metrics["aux_loss"] = balance.expand(pack.rows)
                    totals.add(loss)
                    share = torch.stack([term / max(plan.counts[name], 1) for name, term in loss.terms.items()]).sum()
                self.strategy.backward(share)
        totals.tally("tokens", sum(map(len, [*plan.packs, *plan.statistic_packs])))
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
        return totals.reduce(self.strategy.world)

    @torch.no_grad()
    def _score_without_gradients(self, packs: list[Pack]) -> list[dict[str, Scores]]:
        packs = self.strategy.with_fillers(packs, training=False)
        return [scores_by_role(pack, self.strategy.scorer(pack)[0]) for pack in packs]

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
