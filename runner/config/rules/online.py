"""Rules on the methods that sample."""

from collections.abc import Callable, Iterator
from functools import wraps

from runner.config.rules.base import Check, Facts, Problem, rule
from runner.config.rules.values import without_effect
from runner.config.schema import RunConfig
from runner.methods.grpo import GDPO, GRPO
from runner.methods.online import OnlineMethod


def if_online(check: Callable[[RunConfig, OnlineMethod], Iterator[Problem]]) -> Check:
    @wraps(check)
    def guarded(config: RunConfig, facts: Facts) -> Iterator[Problem]:
        if isinstance(config.rl_method, OnlineMethod):
            yield from check(config, config.rl_method)

    return guarded


@rule("group-too-small")
@if_online
def group_too_small(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """`rl_method.num_generations` is below 2."""
    if method.num_generations < 2:
        yield Problem(
            "A completion is judged against the others of its group, so a group needs at least 2.",
            "rl_method.num_generations=8",
        )


@rule("no-reward")
@if_online
def no_reward(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """An online method has no reward, or only rewards of weight 0."""
    if not method.rewards:
        yield Problem(
            f"rl_method={method.name} learns from rewards, and none is given.",
            "rl_method.rewards=[final_number], or exact_match, regex:PATTERN, length:TOKENS, FILE.py:FUNCTION or a "
            "reward run's folder",
        )
    elif method.reward_weights and not any(method.reward_weights):
        yield Problem("Every reward has weight 0.", "rl_method.reward_weights=null")


@rule("reward-weights")
@if_online
def reward_weights(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """`rl_method.reward_weights` does not have one weight for each reward."""
    if method.reward_weights is not None and len(method.reward_weights) != len(method.rewards):
        yield Problem(
            f"There are {len(method.reward_weights)} weights for {len(method.rewards)} rewards.",
            f"rl_method.reward_weights=[{','.join('1' * len(method.rewards))}]",
        )


@rule("gdpo-aggregation")
@if_online
def gdpo_aggregation(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """GDPO is told to sum before it normalises, or `scale_rewards` is set where each reward is normalised first."""
    if isinstance(method, GDPO) and method.multi_objective_aggregation == "sum_then_normalize":
        yield Problem(
            "GDPO is defined by normalising each reward before the sum.",
            "rl_method.multi_objective_aggregation=normalize_then_sum or rl_method=grpo",
        )
    elif isinstance(method, GRPO) and method.normalises_first:
        why = "when each reward is normalised before the sum"
        yield from without_effect("rl_method.", method, ["scale_rewards"], why, "rl_method=grpo")


@rule("completion-too-long")
@if_online
def completion_too_long(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """`rl_method.max_completion_length` and the prompt together exceed `data.max_length`."""
    prompt = config.data.max_prompt_length or 1
    if prompt + method.max_completion_length > config.data.max_length:
        given = f"data.max_prompt_length={prompt}" if config.data.max_prompt_length else "a prompt"
        yield Problem(
            f"rl_method.max_completion_length={method.max_completion_length} and {given} do not fit in "
            f"data.max_length={config.data.max_length}.",
            f"data.max_length={method.max_completion_length + (config.data.max_prompt_length or 512)}, or a smaller "
            "rl_method.max_completion_length",
        )


@rule("precompute-samples")
@if_online
def precompute_samples(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """`precompute_reference` is set for a method whose completions do not exist in advance."""
    if config.precompute_reference and method.uses_reference:
        yield Problem(
            "Completions that are yet to be sampled cannot be scored in advance.", "precompute_reference=false"
        )


@rule("clip-without-reuse", warns=True)
@if_online
def clip_without_reuse(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """A clipping bound is set with one update per rollout, where the probability ratio is always 1."""
    if method.num_iterations == 1:
        why = "with one update per rollout"
        yield from without_effect("rl_method.", method, ["epsilon", "epsilon_high"], why, "rl_method.num_iterations=2")
