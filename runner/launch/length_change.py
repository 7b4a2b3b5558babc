"""Decides whether a stored run can take another number of steps, and from which checkpoint. Nothing here writes.

It can if it would end with the weights of a run that had the new length from the start. The data order, dropout and
sampling are functions of the seed and the step, and `qat.start_step` is a step. What does depend on the length is the
learning rate, and the steps of evaluations that are given as a fraction. `runner.launch.extension` makes the change.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from runner.check.resolution import Resolution
from runner.config.schema import RunConfig
from runner.core.errors import Refusal, counted
from runner.core.overrides import override
from runner.engines.schedule import count_shared_steps, last_stable_step, phase_steps
from runner.engines.steps import Cadence, count_steps
from runner.runs.folder import RunFolder, is_finished, unused_name
from runner.runs.history import History
from runner.specs.from_config import optimizer_spec, steps_spec
from runner.specs.training import ScheduleSpec

# Together with a new length these keys may change, because they are compared by the learning rates that they give.
SCHEDULE_KEYS = tuple(
    f"train.{name}" for name in ("max_steps", "epochs", "schedule", "warmup", "decay", "min_lr_ratio")
)
# How a reward, a callback or a trainer class reads the run's length from transformers' state or arguments.
READS_LENGTH = re.compile(rb"(state|args)\.max_steps")


@dataclass(frozen=True, kw_only=True)
class LengthChange:
    """How a stored run goes on to another number of steps."""

    old_total: int
    new_total: int
    was_finished: bool
    reached: int  # the steps that the run has taken and saved
    resume_step: int  # the step of the checkpoint that it goes on from, or 0 for the start
    # Whether the evaluation of `resume_step` was made only because the run ended there.
    drops_evaluation: bool

    def describe(self, folder: RunFolder) -> str:
        """Return the sentences that say what will happen."""
        origin = "the start"
        if self.resume_step:
            origin = f"the checkpoint of step {self.resume_step}"
        sentences = [
            f"The run's length changes from {self.old_total} to {self.new_total} steps. It goes on from {origin}."
        ]
        if self.resume_step < self.reached:
            redone = counted(self.reached - self.resume_step, "step")
            sentences.append(f"It redoes {redone}, up to step {self.reached}, on the new schedule.")
        if self.was_finished:
            sentences.append(f"The finished model is kept in {folder.earlier_run(self.old_total).path}.")
        return " ".join(sentences)


def has_other_length(earlier: RunConfig, resolution: Resolution) -> bool:
    """True if the run has another number of steps than the `earlier` one would have on the same data."""
    data = resolution.data
    if data is None or (earlier.train.max_steps is None and data.steps_per_epoch is None):
        return False
    return count_steps(steps_spec(earlier), data) != count_steps(resolution.run.steps, data)


def plan_length_change(folder: RunFolder, earlier: RunConfig, resolution: Resolution) -> LengthChange:
    """Return how the folder's run, whose config is `earlier`, takes on the new length. Refuse if it cannot.

    The caller has checked that the two runs differ in nothing but `SCHEDULE_KEYS`.
    """
    assert resolution.data is not None
    old_total = count_steps(steps_spec(earlier), resolution.data)
    new_total = count_steps(resolution.run.steps, resolution.data)
    result = folder.read_result()  # read first, as another node may be about to remove it
    was_finished = is_finished(folder)
    reached = max(folder.checkpoint_steps(), default=0)
    if result and was_finished:
        reached = result["steps"]
    change = LengthChange(
        old_total=old_total,
        new_total=new_total,
        was_finished=was_finished,
        reached=reached,
        resume_step=reached,
        drops_evaluation=False,
    )

    _check_not_shorter(folder, change)
    resume_step = _choose_resume_step(folder, change, optimizer_spec(earlier).schedule, resolution)
    cadence = Cadence.from_spec(resolution.run.steps.evaluation, resolution.run.steps, resolution.data)
    is_closing = resume_step == old_total and resume_step not in cadence
    change = replace(change, resume_step=resume_step, drops_evaluation=is_closing)
    _check_evaluations(folder, change, earlier, resolution)
    return change


def code_that_reads_length(resolution: Resolution) -> list[str]:
    """Return the files of the run's own code that read its length, as a reward does that is annealed over the run."""
    names = {name for key, digests in resolution.input_files.items() if key != "data" for name in digests}
    files = [Path(name) for name in sorted(names) if name.endswith(".py")]
    return [str(file) for file in files if file.is_file() and READS_LENGTH.search(file.read_bytes())]


def _check_not_shorter(folder: RunFolder, change: LengthChange) -> None:
    """Refuse a length that ends before a step which the run has saved, or at which it has once finished."""
    least = max([change.reached, *folder.earlier_lengths()])
    if change.was_finished:
        least = change.old_total
    if change.new_total >= least:
        return
    reason = f"A run cannot be made shorter than the {least} steps that it has reached."
    if change.new_total in folder.earlier_lengths():
        reason += f" Its model of {change.new_total} steps is in {folder.earlier_run(change.new_total).path}."
    advice = f"Set train.max_steps={change.old_total} to keep its length, or set another output_dir."
    raise _refusal(folder, change, reason, advice)


def _choose_resume_step(folder: RunFolder, change: LengthChange, old: ScheduleSpec, resolution: Resolution) -> int:
    """Return the step of the newest checkpoint that the new schedule would have led to as well, or refuse."""
    new = resolution.run.optimizer.schedule
    shared = count_shared_steps(old, change.old_total, new, change.new_total)
    if change.was_finished and change.reached < change.old_total and change.reached <= shared:
        reason = f"train.patience ended it after step {change.reached}, and would end a longer run there too."
        raise _refusal(folder, change, reason, _new_run_advice(folder, change))

    # A decay is undone for a longer run. No other steps are given up.
    needed = change.reached
    stable = last_stable_step(old, change.old_total)
    if stable is not None and change.new_total > change.old_total:
        needed = min(needed, stable)
    if shared < needed:
        raise _schedule_refusal(folder, change, old, new, shared, needed)

    resume_step = max((step for step in folder.checkpoint_steps() if step <= shared), default=0)
    if needed and not resume_step:
        reason = (
            f"That needs the optimizer's state, and {folder.checkpoints} has no checkpoint of step {needed} or before. "
            "A run keeps it on a constant or wsd schedule, unless train.save_every=0 or an earlier release trained it."
        )
        raise _refusal(folder, change, reason, _new_run_advice(folder, change))
    return resume_step


def _schedule_refusal(
    folder: RunFolder, change: LengthChange, old: ScheduleSpec, new: ScheduleSpec, shared: int, needed: int
) -> Refusal:
    """Return the refusal for schedules that share only `shared` of the `needed` steps, with a fix if there is one."""
    reason = f"From step {shared + 1} on, the learning rate would have been different."
    # The old schedule with its warm-up in steps, and a decay that begins no earlier than the steps to keep end.
    warmup = phase_steps(old.warmup, change.old_total)
    fixed = replace(old, warmup=warmup)
    if (old.shape, new.shape) == ("constant", "wsd"):  # the decay that is asked for can still be had
        fixed = replace(fixed, shape="wsd", decay=new.decay)
    if fixed.shape == "wsd" and change.new_total - phase_steps(fixed.decay, change.new_total) < needed:
        fixed = replace(fixed, decay=max(change.new_total - needed, 1))

    if count_shared_steps(old, change.old_total, fixed, change.new_total) < needed:
        if last_stable_step(old, change.old_total) is None:
            reason += (
                f" A {old.shape} schedule is stretched over the whole run. "
                "A run that begins with train.schedule=wsd or train.schedule=constant can be made longer."
            )
        return _refusal(folder, change, reason, _new_run_advice(folder, change))

    overrides = []
    if new.shape != fixed.shape:
        overrides.append(override("train.schedule", fixed.shape))
    if phase_steps(new.warmup, change.new_total) != warmup:
        overrides.append(override("train.warmup", warmup))
        if 0 < new.warmup < 1:
            reason += " A warm-up that is given as a fraction changes with the run's length."
    if new.decay != fixed.decay:
        overrides.append(f"train.decay={fixed.decay:.12g}")
    if new.min_lr_ratio != fixed.min_lr_ratio:
        overrides.append(override("train.min_lr_ratio", fixed.min_lr_ratio))
    return _refusal(folder, change, reason, f"To keep the rates so far, add {' '.join(overrides)}")


def _check_evaluations(folder: RunFolder, change: LengthChange, earlier: RunConfig, resolution: Resolution) -> None:
    """Refuse if evaluations decide the run's result, and those so far are not what the new length needs."""
    assert resolution.data is not None
    steps = resolution.run.steps
    if not (steps.stopping.keep_best or steps.stopping.patience):
        return

    if steps.evaluation.per_epoch is None and 0 < steps.evaluation.every < 1:
        old_steps = steps_spec(earlier)
        old = Cadence.from_spec(old_steps.evaluation, old_steps, resolution.data)
        new = Cadence.from_spec(steps.evaluation, steps, resolution.data)
        if any((step in old) != (step in new) for step in range(1, change.resume_step + 1)):
            every: float = old.interval.numerator
            if old.interval.denominator > 1:
                every = float(old.interval / change.new_total)
            reason = (
                "train.eval_every is a fraction of the run, so other steps would have been evaluated, "
                "and train.keep_best and train.patience go by those."
            )
            raise _refusal(folder, change, reason, f"To keep the interval, add train.eval_every={every}")

    last_counted = change.resume_step
    if change.drops_evaluation:
        last_counted -= 1
    best = History(steps.stopping, [line for line in folder.read_metrics() if line["step"] <= last_counted]).kept_step
    if best is not None and best not in folder.checkpoint_steps():
        reason = f"train.keep_best needs the checkpoint of step {best}, the best up to there, and that is gone."
        raise _refusal(folder, change, reason, _new_run_advice(folder, change))


def _new_run_advice(folder: RunFolder, change: LengthChange) -> str:
    """Return the advice to train a new run, from this one's weights or from the start."""
    source = folder.path
    if not change.was_finished:
        source = folder.checkpoint(change.reached)
    overrides = [
        override("init_from", source),
        override("output_dir", Path(unused_name(f"{folder.path}-more"))),
        override("train.max_steps", max(change.new_total - change.reached, 1)),
    ]
    return (
        "To train from the start, set another output_dir. "
        f"To train on from its weights, with a new optimizer and schedule, add {' '.join(overrides)}"
    )


def _refusal(folder: RunFolder, change: LengthChange, reason: str, advice: str) -> Refusal:
    """Return the refusal to change the run's length."""
    return Refusal(
        f"{folder.path} holds a run of {counted(change.old_total, 'step')}, which cannot become one of "
        f"{change.new_total}. {reason}\n{advice}"
    )
