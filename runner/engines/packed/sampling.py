"""Chooses the generator that samples from the policy."""

from runner.engines.job import Job
from runner.engines.packed.remote_sampling import vllm_generator
from runner.engines.packed.strategies.base import Strategy
from runner.engines.packed.strategies.fsdp import FsdpStrategy
from runner.rollout.generator import Generator
from runner.rollout.native.check import verified_generator
from runner.rollout.native.generator import NativeGenerator


def policy_generator(job: Job, strategy: Strategy, pack_tokens: int) -> Generator:
    if job.config.rollout.backend == "vllm":
        return vllm_generator(job, strategy)
    return native_generator(job, strategy, pack_tokens)


def native_generator(job: Job, strategy: Strategy, pack_tokens: int) -> Generator:
    config = job.config
    # ZeRO-2 keeps step only in the backward pass.
    gather = job.world.gather if isinstance(strategy, FsdpStrategy) or strategy.per_module_weights else None
    memory_gib = config.hardware.memory_gib
    return verified_generator(
        NativeGenerator(strategy.scorer, pack_tokens, gather, config.rollout.cache_gib, memory_gib)
    )
