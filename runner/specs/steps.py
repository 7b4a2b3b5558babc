"""How many steps a run takes, and when it evaluates, saves and stops."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CadenceSpec:
    """How often something recurs during a run."""

    every: float = 0  # a number of steps, or below 1 a fraction of the run; 0: never
    per_epoch: int | None = None  # takes the place of `every`


@dataclass(frozen=True, kw_only=True)
class StoppingSpec:
    """What a run's metrics decide: whether it ends early, and which step's weights it keeps."""

    keep_best: bool = False  # final/ gets the weights of the best evaluation
    patience: int | None = None  # this many evaluations without a new best end the run
    max_loss: float | None = None
    max_loss_patience: int = 3  # this many steps in a row above `max_loss` fail the run


@dataclass(frozen=True, kw_only=True)
class StepsSpec:
    """The size and number of a run's steps, and what happens between them."""

    batch_size: int  # the rows of a step, over all processes; for a method that samples, its prompts
    updates_per_batch: int  # the steps that each batch is used for
    epochs: float
    max_steps: int | None  # takes the place of `epochs`
    seed: int

    evaluation: CadenceSpec  # beside the evaluations before the first step and after the last
    saving: CadenceSpec
    keep_checkpoints: int
    pause_at: int | None  # the run saves this step and stops
    stopping: StoppingSpec
