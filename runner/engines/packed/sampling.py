"""Chooses the generator that samples from the policy."""

from runner.engines.job import Job
from runner.engines.packed.remote_sampling import vllm_generator
from runner.engines.packed.strategies.base import Strategy
from runner.engines.packed.strategies.fsdp import FsdpStrategy
from runner.rollout.generator import Generator
from runner.rollout.native.fallback import verified_generator
from runner.rollout.native.generator import NativeGenerator


def policy_generator(job: Job, strategy: Strategy, pack_tokens: int) -> Generator:
    """Return the generator that the run's rollouts come from."""
    if job.run.rollout.vllm is not None:
        return vllm_generator(job, strategy, job.run.rollout.vllm)
    return native_generator(job, strategy, pack_tokens)


def native_generator(job: Job, strategy: Strategy, pack_tokens: int) -> Generator:
    """Return a generator that samples in the training processes."""
    # ZeRO-2 keeps step only in the backward pass.
    gather = None
    if isinstance(strategy, FsdpStrategy) or strategy.per_module_weights:
        gather = job.world.gather
    spec = job.run.rollout.native
    return verified_generator(NativeGenerator(strategy.scorer, pack_tokens, gather, spec.cache_gib, spec.memory_gib))
