"""What `plan` prints, and in which order."""

import re

import pytest

from runner.check.duration import training_flops, training_rate
from runner.check.resolve import resolve
from runner.config.composition.compose import compose
from runner.runs.folder import RunFolder
from runner.runs.memory_limits import MemoryLimits, OutOfMemoryRecord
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


def token_figures(output):
    return re.findall(r"([\d,]+) tokens (?:in one forward pass|a pass)", output)


def test_a_pack_is_no_larger_than_a_step_where_memory_is_what_limits_it(capsys):
    out = command(capsys, "plan", "model=llama3.1-8b", "rl_method=kto", "hardware=8xa100")[1]
    # Each of 8 GPUs gets 2 of 16 rows, and KTO adds a second sequence to each row of 2,048 tokens.
    assert token_figures(out) == ["8,192"] and "train.pack_tokens: 8192" in out
    assert "The activations are those of" not in out


def test_kto_s_held_activations_are_counted_in_packs(capsys):
    sizes = ["train.pack_tokens=4096", "train.held_tokens=10240"]
    out = command(capsys, "plan", "model=llama3.1-8b", "rl_method=kto", "hardware=1xa100", *sizes)[1]
    assert token_figures(out) == ["4,096"] and "those of 2.5 packs" in out


def test_the_plan_and_the_log_give_the_same_pack_size_also_after_a_lack_of_memory(tiny, tmp_path, capsys):
    overrides = tiny.overrides("train.max_steps=2", "train.batch_size=2", f"output_dir={tmp_path}")
    out = command(capsys, "plan", *overrides)[1]
    assert re.search(r"fullest pack, which is \d+% full", out)
    assert token_figures(command(capsys, *overrides, "train.pause_at=1")[1]) == token_figures(out) == ["1,024"]

    OutOfMemoryRecord(MemoryLimits(pack_tokens=300)).write(RunFolder(tmp_path))
    planned = token_figures(command(capsys, "plan", *overrides)[1])
    assert token_figures(command(capsys, *overrides)[1]) == planned == ["300"]
