"""Checks the host's side of a step: the time that `plan` assumes for it, and the quick switch to the reference."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from scripts.gpu.check import Check, Outcome, Setting
from scripts.gpu.runs import RUNNER, WIDE_HEADS, check_against_cpu, column, on_device, tiny_models

STEPS = 12
WARM_UP_STEPS = 4  # in which kernels compile
# Hosts differ, and the other checks share this one.
TOLERATED_FACTOR = 4


def checks(setting: Setting) -> Iterator[Check]:
    """Yield this group's checks."""
    yield Check("host time of a small step", partial(check_host_time, setting), RUNNER)
    yield Check("continued adapter as the reference", partial(check_continued_adapter, setting), RUNNER)


def check_host_time(setting: Setting) -> Outcome:
    """Time the steps of a model so narrow that only their launches take time, and compare that with `plan`.

    At small sizes, which are for machines without a GPU, it only reports the figures.
    """
    from runner.check.resolve import resolve
    from runner.check.step_time import SECONDS_PER_LAUNCH, step_time

    layers, steps = 16, STEPS
    if setting.is_small:
        layers, steps = 2, WARM_UP_STEPS + 1
    tiny = tiny_models(setting.scratch)
    model = tiny.model(num_hidden_layers=layers, **WIDE_HEADS)
    overrides = [f"model.path={model}", "rl_method=sft", f"train.max_steps={steps}", *on_device(setting)]
    seconds = median(column(tiny.train(*overrides), "seconds")[WARM_UP_STEPS:])

    resolution = resolve(tiny.config(*overrides), launching=False)
    assert resolution.memory is not None
    planned = step_time(resolution.config, resolution.memory.shape, resolution.data)
    if planned is None:  # `plan` gives no time for a GPU that it does not know
        return True, {"step_seconds": seconds}
    factor = seconds / planned.launches / SECONDS_PER_LAUNCH
    figures = {"step_seconds": seconds, "seconds_per_launch": seconds / planned.launches, "times_the_plan": factor}
    return setting.is_small or 1 / TOLERATED_FACTOR <= factor <= TOLERATED_FACTOR, figures


def check_continued_adapter(setting: Setting) -> Outcome:
    """Compare DPO from a trained adapter, whose frozen copy stands in for it in the reference, with the CPU's."""
    tiny = tiny_models(setting.scratch)
    start = tiny.train(f"model.path={tiny.family('llama', **WIDE_HEADS)}", "rl_method=sft")
    return check_against_cpu(setting, "llama", "rl_method=dpo", f"init_from={start.path}")
