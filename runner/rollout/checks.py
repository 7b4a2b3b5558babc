"""Refuses, before any model loads, an online run whose rewards, tools or teacher cannot work."""

from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.core.errors import Refusal, RunFailed
from runner.data.base import PreparedData
from runner.data.tokenizer import load_tokenizer, stop_token_ids
from runner.methods.distill import Distill
from runner.methods.online import OnlineMethod
from runner.rollout.rewards import RewardRegistry


def check_online(config: RunConfig, data: PreparedData) -> None:
    method, groups = config.rl_method, next(data.batches())
    assert isinstance(method, OnlineMethod)
    columns = groups[0].extras | ({"environments": None} if method.environment else {})
    RewardRegistry(Plugins(config.plugins)).check(method.rewards, columns)
    if isinstance(method, Distill):
        from runner.scoring.teacher import check_teacher

        check_teacher(config, load_tokenizer(config.model))
    if method.has_tools:
        from runner.rollout.player import Player

        tokenizer = load_tokenizer(config.model)
        player = Player(method, tokenizer, config.data, stop_token_ids(tokenizer), [])
        if method.learns_from_rewards and not method.rewards and not player.toolbox.has_reward:
            raise Refusal(f"{method.environment} has no get_reward, and rl_method.rewards is empty. Give one of them.")
        try:
            player.check(groups[0], data.longest_sequence)
        except RunFailed as error:
            raise Refusal(str(error)) from None
