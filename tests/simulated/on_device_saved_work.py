"""KTO's pass without gradients, and the other work that a step leaves out, on the simulated device."""

import pytest
import torch

from runner.scoring import forest_passes
from runner.scoring.layout import MIN_DETACHED_VALUES
from scripts.gpu.check import Setting
from scripts.gpu.saved_work import checks
from tests.simulated.on_device import assert_few_waits


def test_the_checks_for_a_gpu_pass(tmp_path):
    for check in checks(Setting(torch.device("cuda", 0), torch.bfloat16, True, tmp_path)):
        passed, figures = check.run()
        assert passed, (check.name, figures)


@pytest.mark.parametrize("has_enough_tokens", [False, True])
def test_kto_makes_a_second_pass_only_for_enough_tokens_and_never_waits_for_it(tiny, monkeypatch, has_enough_tokens):
    splits, score_split = [], forest_passes.score_split

    def noting(scorer, split):
        splits.append(split)
        return score_split(scorer, split)

    monkeypatch.setattr(forest_passes, "score_split", noting)
    if has_enough_tokens:
        monkeypatch.setitem(MIN_DETACHED_VALUES, "cuda", 1)
    assert_few_waits(tiny, "rl_method=kto")
    assert bool(splits) == has_enough_tokens
