"""Rules on the tokens that a run names."""

from collections.abc import Iterator

from runner.check.rules.base import Fact, rule
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig


@rule("tokens-of-a-reward-model")
def tokens_of_a_reward_model(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A reward model is given stop tokens, or a padding token although its base's config names one."""
    if config.rl_method.scalar_head and config.model.stop_tokens:
        yield Problem("A reward model writes no text, so it has no stops.", "model.stop_tokens=[]", "model.stop_tokens")


@rule("tokens-of-a-reward-model", needs=Fact.MODEL)
def pad_token_of_a_reward_model(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A reward model is given a padding token, and its base's config names one."""
    if not config.rl_method.scalar_head:
        return
    if config.model.pad_token is not None and (facts.model or {}).get("pad_token_id") is not None:
        yield Problem(
            "A reward model finds the end of a text by the padding token in its base's config.",
            "model.pad_token=null",
            "model.pad_token",
        )
