"""A run that an earlier release started keeps its rewards, and never changes to others unannounced."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

import runner
from runner.check import online
from runner.config.plugins import Plugins
from runner.engines.job import Job
from runner.engines.parallel.world import World
from runner.rewards.builtin import length
from runner.rewards.registry import RewardRegistry
from runner.specs.rollout import RewardSpec


@dataclass
class OneReward(runner.Plugin):
    name: str = "own_math"

    def rewards(self):
        return {self.name: length}


@pytest.mark.parametrize(
    ("entry", "completion", "cell", "paid"),
    [
        ("exact_match", "<think>Hm.</think>9", "9", [1, 0]),
        ("exact_match", "9", r"So \boxed{9}", [1, 0]),
        ("exact_match", "['a', 'b']", ["a", "b"], [0, 1]),
        ("final_number", "<think>It is 9", "9", [0, 1]),
        ("final_number", "3", "2 or 3", [0, 1]),
    ],
)
def test_verbatim_rewards_read_the_thought_and_the_printed_cell(entry, completion, cell, paid):
    found = []
    for verbatim in (False, True):
        (reward,) = (
            RewardRegistry().load(RewardSpec(entries=(entry,), verbatim=verbatim), torch.device("cpu")).functions
        )
        found += reward(completions=[completion], answer=[cell])
    assert found == paid


@pytest.mark.parametrize("name", ["math", "judge", "regex"])
def test_a_plugin_cannot_take_a_built_in_rewards_name(name):
    with pytest.raises(runner.Refusal, match=f"adds a reward {name}, and that name is taken. Rename it"):
        RewardRegistry(Plugins([OneReward(name)]))


def test_a_run_that_samples_nothing_ignores_a_plugins_rewards():
    run = SimpleNamespace(method=runner.DPO(), rewards=RewardSpec(entries=()))
    job = SimpleNamespace(run=run, plugins=Plugins([OneReward("math")]), world=World(torch.device("cpu")))
    assert Job.load_rewards(job).functions == ()


def test_a_stored_run_is_told_that_a_name_now_means_the_built_in_reward(tmp_path, monkeypatch, caplog):
    (tmp_path / "judge.yaml").write_text("{url: 'http://127.0.0.1/v1', model: m, rubric: r}")
    spec = RewardSpec(entries=(f"judge:{tmp_path / 'judge.yaml'}",), verbatim=True)
    monkeypatch.setattr(online, "reward_spec", lambda config: spec)
    config, data = runner.RunConfig(rl_method=runner.GRPO()), SimpleNamespace(rows=list)
    online.check_rewards(config, data)
    assert not caplog.text
    online.check_rewards(replace(config, plugins=[OneReward()]), data)
    assert "is the built-in one" in caplog.text
