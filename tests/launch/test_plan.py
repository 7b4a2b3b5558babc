"""What `plan` prints, and in which order."""

import re

import pytest

from runner.check.duration import training_flops, training_rate
from runner.check.resolve import resolve
from runner.config.composition.compose import compose
from tests.support.commands import command


def test_the_answer_comes_first_and_the_whole_config_on_request(tiny, capsys):
    overrides = tiny.overrides("rl_method.beta=0.3")
    out = command(capsys, "plan", *overrides)[1]
    assert [line.split()[0] for line in out.splitlines()[:4]] == ["The", "Peak", "Steps:", "Time:"]
    assert re.search(r"Time: roughly \d+ s of training. This is an estimate.", out)
    assert "rl_method.beta: 0.3" in out and "max_grad_norm" not in out and len(out.splitlines()) < 45
    assert "max_grad_norm: 1.0" in command(capsys, "plan", "--all", *overrides)[1]


def test_the_time_is_that_of_six_flops_for_each_parameter_and_token():
    checked = resolve(
        compose(["model=llama3.1-8b", "rl_method=sft", "adapter=none", "hardware=8xa100", "hardware.strategy=fsdp"]),
        launching=False,
    )
    by_hand = 1e9 * 6 * (6.98e9 + 0.26e9) / (8 * 312e12 * 0.35)  # the layers, and the head on half of the tokens
    flops = training_flops(checked.config, checked.memory.shape, 1e9, 1)
    assert flops / training_rate(checked.config.hardware) == pytest.approx(by_hand, rel=0.01)
