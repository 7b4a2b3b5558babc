"""Episodes, the other losses and distillation do not depend on the pack size, the processes or the engine."""

import threading

import pytest

from examples.tools import stock
from runner.rollout.tool_episodes import ToolSampler
from runner.rollout.tools import Session
from tests.engines.trl.support import ONLINE, assert_same, shared_metrics
from tests.support.many import run_together
from tests.support.tiny import column

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def with_tool(tiny, tmp_path_factory):
    """The tool demo, after just enough SFT to write some calls."""
    folder = tmp_path_factory.mktemp("stock")
    stock.prepare(folder)
    data = f"data.path={folder / 'demonstrations.jsonl'}"
    keys = (f"model.path={folder / 'model'}", data, "train.max_steps=70", "train.batch_size=8", "train.lr=0.01")
    model = tiny.train("experiment=tool-demo-sft", "model.chat_template=chatml", "data.max_rows=200", *keys).final
    questions = (f"data.path={folder / 'questions.jsonl'}", "data.eval_path=null", "train.batch_size=3")
    tools = (f"rl_method.tools=['{stock.__file__}:count_parts']", "rl_method.rewards=[length:30]")
    return ("experiment=tool-demo", f"model.path={model}", *questions, *tools, "train.lr=1e-4")


def test_two_processes_with_small_packs_equal_one(tiny, with_tool):
    losses = ("rl_method=grpo", *ONLINE, "rl_method.num_iterations=2", "train.batch_size=3")
    distill = ("rl_method=distill", f"rl_method.teacher={tiny.model(seed=1)}", "rl_method.max_completion_length=6")
    distill += ("rl_method.beta=0.5", "data.eval_fraction=0.2", "train.batch_size=3", "adapter=none")
    runs = [
        (with_tool, "hardware.strategy=ddp"),
        (with_tool, "hardware.strategy=fsdp"),
        ((*losses, "rl_method.loss_type=cispo", "rl_method.epsilon_high=1.02"), "hardware.strategy=ddp"),
        (
            (*losses, "rl_method.loss_type=sapo", "rl_method.importance_sampling_level=sequence"),
            "hardware.strategy=ddp",
        ),
        # Few groups have signal, so a process may have nothing to compute.
        ((*losses[:1], *ONLINE[2:], "rl_method.rewards=['regex:^wa']"), "hardware.strategy=fsdp"),
        (distill, "hardware.strategy=ddp"),
        (distill, "hardware.strategy=fsdp"),
    ]
    split = run_together([tiny.config(*run, how, "hardware=2xcpu", "train.pack_tokens=70") for run, how in runs])
    alone = {run: tiny.train(*run) for run in dict(runs)}
    for (run, _), two in zip(runs, split, strict=True):
        assert max(column(two, "grad_norm")) > 0
        assert_same(alone[run], two, set(shared_metrics(alone[run], two)) - {"sampling_tokens"})
        assert two.samples_file.read_text() == alone[run].samples_file.read_text()


def test_both_engines_play_and_learn_the_same_episodes(tiny, with_tool):
    packed, trl = tiny.train(*with_tool), tiny.train(*with_tool, "engine=trl", "engine.micro_batch=5")
    assert min(column(packed, "tools/call_frequency")) > 0
    assert_same(packed, trl, shared_metrics(packed, trl))
    assert trl.samples_file.read_text() == packed.samples_file.read_text()


def test_an_episode_does_not_wait_for_the_tool_of_another(tiny, with_tool, monkeypatch):
    """The first call returns only when another episode has read its result and answered."""
    is_first, answered, waits = threading.Lock(), threading.Event(), []
    call, on_stop = Session.call, ToolSampler._on_stop

    def slow_call(*arguments):
        if is_first.acquire(blocking=False):
            waits.append(answered.wait(60))
        return call(*arguments)

    def watched(sampler, chat, episode):
        if chat.turns:
            answered.set()
        return on_stop(sampler, chat, episode)

    monkeypatch.setattr(Session, "call", slow_call)
    monkeypatch.setattr(ToolSampler, "_on_stop", watched)
    tiny.train(*with_tool, "train.max_steps=1")
    assert waits == [True]
