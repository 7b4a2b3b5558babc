"""Builds the packed engine's parts for a job."""

import logging
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from runner.engines.job import Job
from runner.engines.packed.feed import DataFeed, Feed
from runner.engines.packed.plan import Planner
from runner.engines.packed.reference import Reference
from runner.engines.packed.rollouts import RolloutFeed
from runner.engines.packed.step import Stepper
from runner.engines.packed.strategies.base import Strategy
from runner.engines.packed.strategies.fsdp import Sharded
from runner.engines.packed.strategies.replicated import Replicated
from runner.engines.packed.strategies.zero import Zero
from runner.methods.online import OnlineMethod
from runner.models.adapters import add_reference_adapter, with_adapter
from runner.models.context_parallel import ContextParallel
from runner.models.fusion import apply_kernels
from runner.models.loading import compute_dtype, load_base, settle_padding
from runner.models.qat import FakeQuantization
from runner.models.reference_cache import ReferenceCache, reference_identity
from runner.models.scorer import Scorer
from runner.rollout.rewards import load_rewards

log = logging.getLogger(__name__)

STRATEGIES: dict[str, type[Strategy]] = {"ddp": Replicated, "fsdp": Sharded, "zero2": Zero, "zero3": Zero}


@dataclass
class Engine:
    strategy: Strategy
    planner: Planner
    stepper: Stepper
    feed: Feed
    qat: FakeQuantization | None

    def before_step(self, step: int) -> None:
        if self.qat:
            self.qat.before_step(step)


def build_engine(job: Job) -> Engine:
    config, world, method = job.config, job.world, job.config.rl_method
    # First, because ZeRO-3 would shard a reward model too.
    rewards = load_rewards(config, method.rewards, world.device) if isinstance(method, OnlineMethod) else []
    strategy = STRATEGIES[config.hardware.strategy](config, world)
    model = load_model(job, strategy, trained=True)
    qat = FakeQuantization(model, config.qat, job.total_steps) if config.qat.enabled else None
    scorer = make_scorer(job, strategy, model, trained=True)
    strategy.adopt(scorer)
    if world.context_size > 1:
        group = dist.new_subgroups(world.context_size)[0]
        scorer.context_parallel = ContextParallel(group, world.rank % world.context_size, world.context_size)
    assert isinstance(config.train.pack_tokens, int), "the launcher resolves auto"
    planner = Planner(
        method,
        config.train.pack_tokens,
        world.share_rank,
        config.hardware.data_parallel_size,
        scorer.rope,
        scorer.pool_before,
    )
    reference = _reference(job, strategy, planner) if method.uses_reference else None
    stepper = Stepper(method, strategy, config.model.router_aux_loss_coef)
    feed: Feed
    if isinstance(method, OnlineMethod):
        feed = RolloutFeed(job, method, strategy, planner, reference, rewards)
    else:
        feed = DataFeed(job, planner, reference)
    return Engine(strategy, planner, stepper, feed, qat)


def load_model(job: Job, strategy: Strategy, *, trained: bool) -> Any:
    """The policy, or a frozen copy of it as it starts."""
    config = job.config
    model = load_base(config, job.start, strategy.load_device, attention="eager")
    job.hooks.model_loaded(model)
    if config.rl_method.scalar_head:
        settle_padding(model, job.tokenizer)
    if trained and config.train.gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": config.train.use_reentrant})
    model = with_adapter(model, config, job.start)
    if config.rl_method.uses_reference and config.adapter.is_lora and job.start.adapter:
        add_reference_adapter(model)
    return model if trained else model.requires_grad_(False)


def make_scorer(job: Job, strategy: Strategy, model: Any, *, trained: bool) -> Scorer:
    config, device, dtype = job.config, job.world.device, compute_dtype(job.config)
    kernels = apply_kernels(
        model, config.kernels, device=device, dtype=dtype, per_module_weights=strategy.per_module_weights
    )
    if trained:
        log.info("%s", kernels.summary)
    backend = config.model.attention
    if backend == "auto":
        backend = "flex" if device.type == "cuda" and not config.model.keep_dropout else "sdpa"
    scorer = Scorer(
        model,
        device,
        dtype,
        backend=backend,
        fused_head=kernels.fused_head,
        temperature=config.rl_method.scoring_temperature,
        balances_experts=config.model.router_aux_loss_coef > 0,
    )
    return scorer.train(trained)


def _reference(job: Job, strategy: Strategy, planner: Planner) -> Reference:
    config, cache = job.config, None
    if config.rl_method.row_kind != "prompts":
        identity = job.world.gather(
            reference_identity(config, job.start, job.hooks.identity()) if job.world.is_first else ""
        )[0]
        cache = ReferenceCache(config.cache_path, identity)

    def load_copy() -> nn.Module:
        copy = make_scorer(job, strategy, load_model(job, strategy, trained=False), trained=False)
        copy.backend = strategy.scorer.backend  # the probe may have moved it
        copy.context_parallel = strategy.scorer.context_parallel
        return strategy.place_frozen(copy)

    return Reference(strategy, planner, cache, load_copy if config.adapter.name == "none" else None)
