"""The launches of a training step: pinned for each layer, and held to what `plan` assumes."""

import pytest
import torch

from runner.check.resolve import resolve
from runner.check.step_time import step_time
from scripts.gpu import host_time
from scripts.gpu.check import Setting
from tests.simulated.step_counts import count_step, step_overrides


def planned_launches(tiny, settings, layers):
    resolution = resolve(tiny.config(*step_overrides(tiny, layers), *settings.split()), launching=False)
    return step_time(resolution.config, resolution.memory.shape, resolution.data).launches


@pytest.mark.parametrize(
    ("settings", "per_layer"),
    [
        ("rl_method=kto adapter=qlora", 142),
        ("rl_method=sft", 102),
        ("rl_method=dpo", 121),
        ("rl_method=sft adapter=qlora adapter.double_quant=true train.gradient_checkpointing=true", 208),
        ("rl_method=sft adapter=none", 83),
    ],
)
def test_a_layers_launches_are_pinned_and_plan_assumes_as_many(tiny, settings, per_layer):
    two, three = (count_step(tiny, *settings.split(), layers=layers).launches.total() for layers in (2, 3))
    assert three - two == pytest.approx(per_layer, abs=1)  # the optimizer takes one more launch every few layers
    assert planned_launches(tiny, settings, 2) == pytest.approx(two, rel=0.1)
    assert planned_launches(tiny, settings, 32) == pytest.approx(two + 30 * (three - two), rel=0.05)


def test_the_gpu_checks_at_small_sizes(tmp_path):
    setting = Setting(device=torch.device("cuda"), dtype=torch.bfloat16, is_small=True, scratch=tmp_path)
    outcomes = [check(setting) for check in (host_time.check_host_time, host_time.check_continued_adapter)]
    assert all(passed for passed, _ in outcomes) and outcomes[0][1]["seconds_per_launch"] > 0, outcomes
