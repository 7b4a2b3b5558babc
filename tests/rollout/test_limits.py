"""A reward that stalls, or a signal during a rollout, costs no finished step."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runner.core.errors import RunFailed, RunInterrupted
from runner.launch.run import run
from runner.methods.grpo import GRPO
from runner.rollout import limits
from runner.rollout.limits import RolloutFailed, call_with_timeout
from tests.support.tiny import column, folder_of

RUN = ("rl_method=grpo", "rl_method.num_generations=2", "rl_method.max_completion_length=4", "train.max_steps=3")


def sleeps():
    time.sleep(3600)


def backtracks():
    re.match("(a+)+$", "a" * 99 + "b")


def swallows():
    try:
        sleeps()
    except BaseException:
        return 0


@pytest.mark.parametrize("function", [sleeps, backtracks, swallows])
def test_code_that_never_returns_is_broken_off(function):
    with pytest.raises(RolloutFailed, match=r"The reward did not return within 0.1 s.*raise its.key"):
        call_with_timeout(0.1, function, "The reward", "its.key")


def test_the_limit_holds_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool, pytest.raises(RolloutFailed):
        pool.submit(call_with_timeout, 0.1, sleeps, "The reward", "its.key").result()


def test_a_reward_may_use_an_alarm_of_its_own():
    def with_alarm():
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
        return signal.alarm(0)

    assert call_with_timeout(5, with_alarm, "The reward", "its.key") == 0


def troubled(completion_ids, trainer_state):
    """Stalls once, after two steps, if the test has asked for that."""
    asked = Path(os.environ["TROUBLE"])
    if trainer_state.global_step == 2 and asked.exists():
        sends_signal = asked.read_text() == "signal"
        asked.unlink()
        if sends_signal:
            signal.raise_signal(signal.SIGTERM)
        sleeps()
    return [float(ids[0]) for ids in completion_ids]


@pytest.mark.parametrize(
    ("trouble", "more"),
    [
        ("signal", ""),
        ("stall", "train.eval_every=2 data.eval_fraction=0.2"),  # so it is the evaluation that stalls
        pytest.param("signal", "engine=trl", marks=pytest.mark.full),
        pytest.param("stall", "engine=trl", marks=pytest.mark.full),
    ],
)
def test_the_last_finished_step_is_saved_and_the_run_resumes(tiny, tmp_path, monkeypatch, trouble, more):
    monkeypatch.setattr(limits, "GRACE_SECONDS", 0.1)
    monkeypatch.setenv("TROUBLE", str(tmp_path / "trouble"))
    timeout = f"rl_method.reward_timeout={1 if trouble == 'stall' else 'null'}"
    settings = (*RUN, f"rl_method.rewards=[{__name__}.troubled]", timeout, *more.split())
    whole, config = tiny.train(*settings), tiny.config(*settings)
    (tmp_path / "trouble").write_text(trouble)
    with pytest.raises(RunInterrupted if trouble == "signal" else RunFailed, match="The reward troubled"):
        run(config)
    assert folder_of(config).checkpoint(2).is_dir()
    run(config)
    for key in ("grad_norm", "eval/reward"):
        assert column(folder_of(config), key) == pytest.approx(column(whole, key))


@pytest.mark.parametrize(
    ("keys", "held_out", "expected"),
    [
        ({}, 20, (20, 8)),
        ({}, 100, (100, 2)),
        ({}, 1000, (256, 1)),
        ({"num_generations_eval": 4}, 1000, (64, 4)),
        ({"max_eval_completions": None}, 1000, (1000, 8)),
    ],
)
def test_the_size_of_an_evaluation(keys, held_out, expected):
    assert GRPO(**keys).evaluation_size(held_out) == expected


def counted(completions, log_extra):
    counted.calls.append(len(completions))
    return [0.0] * len(completions)


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_an_evaluation_samples_no_more_than_its_bound(tiny, engine):
    counted.calls = []
    bounded = ("rl_method.max_eval_completions=5", "data.eval_fraction=0.5", "train.max_steps=1")
    tiny.train(*RUN, f"rl_method.rewards=[{__name__}.counted]", *bounded, f"engine={engine}")
    assert counted.calls == [5, 12, 5]
