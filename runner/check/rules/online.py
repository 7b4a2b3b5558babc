"""Rules on the methods that sample."""

from collections.abc import Callable, Iterator
from functools import wraps

from runner.check.rules.base import rule
from runner.check.rules.values import without_effect
from runner.config.rule import Check, Facts, Problem
from runner.config.schema import RunConfig
from runner.config.storage import changed_keys
from runner.methods.distill import Distill
from runner.methods.grpo import CORRECTION_KEYS, GDPO, GRPO, SAPO_KEYS
from runner.methods.online import OnlineMethod


def if_online(check: Callable[[RunConfig, OnlineMethod], Iterator[Problem]]) -> Check:
    """Decorate a check so that it runs only for an online method, and gets that method in place of the facts."""

    @wraps(check)
    def guarded(config: RunConfig, facts: Facts) -> Iterator[Problem]:
        """Yield the check's problems, if the method samples."""
        if isinstance(config.rl_method, OnlineMethod):
            yield from check(config, config.rl_method)

    return guarded


@rule("group-too-small")
@if_online
def group_too_small(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """`rl_method.num_generations` is below 2, or for distillation below 1."""
    if method.num_generations < 1 and not method.learns_from_rewards:
        yield Problem("Each prompt needs a completion.", "rl_method.num_generations=1")
    elif method.num_generations < 2 and method.learns_from_rewards:
        yield Problem(
            "A completion is judged against the others of its group, so a group needs at least 2.",
            "rl_method.num_generations=8",
        )


@rule("no-reward")
@if_online
def no_reward(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """An online method has no reward, or only rewards of weight 0."""
    if method.environment or not method.learns_from_rewards:  # an environment may have a reward of its own
        return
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
    """GDPO is set to sum rewards before normalising them, or `scale_rewards` is set although each reward is
    normalised before the sum.
    """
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
        given = "a prompt"
        if config.data.max_prompt_length:
            given = f"data.max_prompt_length={prompt}"
        yield Problem(
            f"rl_method.max_completion_length={method.max_completion_length} and {given} do not fit in "
            f"data.max_length={config.data.max_length}.",
            f"data.max_length={method.max_completion_length + (config.data.max_prompt_length or 512)}, or a smaller "
            "rl_method.max_completion_length",
        )


@rule("precompute-samples")
@if_online
def precompute_samples(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """`precompute_reference` is set for a method that samples its completions during training."""
    if config.precompute_reference and method.uses_reference:
        yield Problem(
            "Completions that are yet to be sampled cannot be scored in advance.", "precompute_reference=false"
        )


@rule("clip-without-reuse", warns=True)
@if_online
def clip_without_reuse(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """A clipping bound is set with one update per rollout. The probability ratio is then always 1."""
    if method.num_iterations == 1 and method.learns_from_rewards and not _has_loss(method, "cispo", "sapo"):
        why = "with one update per rollout"
        yield from without_effect("rl_method.", method, ["epsilon", "epsilon_high"], why, "rl_method.num_iterations=2")


def _has_loss(method: OnlineMethod, *names: str) -> bool:
    """True if the method is GRPO with one of these loss types."""
    return isinstance(method, GRPO) and method.loss_type in names


@rule("cispo-cap", warns=True)
@if_online
def cispo_cap(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """CISPO's cap on the probability ratio is 1 or less, or `epsilon` is set, which CISPO does not use."""
    if not isinstance(method, GRPO) or method.loss_type != "cispo":
        return
    if method.ratio_cap <= 1:
        yield Problem(
            f"CISPO caps the ratio at {method.ratio_cap:g}, so nearly every token gets that weight.",
            "rl_method.cispo_cap=5 rl_method.epsilon_high=null",
        )
    elif changed_keys(method, "epsilon") and method.epsilon != method.ratio_cap:
        yield Problem(f"CISPO does not use rl_method.epsilon. Its cap is {method.ratio_cap:g}.", "remove it")


@rule("online-no-effect")
@if_online
def online_no_effect(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """An online method's key is set that this run would ignore, such as `rl_method.max_turns` without tools."""

    def unused(keys: list[str], why: str, way_out: str) -> Iterator[Problem]:
        """Yield a problem for each of these keys of the method that is set."""
        return without_effect("rl_method.", method, keys, why, way_out)

    if not method.has_tools:
        yield from unused(["max_turns", "tool_timeout"], "without tools", "rl_method.tools=[FILE.py:FUNCTION]")
    if isinstance(method, Distill):
        keys = ["epsilon", "epsilon_high", "num_iterations", "mask_truncated_completions"]
        yield from unused(keys, "in distillation", "rl_method=grpo")
    if not isinstance(method, GRPO):
        return
    why = f"with rl_method.loss_type={method.loss_type}"
    if method.loss_type == "sapo":
        yield from unused(["epsilon", "epsilon_high"], why, "rl_method.loss_type=dapo")
    else:
        yield from unused(SAPO_KEYS, why, "rl_method.loss_type=sapo")
    if method.loss_type != "cispo":
        yield from unused(["cispo_cap"], why, "rl_method.loss_type=cispo")
    elif method.epsilon_high:
        yield from unused(["epsilon"], why, "rl_method.loss_type=dapo")
        yield from unused(["cispo_cap"], "beside epsilon_high, TRL's name for it", "rl_method.epsilon_high=null")
    chosen = method.changed_correction_keys()
    if config.rollout.backend != "vllm" and config.engine.vllm.mode == "none":
        yield from unused(chosen, "when the policy samples by itself", "rollout.backend=vllm")
    elif not method.vllm_importance_sampling_correction:
        yield from unused(chosen[1:], "without the correction", f"rl_method.{CORRECTION_KEYS[0]}=true")


@rule("ahead-uncorrected")
@if_online
def ahead_uncorrected(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """`rollout.ahead` is set, and the loss does not correct for samples that come from an older policy."""
    is_corrected = isinstance(method, GRPO) and method.vllm_importance_sampling_correction
    if config.rollout.ahead and method.learns_from_rewards and not is_corrected:
        yield Problem(
            "Samples made ahead come from the policy before the last update, and this loss does not correct for that.",
            f"rollout.ahead=false, or rl_method=grpo with rl_method.{CORRECTION_KEYS[0]}=true",
        )


@rule("teacher")
@if_online
def teacher(config: RunConfig, method: OnlineMethod) -> Iterator[Problem]:
    """Distillation has no teacher model, or the parallel strategy would split the teacher's weights or its rows."""
    if not isinstance(method, Distill):
        return
    hardware = config.hardware
    if not method.teacher:
        yield Problem("Distillation needs a teacher.", "rl_method.teacher=HUB_ID, a model's folder or a run's")
    if hardware.strategy == "zero3" or (hardware.strategy == "fsdp" and config.engine.name == "trl"):
        yield Problem(
            f"Each process holds the whole teacher, which hardware.strategy={hardware.strategy} does not allow here.",
            "engine=packed hardware.strategy=fsdp, or hardware.strategy=zero2",
        )
    if hardware.context_parallel > 1:
        yield Problem("The teacher reads whole rows.", "hardware.context_parallel=1")
