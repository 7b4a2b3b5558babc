"""The learning-rate schedule, the same on both engines. It is a function of the step, and has no state to save."""

import math
from collections.abc import Callable
from typing import Any

from runner.specs.training import ScheduleSpec

# transformers' name for each value of `train.schedule`.
SCHEDULES = {"constant": "constant_with_warmup", "cosine": "cosine", "linear": "linear", "wsd": "warmup_stable_decay"}


def phase_steps(length: float, total_steps: int) -> int:
    """Return the steps of a warm-up or a decay whose `length` is a number of steps, or below 1 a share of the run."""
    if length >= 1:
        return int(length)
    return math.ceil(round(length * total_steps, 6))


def scheduler_arguments(schedule: ScheduleSpec, total_steps: int) -> dict[str, Any]:
    """Return what transformers' scheduler needs beside the warm-up and the total, as `lr_scheduler_kwargs`."""
    if schedule.shape != "wsd":
        return {}
    return {"num_decay_steps": phase_steps(schedule.decay, total_steps), "min_lr_ratio": schedule.min_lr_ratio}


def schedule_factor(schedule: ScheduleSpec, total_steps: int) -> Callable[[int], float]:
    """Return a function from the steps done to the share of the peak learning rate."""
    import torch
    from transformers import get_scheduler

    # transformers gives its schedules only attached to an optimizer.
    carrier = torch.optim.SGD([torch.zeros(())], lr=1.0)
    warmup = phase_steps(schedule.warmup, total_steps)
    arguments = scheduler_arguments(schedule, total_steps)
    (curve,) = get_scheduler(SCHEDULES[schedule.shape], carrier, warmup, total_steps, arguments).lr_lambdas
    if schedule.shape == "wsd":  # it has the floor already, and warms up from there
        return curve
    floor = schedule.min_lr_ratio

    def factor(done: int) -> float:
        """Return the share of the peak learning rate after `done` steps."""
        if done < warmup:
            return curve(done)
        return floor + (1 - floor) * curve(done)

    return factor


def overlap_warning(schedule: ScheduleSpec, total_steps: int) -> str | None:
    """Return a warning if the warm-up and the decay of a wsd schedule are longer than the run together, or None."""
    warmup = phase_steps(schedule.warmup, total_steps)
    decay = phase_steps(schedule.decay, total_steps)
    if schedule.shape != "wsd" or warmup + decay <= total_steps:
        return None
    return (
        f"train.warmup and train.decay take {warmup} + {decay} steps, and the run has {total_steps}, so the learning "
        "rate never reaches train.lr. Shorten one of them."
    )


def last_stable_step(schedule: ScheduleSpec, total_steps: int) -> int | None:
    """Return the step from which a longer run goes on: the last before the decay, or the very last without a decay.

    Return None for a cosine or linear schedule, whose every rate after the warm-up depends on the run's length.
    """
    if schedule.shape == "constant":
        return total_steps
    if schedule.shape != "wsd":
        return None
    before_decay = total_steps - phase_steps(schedule.decay, total_steps)
    return min(max(before_decay, phase_steps(schedule.warmup, total_steps)), total_steps)


def count_shared_steps(first: ScheduleSpec, first_total: int, second: ScheduleSpec, second_total: int) -> int:
    """Return how many steps two runs take at the same learning rates, before those differ or one of the runs ends."""
    first_factor = schedule_factor(first, first_total)
    second_factor = schedule_factor(second, second_total)
    common = min(first_total, second_total)
    return next((done for done in range(common) if first_factor(done) != second_factor(done)), common)
