"""The `train`, `race` and `wandb` sections: a run's steps, the search for its learning rate, and its logging."""

import re
from dataclasses import dataclass

from runner.core.options import option
from runner.core.rankings import DEFAULT_ROWS, RANKINGS

OPTIMIZERS = ("adamw", "adamw_8bit", "paged_adamw", "paged_adamw_8bit", "sgd", "adamw_4bit", "muon")

UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
TIME_PART = r"(\d+(?:\.\d+)?)([dhms])"


@dataclass(kw_only=True)
class TrainConfig:
    """The steps of a run, its optimizer, and when it evaluates, saves and stops."""

    # The size and number of the steps.
    batch_size: int = option(16, at_least=1)  # rows in one step, over all processes
    batch_tokens: int | None = option(None, at_least=1)  # sets batch_size to the rows that hold this many on average
    epochs: float = option(1.0, above=0)
    max_steps: int | None = option(None, at_least=1)  # wins over `epochs`
    seed: int = option(42, at_least=0, below=2**32)

    # The learning rate.
    lr: float | None = option(None, above=0, below=1)  # None: the method's own
    schedule: str = option("cosine", choices=("constant", "cosine", "linear", "wsd"))
    warmup: float = option(0.0, at_least=0)  # steps, or a fraction below 1
    decay: float = option(0.2, above=0)  # the last phase of wsd: steps, or a fraction below 1
    min_lr_ratio: float = option(0.0, at_least=0, below=1)  # where the schedule ends, as a share of `lr`
    lora_plus_ratio: float | None = option(None, above=0)  # B's learning rate over A's

    # The optimizer.
    optimizer: str = option("adamw", choices=OPTIMIZERS)
    betas: list[float] = option(lambda: [0.9, 0.999], at_least=0, below=1)
    eps: float = option(1e-8, above=0)
    weight_decay: float = option(0.0, at_least=0)
    max_grad_norm: float = option(1.0, at_least=0)  # 0: no clipping

    # Evaluation.
    eval_every: int | float = option(0, at_least=0, incidental=True)  # steps or a fraction; 0: only before and after
    evals_per_epoch: int | None = option(None, at_least=1, incidental=True)  # in place of `eval_every`
    keep_best: bool = False  # final/ has the weights of the best evaluation

    # Checkpoints.
    save_every: int | float = option(500, at_least=0, incidental=True)  # steps or a fraction; 0: only when interrupted
    saves_per_epoch: int | None = option(None, at_least=1, incidental=True)  # in place of `save_every`
    keep_checkpoints: int = option(2, at_least=1, incidental=True)

    # Stopping early.
    patience: int | None = option(None, at_least=1)  # evaluations without a new best that end the run
    max_loss: float | None = option(None, incidental=True)
    max_loss_patience: int = option(3, at_least=1, incidental=True)  # steps in a row above it that stop the run
    pause_at: int | None = option(None, at_least=1, incidental=True)  # saves this step and stops

    # Memory and speed.
    pack_tokens: int | str = option("auto", choices=("auto",), at_least=2, incidental=True)  # in one forward pass
    shrink_packs: bool | None = option(None, incidental=True)  # after running out of memory; None: where it can
    # The tokens of the packs that keep their activations until KTO's KL is known. One pack always does.
    held_tokens: int | str = option("auto", choices=("auto",), at_least=0, incidental=True)
    gradient_checkpointing: bool = option(False, incidental=True)
    # The layers that gradient checkpointing applies to. auto: as few as memory requires.
    recomputed_layers: int | str = option("auto", choices=("auto", "all"), at_least=0, incidental=True)
    use_reentrant: bool = option(False, incidental=True)  # PyTorch's older form of gradient checkpointing
    tf32: bool = option(False, incidental=True)  # TensorFloat-32 products in an fp32 run

    def __post_init__(self) -> None:
        """Accept transformers' name for the warmup-stable-decay schedule."""
        if self.schedule == "warmup_stable_decay":
            self.schedule = "wsd"


@dataclass(kw_only=True)
class RaceConfig:
    """How long a race may take, which learning rates it tries, and how it ranks its jobs."""

    budget: str | None = None  # a time, such as 2h or 1h30m
    rates: int = option(5, at_least=1, below=41)  # how many learning rates a method starts with, unless train.lr is set
    extensions: int = option(3, at_least=0)  # how many more it may get, while its best lies at an edge

    # These mean what the flags of `compare` mean.
    by: str | None = option(None, choices=RANKINGS)
    rewards: list[str] = option(list)
    rows: int = option(DEFAULT_ROWS, at_least=2)
    allow_flagged: bool = False

    @property
    def budget_seconds(self) -> float | None:
        """Return the budget in seconds, or None if there is none or it is not a time."""
        if not re.fullmatch(f"(?:{TIME_PART})+", self.budget or ""):
            return None
        return sum(float(number) * UNIT_SECONDS[unit] for number, unit in re.findall(TIME_PART, self.budget or ""))


@dataclass(kw_only=True)
class WandbConfig:
    """Whether, and under which names, a run logs to Weights & Biases. No key holds a credential, so none is stored."""

    mode: str = option("disabled", choices=("online", "offline", "disabled"))
    project: str | None = None  # None: WANDB_PROJECT, or espalier
    entity: str | None = None  # None: WANDB_ENTITY, or the account's default
    name: str | None = None  # None: the run folder's; in a sweep, the folder's follows it
    group: str | None = None  # None: the sweep's folder
    tags: list[str] = option(list)
    timeout: float = option(30.0, above=0)  # seconds to wait for the server, at the start and at the end
