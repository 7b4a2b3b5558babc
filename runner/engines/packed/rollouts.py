"""Feeds the loop with completions that the policy samples itself."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerState

from runner.data.tokenizer import stop_token_ids
from runner.engines.job import Job
from runner.engines.packed.feed import eval_batches
from runner.engines.packed.plan import Planner, StepPlan
from runner.engines.packed.reference import Reference, attach_token_logps
from runner.engines.packed.step import Stepper
from runner.engines.packed.strategies.base import Strategy
from runner.group import Group
from runner.methods.base import Branch, Row
from runner.methods.online import OnlineMethod
from runner.models.scorer import evaluating
from runner.rollout.judge import Judge, Sample, SignalWatch, append_samples, reward_metrics, reward_table
from runner.rollout.rewards import CheckedReward
from runner.rollout.sampler import Sampler

TRAINING, EVALUATION = 0, 1


def stop_ids_of(model: Any, tokenizer: Any) -> set[int]:
    own = model.generation_config.eos_token_id
    return {*stop_token_ids(tokenizer), *([] if own is None else [own] if isinstance(own, int) else own)}


class RolloutFeed:
    def __init__(
        self,
        job: Job,
        method: OnlineMethod,
        strategy: Strategy,
        planner: Planner,
        reference: Reference | None,
        rewards: list[CheckedReward],
    ) -> None:
        self.job, self.method, self.strategy, self.planner, self.reference = job, method, strategy, planner, reference
        stop_ids = stop_ids_of(strategy.scorer.plain_model, job.tokenizer)
        self.sampler = Sampler(
            strategy.scorer,
            stop_ids,
            method.max_completion_length,
            method.temperature,
            method.top_p,
            planner.pack_tokens,
        )
        if strategy.lockstep:
            self.sampler.anyone_busy = lambda busy: any(job.world.gather(busy))
        self.judge = Judge(rewards, job.tokenizer, stop_ids)
        self.names = [reward.__name__ for reward in self.judge.rewards]
        self.watch = SignalWatch(method)
        self._done = 0
        self._rows: list[Row] = []

    def steps(self, done: int, state: Any = None) -> Iterator[tuple[StepPlan, dict[str, float]]]:
        self._done, updates = done, self.method.num_iterations
        batches = self.job.data.batches(-(-done // updates))
        self._rows = [Row(row["prompt_ids"], [Branch(**row["branches"][0])]) for row in state or []]
        plan = self.planner.plan(self._rows, training=True)
        while True:
            metrics: dict[str, float] = {}
            if self._done % updates == 0:
                plan, metrics = self._roll_out(next(batches))
            self._done += 1
            yield plan, metrics | {"rows": len(self._rows) // self.method.num_generations}

    def state(self) -> Any:
        """The rollout, while it has updates left: the policy that sampled it is gone."""
        return [asdict(row) for row in self._rows] if self._done % self.method.num_iterations else None

    def evaluate(self, stepper: Stepper) -> dict[str, float]:
        """With the same random numbers every time, so that a change is the policy's."""
        samples: list[list[Sample]] = []
        size = self.method.num_generations_eval or self.method.num_generations
        for groups in eval_batches(self.job):
            seeds = [[self.job.config.train.seed, EVALUATION, 0, len(samples) + row] for row in range(len(groups))]
            samples += self._sample(groups, seeds, size)[0]
        return reward_metrics(self.method, self.names, samples)

    def _sample(
        self, groups: Sequence[Group], seeds: list[list[int]], size: int
    ) -> tuple[list[list[Sample]], dict[str, float]]:
        """Every group's judged samples, on every process."""
        world = self.job.world
        mine = sorted(range(len(groups)), key=lambda row: len(groups[row].prompt_ids))[world.rank :: world.size]
        before = self.sampler.tokens_computed
        completions = self.sampler.sample([groups[row].prompt_ids for row in mine], [seeds[row] for row in mine], size)
        state = TrainerState(global_step=self._done, max_steps=self.job.total_steps)
        samples, logged = self.judge([groups[row] for row in mine], completions, state)

        by_row: dict[int, list[Sample]] = {}
        values: dict[str, list[float]] = defaultdict(list)
        tokens = 0
        local = dict(zip(mine, samples, strict=True)), logged, self.sampler.tokens_computed - before
        for their_samples, their_logged, their_tokens in world.gather(local):
            by_row |= their_samples
            tokens += their_tokens
            for name, more in their_logged.items():
                values[f"logged/{name}"] += more
        metrics = {name: fmean(value) for name, value in values.items()} | {"sampling_tokens": tokens}
        return [by_row[row] for row in range(len(groups))], metrics

    def _roll_out(self, groups: Sequence[Group]) -> tuple[StepPlan, dict[str, float]]:
        method, step = self.method, self._done + 1
        seeds = [[self.job.config.train.seed, TRAINING, step, row] for row in range(len(groups))]
        samples, metrics = self._sample(groups, seeds, method.num_generations)
        metrics |= reward_metrics(method, self.names, samples)
        self.watch(step, metrics)
        if self.job.world.is_first:
            append_samples(self.job.folder.samples_file, step, groups[0].extras["prompt"], self.names, samples[0])

        # One row for each completion, so that a large group can span packs. Packing shares their prompt again.
        self._rows = [
            Row(group.prompt_ids, [Branch("completion", [] if self._is_masked(sample) else sample.ids)])
            for group, own in zip(groups, samples, strict=True)
            for sample in own
        ]
        plan = self.planner.plan(self._rows, training=True)
        metrics["reference_tokens"] = self._attach_logps(plan)
        branches = [row.branches[0] for row in self._rows]
        table = reward_table(samples)
        log_ratio = torch.tensor([_log_ratio(branch) for branch in branches]).view(table.shape[:2])
        for branch, advantage in zip(branches, method.advantages(table, log_ratio).flatten().tolist(), strict=True):
            branch.values["advantage"] = advantage
        return plan, metrics

    def _is_masked(self, sample: Sample) -> bool:
        return sample.cut_off and self.method.mask_truncated_completions

    def _attach_logps(self, plan: StepPlan) -> int:
        """Gives every process's rows their log-probs under the reference and the sampling policy, where needed."""
        method, scorer = self.method, self.strategy.scorer
        tokens = self.reference.attach_per_token(plan.packs) if self.reference else 0
        if method.num_iterations > 1 or (method.penalises_reward and self.reference):
            with evaluating(scorer):
                attach_token_logps(scorer, self.strategy.with_fillers(plan.packs, training=False), "sampled")
        local = {index: row.branches[0].token_values for index, row in enumerate(self._rows)}
        gathered = self.job.world.gather_shares((tokens, {index: values for index, values in local.items() if values}))
        for _, theirs in gathered:
            for index, values in theirs.items():
                local[index].update(values)
        return sum(tokens for tokens, _ in gathered)


def _log_ratio(branch: Branch) -> float:
    values = branch.token_values
    return sum(values["sampled"]) - sum(values["reference"]) if {"sampled", "reference"} <= values.keys() else 0.0
