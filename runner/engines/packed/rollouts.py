"""Feeds the loop with completions that the policy samples itself."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from transformers import TrainerState

from runner.core.group import Group
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.engines.collector import Rollout, RolloutCollector
from runner.engines.feed import EVALUATION, TRAINING, Metrics, OnlineFeed, logged_means, raise_on_any_rank
from runner.engines.job import Job
from runner.engines.packed.plan import Planner, StepPlan
from runner.engines.packed.reference import Reference, attach_token_logps
from runner.engines.packed.sampling import policy_generator
from runner.engines.packed.step import Stepper
from runner.engines.packed.strategies.base import Strategy
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.rendering.renderer import Renderer
from runner.rewards.registry import RewardSet
from runner.rewards.samples import Sample, reward_table
from runner.rollout.limits import StopRequested, start_in_thread
from runner.scoring.scorer import evaluating
from runner.scoring.teacher import Teacher


class PackedRolloutFeed(OnlineFeed[StepPlan]):
    def __init__(
        self,
        job: Job,
        method: OnlineMethod,
        strategy: Strategy,
        planner: Planner,
        reference: Reference | None,
        rewards: RewardSet,
    ) -> None:
        stop_ids = Renderer(job.tokenizer).stop_ids(strategy.scorer.plain_model.generation_config)
        self.collector = RolloutCollector(method, job.tokenizer, job.run.data, stop_ids, rewards)
        super().__init__(job, method, self.collector.reward_names)
        self.strategy, self.planner, self.reference = strategy, planner, reference
        self.generator = policy_generator(job, strategy, planner.pack_tokens)
        self.looks_ahead = job.run.rollout.samples_ahead and self.generator.is_remote
        self._ahead: Future[tuple[Rollout, int]] | None = None
        self._sent_after: int | None = None
        self._is_closed = False
        if isinstance(method, Distill):
            teacher = Teacher(method, job.run.policy, job.plugins, strategy.scorer)
            strategy.scorer.read_out = teacher.divergence
            # Rows that either model rotates differently do not share a pack.
            self.planner = replace(planner, regime=lambda length: (*planner.regime(length), *teacher.regime(length)))
        self._rows: list[Row] = []

    def close(self) -> None:
        self._is_closed = True
        self.generator.close()

    def stored_rollout(self) -> list[Any]:
        return [row.prompt.to_json() | {"branches": [asdict(row.branches[0])]} for row in self._rows]

    def restored_rollout(self, stored: list[Any]) -> StepPlan:
        self._rows = [Row(Prompt.from_json(row), [Branch(**row["branches"][0])]) for row in stored]
        return self._plan()

    def sample_held_out(self) -> tuple[list[list[Sample]], Metrics]:
        self._update_generator()
        samples: list[list[Sample]] = []
        rows: list[Row] = []
        for groups in self.eval_batches():
            seeds = self.seeds(EVALUATION, 0, range(len(samples), len(samples) + len(groups)))
            more = self._rewarded(groups, self._sampling(groups, seeds, self.eval_size))[0]
            samples, rows = samples + more, rows + self._rows_of(groups, more)
        if self.method.learns_from_rewards:
            return samples, {}
        return samples, Stepper(self.method, self.strategy).evaluate([self.planner.plan(rows, training=False)])

    def roll_out(self, groups: Sequence[Group]) -> tuple[StepPlan, list[list[Sample]], Metrics]:
        self._update_generator()
        sampling = self._ahead.result if self._ahead else self._training_sampling(self.done + 1, groups)
        samples, metrics = self._rewarded(groups, sampling)
        self._ahead = start_in_thread(self._training_sampling(*self.upcoming)) if self.upcoming else None
        self._rows = self._rows_of(groups, samples)
        if self.method.learns_from_rewards:
            metrics["reference_tokens"] = self._attach_advantages(samples)
        return self._plan(), samples, metrics

    def _rows_of(self, groups: Sequence[Group], samples: Sequence[Sequence[Sample]]) -> list[Row]:
        """One for each completion, so that a large group can span packs. Packing shares their prompt again."""
        return [
            Row(sample.prompt or group.prompt, [self._branch(sample)])
            for group, own in zip(groups, samples, strict=True)
            for sample in own
        ]

    def _branch(self, sample: Sample) -> Branch:
        is_masked = sample.cut_off and self.method.mask_truncated_completions
        branch = Branch("completion", []) if is_masked else Branch("completion", sample.ids, sample.mask)
        if self.generator.is_remote:
            logps = zip(sample.logps or [], branch.trained or [True] * len(branch.ids), strict=False)
            branch.token_values["generator"] = [logp for logp, is_sampled in logps if is_sampled]
        return branch

    def _update_generator(self) -> None:
        if self._ahead:  # its weights must not change under it
            wait([self._ahead])
        if not self.generator.is_remote or self._sent_after != self.done:  # an evaluation may just have sent them
            raise_on_any_rank(self.job.world, self.generator.update_weights)
            self._sent_after = self.done

    def _mine(self, groups: Sequence[Group]) -> list[int]:
        world = self.job.world
        return sorted(range(len(groups)), key=lambda row: len(groups[row].prompt))[world.rank :: world.size]

    def _training_sampling(self, step: int, groups: Sequence[Group]) -> Callable[[], tuple[Rollout, int]]:
        return self._sampling(groups, self.seeds(TRAINING, step, range(len(groups))), self.method.num_generations)

    def _sampling(
        self, groups: Sequence[Group], seeds: list[list[int]], size: int
    ) -> Callable[[], tuple[Rollout, int]]:
        """What samples this process's share, in any thread, and counts the tokens that it computed."""
        mine, stopping = self._mine(groups), StopRequested()

        def sample() -> tuple[Rollout, int]:
            before = self.generator.tokens_computed
            own = [groups[row] for row in mine], [seeds[row] for row in mine], [size] * len(mine)
            rollout = self.collector.sample(self.generator, *own, lambda: self._is_closed or stopping())
            return rollout, self.generator.tokens_computed - before

        return sample

    def _rewarded(
        self, groups: Sequence[Group], sampling: Callable[[], tuple[Rollout, int]]
    ) -> tuple[list[list[Sample]], Metrics]:
        """Every group's samples, on every process."""
        world, state = self.job.world, TrainerState(global_step=self.done, max_steps=self.job.total_steps)
        rollout, tokens = raise_on_any_rank(world, sampling)
        logged = raise_on_any_rank(world, partial(self.collector.reward, rollout, state))
        gathered = world.gather((dict(zip(self._mine(groups), rollout.samples, strict=True)), logged, tokens))
        by_row = {row: own for theirs, _, _ in gathered for row, own in theirs.items()}
        metrics = logged_means(logged for _, logged, _ in gathered)
        metrics["sampling_tokens"] = sum(tokens for _, _, tokens in gathered)
        return [by_row[row] for row in range(len(groups))], metrics

    def _attach_advantages(self, samples: list[list[Sample]]) -> int:
        """And the log-probs that they and the loss need. Returns the tokens that the reference computed."""
        method, table, branches = self.method, reward_table(samples), [row.branches[0] for row in self._rows]

        def attach() -> None:
            log_ratio = torch.tensor([_log_ratio(branch) for branch in branches]).view(table.shape[:2])
            for branch, advantage in zip(branches, method.advantages(table, log_ratio).flatten().tolist(), strict=True):
                branch.values["advantage"] = advantage

        attach()
        if not self.reference and method.num_iterations == 1:
            return 0
        tokens = self._attach_logps(self._plan())
        attach()
        return tokens

    def _plan(self) -> StepPlan:
        """Leaves out the completions that add nothing to the loss. They still count in its denominators."""
        method, rows, counts = self.method, self._rows, self.method.counts(self._rows)
        if method.needs_advantage and not self.job.run.packed.router_aux_loss_coef:
            rows = [row for row in rows if row.branches[0].values["advantage"]]
            computed = method.counts(rows)
            for row in rows:
                for unit, name in (("rows", "rows"), ("tokens", "completion_tokens")):
                    row.branches[0].values[f"computed_{unit}"] = computed[name] / max(counts[name], 1)
        return replace(self.planner.plan(rows, training=True), counts=counts)

    def _attach_logps(self, plan: StepPlan) -> int:
        """Gives every process's rows their log-probs under the reference and the sampling policy, where needed."""
        method, scorer = self.method, self.strategy.scorer
        is_one_model = self.reference is not None and self.reference.equals_policy
        tokens = self.reference.attach_per_token(plan.packs) if self.reference and not is_one_model else 0
        if method.num_iterations > 1 or (method.penalises_reward and self.reference):
            with evaluating(scorer):
                attach_token_logps(scorer, self.strategy.with_fillers(plan.packs, training=False), "sampled")
            for values in (row.branches[0].token_values for row in self._rows if is_one_model):
                values |= {"reference": values["sampled"]} if "sampled" in values else {}
        local = {index: row.branches[0].token_values for index, row in enumerate(self._rows)}
        gathered = self.job.world.gather_shares((tokens, {index: values for index, values in local.items() if values}))
        for _, theirs in gathered:
            for index, values in theirs.items():
                local[index].update(values)
        return sum(tokens for tokens, _ in gathered)


def _log_ratio(branch: Branch) -> float:
    values = branch.token_values
    return sum(values["sampled"]) - sum(values["reference"]) if {"sampled", "reference"} <= values.keys() else 0.0
