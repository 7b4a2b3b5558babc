"""Two processes, under each strategy, take the steps of one. A stopped run continues as if it had not been."""

import shutil

import pytest
import torch

from runner.core.errors import RunInterrupted
from runner.launch.run import run
from tests.engines.trl.support import CUSTOM, ONLINE, WATCHED, assert_same, replaying, seen
from tests.support.many import run_together
from tests.support.tiny import column, final_weights, folder_of

# 19 training rows: steps of 7, 7, 5 and 7, none of which divides by two processes.
COMMON = ("engine=trl", WATCHED, "train.batch_size=7", "train.max_steps=4", "data.eval_fraction=0.2")
GRPO = " ".join(["rl_method=grpo", *ONLINE, "rl_method.beta=0.1", "rl_method.num_iterations=2"])
REPLAYED = {
    "grpo": f"{GRPO} {replaying('grpo')} engine.micro_batch=4",
    "rloo": f"{GRPO} rl_method=rloo {replaying('rloo')} engine.micro_batch=4",
}
KTO = "rl_method=kto train.batch_size=6 data.eval_fraction=0"  # its KL is equal where a step is one round
CASES = {
    "ddp": [
        "rl_method=dpo engine.micro_batch=2 train.gradient_checkpointing=true train.use_reentrant=true",
        "rl_method=sft adapter=none",
        f"{KTO} adapter=qlora train.gradient_checkpointing=true",
        REPLAYED["grpo"],
        REPLAYED["rloo"],
    ],
    "fsdp": [
        "rl_method=dpo engine.micro_batch=2",
        "rl_method=dpo adapter=none hardware.cpu_offload=true",
        f"{KTO} adapter=qlora train.gradient_checkpointing=true",
        "rl_method=reward adapter=qlora",
        "rl_method=simpo adapter=dora",
        REPLAYED["grpo"],
        f"{REPLAYED['rloo']} adapter=none",
    ],
    "zero2": ["rl_method=dpo engine.micro_batch=2", f"{REPLAYED['grpo']} adapter=none"],
    "zero3": [
        "rl_method=dpo adapter.targets=[q_proj]",
        "rl_method=dpo adapter=none",
        "rl_method=reward adapter=qlora",
        REPLAYED["grpo"],
    ],
}
SAVING = ("train.save_every=3",)
WEIGHT = {"ddp": "Parameter", "fsdp": "DTensor", "zero2": "Parameter", "zero3": "ZeRO-3"}


def on_two(tiny, strategy, *overrides):
    return tiny.config(*COMMON, "hardware=2xcpu", f"hardware.strategy={strategy}", *overrides)


def assert_same_run(first, second, tolerance):
    assert_same(first, second, ["step", "rows", "lr", "loss", "grad_norm"], rel=tolerance)
    if headline := [key for key in ("eval/loss", "eval/reward") if column(first, key)]:
        assert_same(first, second, headline, rel=tolerance)
    # Adam turns rounding in a gradient near zero into a fraction of one update.
    torch.testing.assert_close(final_weights(second), final_weights(first), rtol=0, atol=5 * tolerance)


def back_to_step(step, folder, config):
    """A copy of a finished run as a kill after that step's checkpoint would have left it."""
    copy = folder_of(config)
    shutil.copytree(folder.path, copy.path, ignore=shutil.ignore_patterns("final", "result.json"))
    for checkpoint in set(copy.checkpoints.iterdir()) - {copy.checkpoint(step)}:
        shutil.rmtree(checkpoint)
    return config


@pytest.mark.full
@pytest.mark.parametrize("strategies", [("ddp", "fsdp"), ("zero2", "zero3")], ids="-".join)
def test_two_processes_equal_one(tiny, strategies):
    """The first and the last case of each strategy also resume from one process, and the first on one."""
    alone, pairs = {}, []
    for strategy in strategies:
        for index, settings in enumerate(CASES[strategy]):
            on_one = settings.replace("hardware.cpu_offload=true", "")
            if on_one not in alone:
                alone[on_one] = tiny.train(*COMMON, *SAVING, *on_one.split())
            pairs.append((alone[on_one], on_two(tiny, strategy, *SAVING, *settings.split())))
            if index in (0, len(CASES[strategy]) - 1):
                pairs.append((alone[on_one], back_to_step(3, alone[on_one], on_two(tiny, strategy, *settings.split()))))
    sampling = on_two(tiny, strategies[-1], *GRPO.split(), "train.max_steps=2", "data.eval_fraction=0")
    *folders, sampled = run_together([*(config for _, config in pairs), sampling])

    for (one, config), two in zip(pairs, folders, strict=True):
        assert_same_run(one, two, 1e-4)
        assert seen(two)[-1]["weight"] == WEIGHT[config.hardware.strategy]
        assert two.read_result()["world_size"] == 2
    assert column(sampled, "rows") == [7, 7] and column(sampled, "clip_ratio")[1] > 0

    for strategy in strategies:
        one, config = next(pair for pair in pairs if pair[1].hardware.strategy == strategy)
        to_one = back_to_step(3, folder_of(config), tiny.config(*COMMON, *CASES[strategy][0].split()))
        run(to_one)
        assert_same_run(one, folder_of(to_one), 1e-4)
        assert len(seen(folder_of(to_one))) == 4 + 1


@pytest.mark.parametrize(
    "settings",
    ["adapter.dropout=0.2 train.warmup=2 train.max_steps=6", f"{GRPO} train.max_steps=8"],
    ids=["second epoch", "between the updates of a rollout"],
)
def test_interrupted_and_resumed_equals_uninterrupted(tiny, settings):
    whole = tiny.train(*COMMON, *settings.split())
    config = tiny.config(*COMMON, *settings.split(), f"plugins=[{{path:'{CUSTOM}:Watcher',stop_at:5}}]")
    with pytest.raises(RunInterrupted, match="after step 5"):
        run(config)
    run(config)
    assert_same_run(whole, folder_of(config), 0)
    assert len(seen(folder_of(config))) == len(seen(whole))


@pytest.mark.full
def test_a_checkpoint_of_the_last_step_only_needs_saving(tiny):
    whole = tiny.train(*COMMON, "train.max_steps=2", "train.save_every=2")
    config = back_to_step(2, whole, tiny.config(*COMMON, "train.max_steps=2"))
    run(config)
    assert_same_run(whole, folder_of(config), 0)
