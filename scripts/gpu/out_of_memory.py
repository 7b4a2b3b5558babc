"""Checks that a run which runs out of memory goes on by itself, while its other process is blocked in a collective."""

from collections.abc import Iterator
from functools import partial

import torch

from scripts.gpu.check import Check, Outcome, Setting
from scripts.gpu.runs import RUNNER, WIDE_HEADS, column, on_device, tiny_models

TOLERANCE = 0.05  # of the losses
STEPS = 4


def checks(setting: Setting) -> Iterator[Check]:
    """Yield this group's checks. Those of two processes need two GPUs, or the CPU."""
    yield Check("out of memory on one process", partial(check_recovery, setting, 1, "evaluate"), RUNNER)
    if setting.device.type == "cuda" and torch.cuda.device_count() < 2:
        return
    on_two = partial(check_recovery, setting, 2, "backward")
    yield Check("out of memory under DDP", on_two, RUNNER)
    yield Check("out of memory under FSDP", partial(on_two, "hardware.strategy=fsdp"), RUNNER)
    if not setting.is_small:
        yield Check("out of memory in a split pack", partial(on_two, "hardware.context_parallel=2"), RUNNER)
        for strategy in ("zero2", "zero3"):
            under_zero = partial(on_two, f"hardware.strategy={strategy}")
            yield Check(f"out of memory under {strategy}", under_zero, (*RUNNER, "deepspeed"))


def check_recovery(setting: Setting, processes: int, place: str, *overrides: str) -> Outcome:
    """Have the last process run out of memory after step 2. Pass if no step is lost, and the losses are unchanged.

    On GPUs, a lost step under a sharded strategy means that aborting NCCL's collectives did not free the device.
    """
    from runner.launch.run import run
    from tests.support.out_of_memory import SHORT_OF_MEMORY, plan_shortage, shortages, steps_taken
    from tests.support.tiny import folder_of

    tiny = tiny_models(setting.scratch)
    common = [
        f"model.path={tiny.family('llama', **WIDE_HEADS)}",
        "rl_method=sft",
        "model.attention=sdpa",  # or each new worker would compile FlexAttention
        f"train.max_steps={STEPS}",
        "data.eval_fraction=0.2",
        "train.eval_every=2",
        *on_device(setting),
    ]
    config = tiny.config(*common, SHORT_OF_MEMORY, f"hardware.processes={processes}", *overrides)
    plan_shortage(config.output_dir, place, ranks=[processes - 1])
    run(config, isolated=True)

    pairs = zip(column(folder_of(config), "loss"), column(tiny.train(*common), "loss"), strict=True)
    error = max(abs(ours / expected - 1) for ours, expected in pairs)
    steps = steps_taken(config.output_dir)
    passed = shortages(config.output_dir) == 1 and steps == list(range(1, STEPS + 1)) and error <= TOLERANCE
    return passed, {"error": error, "steps": steps}
