"""Feeds TRL's online trainers: their own sampling, advantages and loss, on our prompts and rewards.

They have no public way to be given token ids or a short step, so this file, and no other, uses three of their private
methods: `_tokenize_prompts`, `_prepare_inputs` and `_generate_and_score_completions`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import Any

import torch
from transformers import Trainer
from trl.trainer.utils import pad

from runner.core.group import Group
from runner.engines.collector import Rollout, RolloutCollector
from runner.engines.feed import EVALUATION, TRAINING, Metrics, OnlineFeed, logged_means, raise_on_any_rank
from runner.engines.job import Job
from runner.engines.trl.batch_formats import Batch
from runner.engines.trl.feed import MicroBatch
from runner.engines.trl.rounds import with_filler_groups
from runner.methods.grpo import BY_TOKENS
from runner.methods.online import OnlineMethod
from runner.rendering.renderer import Renderer
from runner.rewards.samples import Sample
from runner.rollout.limits import StopRequested
from runner.rollout.native.fallback import PlainGenerator
from runner.rollout.tool_episodes import subgroup_seed
from runner.scoring.scorer import evaluating

TOKEN_COUNT = "num_items_in_batch"
PROMPT_KEYS = ("prompt_ids", "prompt_mask")
CLIP_RATIOS = ("clip_ratio", "cispo_clip_ratio")


class GivenPrompts:
    """Goes before an online trainer in the bases of its subclass."""

    given_prompt_ids: list[list[int]]

    def roll_out(self, groups: Sequence[Group]) -> Batch:
        """Samples, rewards and scores one completion for each entry of `groups`."""
        self.given_prompt_ids = [list(group.prompt.ids) for group in groups]
        rows = [{"prompt": group.extras["prompt"]} for group in groups]
        return self._generate_and_score_completions(rows)  # type: ignore[attr-defined]

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return self.given_prompt_ids, None, {}

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        return Trainer._prepare_inputs(self, inputs)  # TRL's would sample here, and drop what does not divide


class Rewards:
    """The reward functions as TRL sees them. One `RolloutCollector` calls the real ones, as on the packed engine."""

    def __init__(self, job: Job, method: OnlineMethod) -> None:
        self.job, self.method, self._checked = job, method, job.load_rewards()
        self.groups: Sequence[Group] = []  # of this process's completions, without the fillers at the end
        self.samples: list[Sample] | None = None  # None: they are yet to be rewarded
        self.logged: dict[str, list[float]] = {}

    def share_stop_tokens(self, model: Any) -> None:
        """TRL stops at the model's, and the collector has to agree on which completions were cut off."""
        job = self.job
        stop_ids = model.generation_config.eos_token_id = sorted(
            Renderer(job.tokenizer).stop_ids(model.generation_config)
        )
        self.collector = RolloutCollector(self.method, job.tokenizer, job.run.data, stop_ids, self._checked)

    def functions(self) -> list[Callable[..., list[float | None]]]:
        return [self._function(index) for index in range(len(self.collector.reward_names))]

    def reward(self, rollout: Rollout, state: Any) -> list[Sample]:
        self.logged = raise_on_any_rank(self.job.world, lambda: self.collector.reward(rollout, state))
        self.samples = [sample for own in rollout.samples for sample in own]
        return self.samples

    def of(self, completion_ids: list[list[int]], state: Any) -> list[Sample]:
        if self.samples is not None:
            return self.samples
        samples = [[self.collector.rewarder.sample(ids)] for ids in completion_ids[: len(self.groups)]]
        return self.reward(Rollout(self.groups, samples), state)

    def _function(self, index: int) -> Callable[..., list[float | None]]:
        def reward(completion_ids: list[list[int]], trainer_state: Any, **_: Any) -> list[float | None]:
            samples = self.of(completion_ids, trainer_state)
            return [*(sample.rewards[index] for sample in samples), *[None] * (len(completion_ids) - len(samples))]

        reward.__name__ = self.collector.reward_names[index]
        return reward


class TrlRolloutFeed(OnlineFeed[list[MicroBatch]]):
    """Has TRL's trainer sample. Filler groups without reward or weight make the completions divide among processes."""

    def __init__(self, job: Job, trainer: Any, method: OnlineMethod, rewards: Rewards) -> None:
        super().__init__(job, method, rewards.collector.reward_names)
        self.trainer, self.rewards = trainer, rewards
        self._stored: list[dict[str, Any]] = []
        trainer.num_generations_eval = self.eval_size

    def stored_rollout(self) -> list[Any]:
        return self._stored

    def restored_rollout(self, stored: list[Any]) -> list[MicroBatch]:
        self._stored, prompts = stored, len(stored) // self.method.num_generations
        return self._passes(self._restored(prompts), prompts, self.method.num_generations)

    def sample_held_out(self) -> tuple[list[list[Sample]], Metrics]:
        self.job.seed_step(0)
        samples: list[list[Sample]] = []
        losses = []  # with their tokens
        for groups in self.eval_batches():
            seeds = self.seeds(EVALUATION, 0, range(len(samples), len(samples) + len(groups)))
            rollout, more, _ = self._sample(groups, seeds, self.eval_size)
            samples += more
            for one in [] if self.method.learns_from_rewards else self._passes(rollout, len(groups), self.eval_size):
                loss = self.trainer.prediction_step(self.trainer.model_wrapped, one.batch, prediction_loss_only=True)[0]
                losses.append((float(loss), int(one.batch["completion_mask"].sum())))
            self.trainer.take_metrics()
        losses = [each for theirs in self.job.world.gather(losses) for each in theirs]
        return samples, {"loss": fmean(*zip(*losses, strict=True))} if losses else {}

    def _mine(self, prompts: int, size: int) -> range:
        """This process's completions. Those from `prompts * size` on are fillers."""
        world = self.job.world
        each = with_filler_groups(prompts, size, world.size) * size // world.size
        return range(world.rank * each, (world.rank + 1) * each)

    def _sample(
        self, groups: Sequence[Group], seeds: list[list[int]], size: int
    ) -> tuple[Batch, list[list[Sample]], Metrics]:
        """This process's part of the rollout, and every group's rewarded samples."""
        mine, rewards = self._mine(len(groups), size), self.rewards
        real = range(mine.start, min(mine.stop, len(groups) * size))
        rewards.groups, rewards.samples = [groups[index // size] for index in real], None
        if self.method.has_tools:
            episodes = self._episodes(groups, seeds, size, real, len(mine))
            self.trainer.rollout_func = lambda *_: episodes
        rollout = self.trainer.roll_out([groups[index // size % len(groups)] for index in mine])
        rollout.pop(TOKEN_COUNT, None)
        if rewards.samples is None:  # the trainer takes no rewards
            rows = zip(rollout["completion_ids"], rollout["completion_mask"].bool(), strict=True)
            rewards.of([ids[mask].tolist() for ids, mask in rows], self.trainer.state)
        own: list[Sample] = rewards.samples or []
        gathered = self.job.world.gather((own, rewards.logged))
        flat = [sample for theirs, _ in gathered for sample in theirs]
        samples = [flat[start : start + size] for start in range(0, len(flat), size)]
        return rollout, samples, logged_means(logged for _, logged in gathered)

    def _episodes(
        self, groups: Sequence[Group], seeds: list[list[int]], size: int, real: range, count: int
    ) -> dict[str, Any]:
        """Collected as on the packed engine, in the form of TRL's `rollout_func`. Fillers make up `count`."""
        collector, model = self.rewards.collector, self.trainer.model
        parts = [list(indices) for _, indices in groupby(real, lambda index: index // size)]
        own = (
            [groups[part[0] // size] for part in parts],
            [subgroup_seed(seeds[p[0] // size], p[0] % size) for p in parts],
        )
        with evaluating(model):
            sample = partial(collector.sample, PlainGenerator(model), *own, list(map(len, parts)), StopRequested())
            samples = self.rewards.reward(raise_on_any_rank(self.job.world, sample), self.trainer.state)
        stop, fillers = [self.job.tokenizer.eos_token_id], count - len(samples)
        return {
            "prompt_ids": [sample.prompt.ids for sample in samples if sample.prompt is not None] + [stop] * fillers,
            "completion_ids": [sample.ids for sample in samples] + [stop] * fillers,
            "env_mask": [list(map(int, sample.mask or [])) for sample in samples] + [[1]] * fillers,
            "logprobs": None,
        }

    def roll_out(self, groups: Sequence[Group]) -> tuple[list[MicroBatch], list[list[Sample]], Metrics]:
        method, seeds = self.method, self.seeds(TRAINING, self.done + 1, range(len(groups)))
        self.trainer.model_wrapped.train()  # TRL tells a training rollout from an evaluation by this
        rollout, samples, logged = self._sample(groups, seeds, method.num_generations)
        metrics = self.trainer.take_metrics() | logged
        if method.num_iterations > 1:
            own = [{key: rollout[key][row].tolist() for key in rollout} for row in range(len(self.rewards.groups))]
            self._stored = [row for theirs in self.job.world.gather(own) for row in theirs]
        return self._passes(rollout, len(groups), method.num_generations), samples, metrics

    def _restored(self, prompts: int) -> Batch:
        rows = [self._stored[index % len(self._stored)] for index in self._mine(prompts, self.method.num_generations)]
        rollout = {}
        for key in rows[0]:
            values = [torch.tensor(row[key]) for row in rows]
            side, blank = "left" if key in PROMPT_KEYS else "right", -1 if key == "sampling_mask" else 0
            rollout[key] = pad(values, blank, side) if values[0].ndim else torch.stack(values)
        return rollout

    def _passes(self, rollout: Batch, prompts: int, size: int) -> list[MicroBatch]:
        """As in TRL, completions of like length share a pass, which is cut to the longest of them."""
        world, args, completions = self.job.world, self.trainer.args, prompts * size
        first_filler = max(completions - self._mine(prompts, size).start, 0)
        for key in rollout.keys() & {"completion_mask", "advantages", "old_logps"}:
            rollout[key][first_filler:] = 0
        lengths = rollout["completion_mask"].sum(1)
        trained = (rollout["completion_mask"] * rollout.get("tool_mask", 1)).sum(1)
        tokens, loss_type = max(sum(world.gather(int(trained.sum()))), 1), getattr(args, "loss_type", None)
        passes = []
        for rows in lengths.argsort(stable=True).split(args.per_device_train_batch_size):
            multiple = args.pad_to_multiple_of or 1
            width = -(-max(int(lengths[rows].max()), 1) // multiple) * multiple
            batch = {
                key: value[rows] if key in PROMPT_KEYS or value.ndim == 1 else value[rows, :width]
                for key, value in rollout.items()
            }
            share = len(rows) / completions
            if loss_type == "bnpo":  # a mean over the pass's tokens
                share = int(trained[rows].sum()) / tokens
            elif loss_type in BY_TOKENS or not self.method.learns_from_rewards:  # TRL divides by the step's itself
                share = max(share, 1 / tokens)
                batch[TOKEN_COUNT] = torch.tensor(tokens * self.trainer.loss_factor(share))
            computed = batch["prompt_ids"].numel() + batch["completion_ids"].numel()
            per_token = sum(world.gather(int(trained[rows].sum())))
            by_token = [
                "entropy",
                "kl",
                *(CLIP_RATIOS if getattr(args, "importance_sampling_level", None) == "token" else ()),
            ]
            passes.append(MicroBatch(batch, share, computed, len(rows), dict.fromkeys(by_token, per_token)))
        return passes
