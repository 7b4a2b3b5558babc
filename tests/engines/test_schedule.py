"""The warmup-stable-decay schedule, against that of transformers."""

import pytest
import torch
from transformers import get_wsd_schedule

from runner.check.resolve import resolve
from tests.support.tiny import column


@pytest.mark.parametrize("engine", ["packed", "trl"])
@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        ("train.schedule=warmup_stable_decay", {"num_warmup_steps": 0, "num_decay_steps": 2}),
        (
            "train.schedule=wsd train.warmup=0.2 train.decay=4 train.min_lr_ratio=0.25",
            {"num_warmup_steps": 2, "num_decay_steps": 4, "min_lr_ratio": 0.25},
        ),
    ],
    ids=["defaults", "floor"],
)
def test_every_step_has_the_rate_of_transformers(tiny, engine, settings, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.003)
    schedule = get_wsd_schedule(optimizer, num_training_steps=9, **theirs)
    expected = []
    for _ in range(9):
        expected += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    run = tiny.train("rl_method=sft", f"engine={engine}", "train.lr=0.003", "train.max_steps=9", *settings.split())
    assert column(run, "lr") == expected


def test_a_warm_up_and_a_decay_that_overlap_get_a_warning(tiny):
    def warnings(decay):
        config = tiny.config("train.schedule=wsd", "train.max_steps=9", "train.warmup=4", f"train.decay={decay}")
        return " ".join(resolve(config, launching=True).warnings)

    assert "4 + 6 steps, and the run has 9" in warnings(6)
    assert "train.decay" not in warnings(5)
