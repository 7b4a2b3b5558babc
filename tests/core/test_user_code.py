"""A reward's file is loaded, and its edits are seen, whatever the case of its suffix."""

import pytest

from runner.core.user_code import code_digests
from runner.rewards.registry import RewardRegistry
from runner.specs.rollout import RewardSpec


@pytest.mark.parametrize("name", ["reward.py", "REWARD.PY"])
def test_a_file_is_a_reward_and_an_edit_changes_its_mark(tmp_path, name):
    file = tmp_path / name
    file.write_text("def paid(completions, **_):\n    return [1.0] * len(completions)\n")
    RewardRegistry().check(RewardSpec(entries=(f"{file}:paid",)), [{"prompt": "a"}], "rl_method.rewards")
    before = code_digests(f"{file}:paid")
    file.write_text(file.read_text().replace("1.0", "0.5"))
    assert list(before) == [str(file.resolve())] and code_digests(f"{file}:paid") != before
