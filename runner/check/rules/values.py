"""Rules on single values, and on keys that would have no effect."""

import math
import operator
from collections.abc import Iterator
from typing import Any

from runner.check.rules.base import rule
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.config.storage import changed_keys, walk
from runner.core.errors import did_you_mean
from runner.core.json_values import as_list
from runner.methods.online import OnlineMethod

COMPARISONS = {"above": operator.gt, "at least": operator.ge, "below": operator.lt, "at most": operator.le}


@rule("out-of-range")
def out_of_range(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A number, such as beta, rank, learning rate or label smoothing, is outside its range or not finite."""
    for key, field, value in walk(config):
        bounds = {word: bound for word, bound in field.metadata.get("bounds", {}).items() if bound is not None}
        for number in as_list(value):
            if not isinstance(number, int | float):
                continue
            if math.isfinite(number) and all(COMPARISONS[word](number, bound) for word, bound in bounds.items()):
                continue
            allowed = " and ".join(f"{word} {bound}" for word, bound in bounds.items()) or "finite"
            fix = f"set {key} within that range"
            if isinstance(field.default, int | float):
                fix = f"{key}={field.default}"
            yield Problem(f"{key} is {number}, and must be {allowed}.", fix)


@rule("unknown-choice")
def unknown_choice(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A key is set to a value that is not one of its choices."""
    for key, field, value in walk(config):
        choices = field.metadata.get("choices")
        for word in as_list(value):
            if choices and isinstance(word, str) and word not in choices:
                fix = f"set {key} to one of {', '.join(choices)}"
                if any(bound is not None for bound in field.metadata["bounds"].values()):
                    fix += ", or a number"
                yield Problem(f"{key} cannot be {word!r}.{did_you_mean(word, choices)}", fix)


@rule("warmup")
def warmup(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.warmup` or `train.decay` is neither a fraction below 1 nor a whole number of steps."""
    for key, value in (("train.warmup", config.train.warmup), ("train.decay", config.train.decay)):
        if 1 < value < math.inf and value != int(value):
            yield Problem(f"{key}={value} is neither a fraction nor a count of steps.", f"{key}={int(value)}")


def without_effect(prefix: str, section: Any, names: list[str], why: str, way_out: str) -> Iterator[Problem]:
    """Yield a problem for each of these keys of the section that is not at its default.

    `why` ends the sentence "KEY has no effect", and `way_out` is the override with which it would have one.
    """
    for name in changed_keys(section, *names):
        yield Problem(f"{prefix}{name} has no effect {why}.", f"remove it, or set {way_out}", prefix + name)


@rule("no-effect")
def no_effect(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A key is set that this run would ignore, such as `adapter.r` with `adapter=none`."""
    adapter = config.adapter
    method = config.rl_method
    with_adapter = f"with adapter={adapter.name}"
    if not adapter.is_lora:
        lora_keys = ["r", "alpha", "dropout", "targets"]
        yield from without_effect("adapter.", adapter, lora_keys, with_adapter, "adapter=lora")
    if not adapter.tunes_prompt:
        yield from without_effect("adapter.", adapter, ["virtual_tokens"], with_adapter, "adapter=prompt_tuning")
    if adapter.trains_base:
        used, unused = "lr_full", "lr_adapter"
    else:
        used, unused = "lr_adapter", "lr_full"
    yield from without_effect("rl_method.", method, [unused], with_adapter, "train.lr")
    if config.train.lr not in (None, getattr(method, used)):
        yield from without_effect("rl_method.", method, [used], "because train.lr is set", "train.lr=null")
    if not method.uses_reference:
        why = f"because rl_method={method.name} has no reference model here"
        yield from without_effect("", config, ["precompute_reference"], why, "rl_method=dpo")
    if config.init_from is None:
        way_out = "compat.unchecked_start=false"
        yield from without_effect("compat.", config.compat, ["unchecked_start"], "without init_from", way_out)
    if not isinstance(method, OnlineMethod):
        why = f"with rl_method={method.name}, which has no rewards"
        yield from without_effect("compat.", config.compat, ["verbatim_rewards"], why, "compat.verbatim_rewards=false")


@rule("batch-tokens")
def batch_tokens(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.batch_tokens` is set for a method that samples its own completions."""
    if config.train.batch_tokens and config.rl_method.row_kind == "prompts":
        yield Problem(
            f"rl_method={config.rl_method.name} samples its completions, so a step's tokens are not known beforehand.",
            "train.batch_size=N for N prompts a step",
        )


@rule("overruled", warns=True)
def overruled(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`train.epochs` is set together with `train.max_steps`, or a key that saves memory or time cannot apply."""
    train = config.train
    if train.max_steps is not None:
        yield from without_effect("train.", train, ["epochs"], "beside train.max_steps", "train.max_steps=null")
    if not train.gradient_checkpointing:
        way_out = "train.gradient_checkpointing=true"
        yield from without_effect("train.", train, ["use_reentrant"], "without checkpointing", way_out)
    if not config.chooses_recomputed_layers:
        why = "without the packed engine's checkpointing"
        way_out = "train.gradient_checkpointing=true engine=packed"
        yield from without_effect("train.", train, ["recomputed_layers"], why, way_out)
    if not config.holds_packs:
        why = "where no pack waits for KTO's KL"
        way_out = "rl_method=kto engine=packed hardware.strategy=ddp"
        yield from without_effect("train.", train, ["held_tokens"], why, way_out)
