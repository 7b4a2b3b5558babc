"""Runs one config on both engines and compares them."""

import json
from pathlib import Path

import pytest

from runner.rollout.sampler import Sampler
from tests.support.tiny import column
from tests.trl_engine.custom import scripted

CUSTOM = Path(__file__).with_name("custom.py")
WATCHED = f"plugins=['{CUSTOM}:Watcher']"
FIVE_STEPS = ("train.max_steps=5", "train.batch_size=5")  # 24 rows, so the fifth step is short
ONLINE = (
    f"rl_method.rewards=['{CUSTOM}:early_words','{CUSTOM}:sometimes']",
    "rl_method.reward_weights=[1,0.2]",
    "rl_method.num_generations=3",
    "rl_method.max_completion_length=6",
)


def on_both(tiny, *overrides, trl=()):
    return tiny.train(*FIVE_STEPS, *overrides), tiny.train(*FIVE_STEPS, *overrides, "engine=trl", *trl)


def replaying(method):
    return f"engine.trainer_cls='{CUSTOM}:Replaying{'RLOO' if method == 'rloo' else 'GRPO'}'"


def replay_on_packed_engine(monkeypatch):
    def sample(self, prompts, seeds, group_size):
        return [[scripted(ids, index, self.max_new_tokens) for index in range(group_size)] for ids in prompts]

    monkeypatch.setattr(Sampler, "sample", sample)


def seen(folder):
    return [json.loads(line) for line in (folder.path / "seen.jsonl").read_text().splitlines()]


def shared_metrics(first, second):
    keys = [{key for line in folder.read_metrics() for key in line} for folder in (first, second)]
    return sorted(keys[0] & keys[1] - {"seconds", "tokens"})


def assert_same(first, second, keys=("rows", "lr", "loss", "grad_norm"), rel=1e-3):
    for key in keys:
        assert column(first, key), key
        assert column(second, key) == pytest.approx(column(first, key), rel=rel, abs=1e-6), key
