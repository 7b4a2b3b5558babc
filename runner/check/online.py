"""Refuses, before any model loads, an online run whose rewards, tools or teacher cannot work."""

from collections.abc import Iterator
from itertools import chain, islice

from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.core.errors import Refusal, RunFailed
from runner.core.group import Group
from runner.data.base import PreparedData
from runner.data.prepare import held_out
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.rendering.thoughts import may_think
from runner.rendering.tokenizer import load_tokenizer, stop_token_ids
from runner.rewards.registry import RewardRegistry
from runner.specs.from_config import policy_spec, tokenizer_spec

CHECKED_STREAM_ROWS = 1000


def check_rewards(config: RunConfig, data: PreparedData) -> None:
    """Refuse a reward that cannot be found, cannot read the data, or cannot see a whole answer."""
    method = config.rl_method
    assert isinstance(method, OnlineMethod)
    if not method.rewards:
        return
    given = {"environments": None} if method.environment else {}
    scorers = RewardRegistry(Plugins(config.plugins)).check(
        method.rewards,
        (group.extras | given for group in _rows_to_check(config, data)),
        "rl_method.rewards",
        trust_remote_code=config.model.trust_remote_code,
        legacy=method.legacy_rewards,
    )
    for scorer in [] if method.legacy_rewards else scorers:
        limit = scorer.context.tokens
        # A reward model is not shown the thought, so the answer of a model that thinks may well fit.
        if (
            limit
            and method.max_completion_length >= limit
            and not may_think(load_tokenizer(tokenizer_spec(config.model)).chat_template)
        ):
            raise Refusal(
                f"The reward model {scorer.path} reads {limit} tokens, and an answer may have "
                f"{method.max_completion_length}, so part of it would go unjudged. "
                f"Set rl_method.max_completion_length={max(limit // 2, 1)}, or name a model with a longer context."
            )


def check_race_rewards(config: RunConfig) -> None:
    """Refuse `race.rewards` that cannot read the held-out rows, before any job trains to be ranked by them."""
    if not config.race.rewards or not config.data.evaluates or config.rl_method.scalar_head:
        return
    rows = [group.extras for group in held_out(config, load_tokenizer(tokenizer_spec(config.model))) if group.prompt]
    if rows:
        registry = RewardRegistry(Plugins(config.plugins))
        registry.check(config.race.rewards, rows, "race.rewards", trust_remote_code=config.model.trust_remote_code)


def _rows_to_check(config: RunConfig, data: PreparedData) -> Iterator[Group]:
    """Return every row, or of a stream the held-out rows and those of its first steps."""
    if not config.data.streaming:
        return data.rows()
    return chain(data.eval, islice(chain.from_iterable(data.batches()), CHECKED_STREAM_ROWS))


def check_online(config: RunConfig, data: PreparedData) -> None:
    """Refuse a teacher or tools that cannot work."""
    method, groups = config.rl_method, next(data.batches())
    assert isinstance(method, OnlineMethod)
    if isinstance(method, Distill):
        from runner.scoring.teacher import check_teacher

        tokenizer = load_tokenizer(tokenizer_spec(config.model))
        check_teacher(method, policy_spec(config), tokenizer, on_trl=config.engine.name == "trl")
    if method.has_tools:
        from runner.engines.collector import RolloutCollector

        tokenizer = load_tokenizer(tokenizer_spec(config.model))
        collector = RolloutCollector(method, tokenizer, config.data, stop_token_ids(tokenizer), [])
        if method.learns_from_rewards and not method.rewards and not collector.toolbox.has_reward:
            raise Refusal(f"{method.environment} has no get_reward, and rl_method.rewards is empty. Give one of them.")
        try:
            collector.check(groups[0], data.longest_sequence)
        except RunFailed as error:
            raise Refusal(str(error)) from None
