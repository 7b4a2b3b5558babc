"""The optimizer's and the schedule's settings, against torch's own optimizers and against the TRL engine."""

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

from runner.core.errors import RunFailed
from tests.engines.trl.support import FIVE_STEPS, assert_same, on_both
from tests.launch.support import assert_same_run, stopped_at
from tests.support.harness import Opened
from tests.support.tiny import column, final_weights

WIDE = {"hidden_size": 64}  # torchao leaves the state of a weight below 4,096 values unquantized


@pytest.fixture(autouse=True)
def uncompiled():
    """torchao compiles its update for each shape, which takes a minute on a CPU."""
    with torch.compiler.set_stance("force_eager"):
        yield


def is_matrix(name, parameter):
    return parameter.ndim == 2 and ".layers." in name


def torchao_4bit(named):
    from torchao.optim import AdamW4bit

    return [AdamW4bit(named.values(), lr=0.003, weight_decay=0)]


def lora_plus(named):
    groups = [{"params": [p], "lr": 0.003 * (8 if "lora_B" in name else 1)} for name, p in named.items()]
    return [torch.optim.AdamW(groups, weight_decay=0)]


def muon(named):
    matrices, others = ([p for name, p in named.items() if is_matrix(name, p) == side] for side in (True, False))
    return [
        torch.optim.Muon(matrices, lr=0.003, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=0.003, weight_decay=0),
    ]


@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        (
            "train.betas=[0.5,0.7] train.eps=1e-3",
            lambda named: [torch.optim.AdamW(named.values(), lr=0.003, betas=(0.5, 0.7), eps=1e-3, weight_decay=0)],
        ),
        ("train.lora_plus_ratio=8", lora_plus),
        ("train.optimizer=muon adapter=none", muon),
        ("train.optimizer=adamw_4bit adapter=none", torchao_4bit),
    ],
    ids=["betas", "lora_plus", "muon", "adamw_4bit"],
)
def test_updates_equal_those_of_the_librarys_own_optimizer(tiny, settings, theirs):
    opened = Opened(tiny, f"model.path={tiny.model(**WIDE)}", "rl_method=sft", *settings.split())
    copies, defaults = ({n: p.detach().clone().requires_grad_() for n, p in opened.parameters.items()} for _ in "ab")
    others = [*theirs(copies), torch.optim.AdamW(defaults.values(), lr=0.003, weight_decay=0)]
    for _ in range(3):
        for name, gradient in opened.step()[1].items():
            copies[name].grad, defaults[name].grad = gradient, gradient.clone()
        opened.engine.strategy.update(0.003)
        for optimizer in others:
            optimizer.step()
    torch.testing.assert_close(dict(opened.parameters), copies, rtol=0, atol=1e-6)
    assert max((defaults[name] - copy).abs().max() for name, copy in copies.items()) > 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        "train.betas=[0.5,0.7] train.eps=1e-3 train.lora_plus_ratio=4 train.min_lr_ratio=0.3 train.warmup=1",
        "train.optimizer=muon rl_method=sft adapter=none train.schedule=linear train.min_lr_ratio=0.5",
        "train.optimizer=adamw_4bit rl_method=sft adapter=none",
    ],
)
def test_both_engines_take_the_same_steps(tiny, settings):
    assert_same(*on_both(tiny, f"model.path={tiny.model(**WIDE)}", *settings.split()))


def test_the_floor_of_the_learning_rate_is_that_of_transformers(tiny):
    def rates(schedule, **options):
        made = schedule(torch.optim.SGD([torch.zeros(1)], lr=0.003), 2, 5, **options)
        return [0.003 * made.lr_lambdas[0](done) for done in range(5)]

    floored = column(tiny.train(*FIVE_STEPS, "train.warmup=2", "train.min_lr_ratio=0.4"), "lr")
    assert floored == pytest.approx(rates(get_cosine_with_min_lr_schedule_with_warmup, min_lr_rate=0.4))
    assert floored != pytest.approx(rates(get_cosine_schedule_with_warmup))


@pytest.mark.parametrize("optimizer", ["muon", "adamw_4bit"])
def test_a_resume_is_exact(tiny, optimizer):
    settings = [f"model.path={tiny.model(**WIDE)}", "rl_method=sft", "adapter=none", f"train.optimizer={optimizer}"]
    _, repeat = stopped_at(tiny, 2, *settings, "train.max_steps=4")
    assert_same_run(repeat(), tiny.train(*settings, "train.max_steps=4"))


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_a_loss_that_stays_above_the_limit_stops_the_run(tiny, engine):
    settings = ["rl_method=sft", f"engine={engine}", "train.max_steps=3", "train.max_loss_patience=2"]
    with pytest.raises(RunFailed, match=r"above train.max_loss=1.0 in the 2 steps up to step 2"):
        tiny.train(*settings, "train.max_loss=1")
    assert final_weights(tiny.train(*settings, "train.max_loss=20"))
