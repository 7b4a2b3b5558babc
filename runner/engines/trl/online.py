"""Feeds TRL's online trainers: their own sampling, advantages and loss, on our prompts and rewards.

They have no public way to be given token ids or a short step, so this file, and no other, uses three of their private
methods: `_tokenize_prompts`, `_prepare_inputs` and `_generate_and_score_completions`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

import torch
from transformers import Trainer
from trl.trainer.utils import pad

from runner.data.tokenizer import stop_token_ids
from runner.engines.job import Job
from runner.engines.trl.feed import Pass, Step, eval_batches
from runner.engines.trl.layouts import Batch
from runner.engines.trl.rounds import with_filler_groups
from runner.group import Group
from runner.methods.online import OnlineMethod
from runner.rollout.judge import Judge, Sample, SignalWatch, append_samples, reward_metrics
from runner.rollout.rewards import load_rewards

TOKEN_COUNT = "num_items_in_batch"
PROMPT_KEYS = ("prompt_ids", "prompt_mask")


class GivenPrompts:
    """Goes before an online trainer in the bases of its subclass."""

    given_prompt_ids: list[list[int]]

    def roll_out(self, groups: Sequence[Group]) -> Batch:
        """Samples, judges and scores one completion for each entry of `groups`."""
        self.given_prompt_ids = [list(group.prompt_ids) for group in groups]
        rows = [{"prompt": group.extras["prompt"]} for group in groups]
        return self._generate_and_score_completions(rows)  # type: ignore[attr-defined]

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return self.given_prompt_ids, None, {}

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        return Trainer._prepare_inputs(self, inputs)  # TRL's would sample here, and drop what does not divide


class Rewards:
    """The reward functions as TRL sees them. One `Judge` calls the real ones, as on the packed engine."""

    def __init__(self, job: Job, method: OnlineMethod) -> None:
        rewards = load_rewards(job.config, method.rewards, job.world.device)
        self.judge = Judge(rewards, job.tokenizer, stop_token_ids(job.tokenizer))
        self.names = [reward.__name__ for reward in self.judge.rewards]
        self.groups: Sequence[Group] = []  # of this process's completions, without the fillers at the end
        self.samples: list[Sample] = []
        self.logged: dict[str, list[float]] = {}

    def share_stop_tokens(self, model: Any) -> None:
        """TRL stops at the model's, and the judge has to agree on which completions were cut off."""
        own = model.generation_config.eos_token_id
        stop_ids = {*self.judge.stop_ids, *([] if own is None else [own] if isinstance(own, int) else own)}
        self.judge.stop_ids = model.generation_config.eos_token_id = sorted(stop_ids)

    def functions(self) -> list[Callable[..., list[float | None]]]:
        return [self._function(index) for index in range(len(self.names))]

    def _function(self, index: int) -> Callable[..., list[float | None]]:
        def reward(completion_ids: list[list[int]], trainer_state: Any, **_: Any) -> list[float | None]:
            if index == 0:
                completions = [[ids] for ids in completion_ids[: len(self.groups)]]
                judged, self.logged = self.judge(self.groups, completions, trainer_state)
                self.samples = [own[0] for own in judged]
            fillers = [None] * (len(completion_ids) - len(self.samples))
            return [*(sample.rewards[index] for sample in self.samples), *fillers]

        reward.__name__ = self.names[index]
        return reward


class RolloutFeed:
    """Where completions do not divide among the processes, filler groups without reward or weight make them."""

    def __init__(self, job: Job, trainer: Any, method: OnlineMethod, rewards: Rewards) -> None:
        self.job, self.trainer, self.method, self.rewards = job, trainer, method, rewards
        self.watch = SignalWatch(method)
        self._done = 0
        self._stored: list[dict[str, Any]] = []

    def steps(self, done: int, state: Any) -> Iterator[Step]:
        self._done, self._stored, method = done, state or [], self.method
        batches = self.job.data.batches(-(-done // method.num_iterations))
        prompts = len(self._stored) // method.num_generations
        passes = self._passes(self._restored(prompts), prompts) if self._stored else []
        while True:
            metrics: dict[str, float] = {}
            if self._done % method.num_iterations == 0:
                groups = next(batches)
                rollout, metrics = self._roll_out(groups)
                passes, prompts = self._passes(rollout, len(groups)), len(groups)
            self._done += 1
            yield Step(passes, metrics | {"rows": prompts})

    def state(self) -> Any:
        """The rollout, while it has updates left: the policy that sampled it is gone."""
        return self._stored if self._done % self.method.num_iterations else None

    def evaluate(self) -> dict[str, float]:
        """With the same random numbers every time, so that a change is the policy's."""
        self.job.seed_step(0)
        size, samples = self.method.num_generations_eval or self.method.num_generations, []
        for groups in eval_batches(self.job):
            samples += self._sample(groups, size)[1]
            self.trainer.take_metrics()
        return reward_metrics(self.method, self.rewards.names, samples)

    def _mine(self, prompts: int, size: int) -> range:
        """This process's completions. Those from `prompts * size` on are fillers."""
        world = self.job.world
        each = with_filler_groups(prompts, size, world.size) * size // world.size
        return range(world.rank * each, (world.rank + 1) * each)

    def _sample(self, groups: Sequence[Group], size: int) -> tuple[Batch, list[list[Sample]], dict[str, float]]:
        """This process's part of the rollout, and every group's judged samples."""
        mine, rewards = self._mine(len(groups), size), self.rewards
        rewards.groups = [groups[index // size] for index in mine if index // size < len(groups)]
        rollout = self.trainer.roll_out([groups[index // size % len(groups)] for index in mine])
        rollout.pop(TOKEN_COUNT, None)
        flat: list[Sample] = []
        logged: dict[str, list[float]] = defaultdict(list)
        for their_samples, their_logged in self.job.world.gather((rewards.samples, rewards.logged)):
            flat += their_samples
            for name, values in their_logged.items():
                logged[f"logged/{name}"] += values
        samples = [flat[start : start + size] for start in range(0, len(flat), size)]
        return rollout, samples, {name: fmean(values) for name, values in logged.items()}

    def _roll_out(self, groups: Sequence[Group]) -> tuple[Batch, dict[str, float]]:
        method, names, step = self.method, self.rewards.names, self._done + 1
        self.trainer.model_wrapped.train()  # TRL tells a training rollout from an evaluation by this
        rollout, samples, logged = self._sample(groups, method.num_generations)
        metrics = self.trainer.take_metrics() | logged | reward_metrics(method, names, samples)
        self.watch(step, metrics)
        if self.job.world.is_first:
            append_samples(self.job.folder.samples_file, step, groups[0].extras["prompt"], names, samples[0])
        if method.num_iterations > 1:
            own = [{key: rollout[key][row].tolist() for key in rollout} for row in range(len(self.rewards.groups))]
            self._stored = [row for theirs in self.job.world.gather(own) for row in theirs]
        return rollout, metrics

    def _restored(self, prompts: int) -> Batch:
        rows = [self._stored[index % len(self._stored)] for index in self._mine(prompts, self.method.num_generations)]
        rollout = {}
        for key in rows[0]:
            values = [torch.tensor(row[key]) for row in rows]
            side, blank = "left" if key in PROMPT_KEYS else "right", -1 if key == "sampling_mask" else 0
            rollout[key] = pad(values, blank, side) if values[0].ndim else torch.stack(values)
        return rollout

    def _passes(self, rollout: Batch, prompts: int) -> list[Pass]:
        """As in TRL, completions of like length share a pass, which is cut to the longest of them."""
        world, args, completions = self.job.world, self.trainer.args, prompts * self.method.num_generations
        first_filler = max(completions - self._mine(prompts, self.method.num_generations).start, 0)
        for key in rollout.keys() & {"completion_mask", "advantages", "old_logps"}:
            rollout[key][first_filler:] = 0
        lengths = rollout["completion_mask"].sum(1)
        tokens = max(sum(world.gather(int(lengths.sum()))), 1)
        passes = []
        for rows in lengths.argsort(stable=True).split(args.per_device_train_batch_size):
            multiple = args.pad_to_multiple_of or 1
            width = -(-max(int(lengths[rows].max()), 1) // multiple) * multiple
            batch = {
                key: value[rows] if key in PROMPT_KEYS or value.ndim == 1 else value[rows, :width]
                for key, value in rollout.items()
            }
            share = len(rows) / completions
            if getattr(args, "loss_type", None) == "dapo":  # TRL divides this loss by the step's tokens itself
                share = max(share, 1 / tokens)
                batch[TOKEN_COUNT] = torch.tensor(tokens * self.trainer.loss_factor(share))
            computed = batch["prompt_ids"].numel() + batch["completion_ids"].numel()
            per_token = sum(world.gather(int(lengths[rows].sum())))
            by_token = ["entropy", "kl", *(["clip_ratio"] if hasattr(args, "loss_type") else [])]
            passes.append(Pass(batch, share, computed, len(rows), dict.fromkeys(by_token, per_token)))
        return passes
