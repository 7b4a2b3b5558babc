"""Describes where an online method's completions are sampled, and the rewards that score them."""

from dataclasses import dataclass, field
from pathlib import Path

VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that a vLLM server can be started with


@dataclass(frozen=True, kw_only=True)
class NativeSamplingSpec:
    """The memory that sampling in a training process may use."""

    cache_gib: float | None = None  # for keys and values; None: a share of what is free at each call
    memory_gib: float | None = None  # the most that the process may hold in all; None: no limit but the machine's


@dataclass(frozen=True, kw_only=True)
class VllmServerSpec:
    """A vLLM server that the run starts on each machine."""

    command: str
    extra_arguments: tuple[str, ...] = field(repr=False)  # the user's, for `vllm serve`. They may hold keys

    first_gpu: int  # among the visible ones; those before it train
    gpus: int

    compute_dtype: str
    max_length: int
    trust_remote_code: bool
    lora_rank: int | None  # of the adapters that it is sent; None: it is sent all weights


@dataclass(frozen=True, kw_only=True)
class VllmSpec:
    """How a run reaches vLLM."""

    url: str | None = field(repr=False)  # of a server that is running; None: the run starts `server`
    server: VllmServerSpec  # a running server must match its length and its way of taking weights

    start_timeout: float  # seconds to wait for the server to come up
    timeout: float  # seconds without an answer before a request is repeated
    retries: int


@dataclass(frozen=True, kw_only=True)
class RolloutSpec:
    """The generator of a run's completions."""

    native: NativeSamplingSpec  # also beside vLLM, to record the start's answers for `retain.weight`
    vllm: VllmSpec | None  # None: the training processes sample
    samples_ahead: bool  # the next batch is sampled during this update


@dataclass(frozen=True, kw_only=True)
class RewardSpec:
    """Which rewards are called, how they read an answer, and what those that are models or judges run with."""

    entries: tuple[str, ...]  # as the user wrote them, such as math:solution, judge:rubric.yaml or a folder
    timeout: float | None = None  # seconds for one call of one reward; None: no limit
    # The rewards read a completion just as it was sampled, thought included, and a column's cell as it is printed.
    verbatim: bool = False

    # For reward models.
    compute_dtype: str = "fp32"
    trust_remote_code: bool = False

    # For judges.
    cache_dir: Path | None = None  # where verdicts are kept; None: they are not
