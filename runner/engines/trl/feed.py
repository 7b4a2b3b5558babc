"""The forward passes of each step, and of an evaluation, for the methods whose completions are in the data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from runner.core.group import Group
from runner.core.row import Row
from runner.engines.feed import Feed, Metrics
from runner.engines.job import Job
from runner.engines.trl.batch_formats import Batch, BatchFormat, padded_tokens
from runner.engines.trl.preference import watching_preferences
from runner.engines.trl.rounds import deal, micro_batch_for


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    share: float  # of the step's loss, that the batch's mean loss makes up
    tokens: int
    weight: float  # of the whole round, in the mean of a metric
    metric_weights: Mapping[str, float] = field(default_factory=dict)  # for metrics of only some of its rows


Step = tuple[list[MicroBatch], Metrics]


class Means:
    """TRL's metrics over several rounds. Its own mean would weigh a short round like a full one."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def add(self, metrics: Mapping[str, float], done: MicroBatch) -> None:
        for name, value in metrics.items():
            weight = done.metric_weights.get(name, done.weight)
            self._sums[name] += value * weight
            self._weights[name] += weight

    def result(self) -> dict[str, float]:
        return {name: self._sums[name] / weight for name, weight in self._weights.items() if weight}


class TrlDataFeed(Feed[list[MicroBatch]]):
    def __init__(self, job: Job, trainer: Any, batch_format: BatchFormat) -> None:
        super().__init__(job)
        self.trainer, self.batch_format = trainer, batch_format

    def steps(self, done: int, state: Any = None) -> Iterator[Step]:
        for groups in self.train_batches(done):
            yield self._passes(groups), {"rows": len(groups)}

    def evaluate(self) -> dict[str, float]:
        trainer, means = self.trainer, Means()
        own: dict[str, float] = defaultdict(float)  # this process's part of each weighted sum
        weight = 0.0
        for groups in self.eval_batches():
            passes = self._passes(groups)
            step_weight = sum(one.weight for one in passes)
            weight += step_weight
            for one in passes:
                with torch.no_grad(), watching_preferences(trainer.model, one.batch) as preferred:
                    loss = trainer.prediction_step(trainer.model_wrapped, one.batch, prediction_loss_only=True)[0]
                own["loss"] += float(loss) * one.share * step_weight
                if preferred:
                    own["preference_accuracy"] += fmean(preferred) * one.share * step_weight
                means.add(trainer.take_metrics(), one)
        parts = self.job.world.gather(own)
        return {name: sum(part[name] for part in parts) / max(weight, 1) for name in own} | means.result()

    def _passes(self, groups: Sequence[Group]) -> list[MicroBatch]:
        world = self.job.world
        batch_format = self.batch_format
        rows = self.job.run.method.rows(groups, self.job.run.data.lengths.max_length)
        padded_row = max(map(batch_format.sequences, rows)) * max(row.longest for row in rows)
        weights = [batch_format.weight(row) for row in rows]
        passes = []
        for dealt in deal(
            len(rows), world.size, world.rank, micro_batch_for(self.job.run.trl.micro_batches, padded_row)
        ):
            batch = batch_format.batch([rows[index] for index in dealt.mine], self.trainer.data_collator)
            share = sum(weights[index] for index in dealt.mine) / dealt.copies / max(sum(weights), 1)
            weight = sum(weights[index] for index in dealt.rows)
            labelled = _label_counts([rows[index] for index in dealt.rows])
            passes.append(MicroBatch(batch, share, padded_tokens(batch), weight, labelled))
        return passes


def _label_counts(rows: Sequence[Row]) -> dict[str, float]:
    if "desirable" not in rows[0].branches[0].values:
        return {}
    desirable = sum(row.branches[0].values["desirable"] for row in rows)
    counts = {"chosen": desirable, "rejected": len(rows) - desirable}
    return {f"{kind}/{side}": count for side, count in counts.items() for kind in ("rewards", "logps", "logits")}
