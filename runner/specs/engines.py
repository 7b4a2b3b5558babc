"""Describes what the packed engine and the TRL engine need to know, beside the model and the data."""

from dataclasses import dataclass
from pathlib import Path

from runner.specs.frozen import FrozenMap
from runner.specs.training import HardwareSpec, OptimizerSpec

# Attention runs on FlexAttention where that is the faster on the process's GPU, and on SDPA elsewhere.
FASTEST_ATTENTION = "fastest"


@dataclass(frozen=True, kw_only=True)
class KernelsSpec:
    """Which fused kernels are required or switched off. Any other is used where it applies and is faster."""

    names: tuple[str, ...]  # all of them, in the order in which they are checked and reported
    required: frozenset[str]  # the run is refused if one of these cannot apply
    switched_off: frozenset[str]
    allows_experts_kernel: bool  # it has no key of its own, and serves both engines


@dataclass(frozen=True, kw_only=True)
class RecomputeSpec:
    """Gradient checkpointing: the layers that compute their activations again in the backward pass."""

    enabled: bool = False
    layers: int | None = None  # how many of them; None: all
    reentrant: bool = False

    @property
    def is_reentrant(self) -> bool:
        """True if layers are recomputed, and in a backward pass nested inside the main one."""
        return self.enabled and self.reentrant

    @property
    def is_partial(self) -> bool:
        """True if gradient checkpointing is on, and limited to `layers` layers instead of applying to all."""
        return self.enabled and self.layers is not None


@dataclass(frozen=True, kw_only=True)
class PackedSpec:
    """How the packed engine divides a step into passes, and what it computes in them."""

    pack_tokens: int | None  # the most tokens in a pack; None: this run builds no packs
    held_tokens: int  # of the packs that keep their activations until the step's statistic is known
    shrinks_packs: bool  # a step that runs out of GPU memory is repeated in smaller packs

    attention: str  # sdpa, flex or FASTEST_ATTENTION
    router_aux_loss_coef: float  # the weight of the loss that balances a mixture's experts
    precompute_reference: bool  # the reference scores the whole run first, and is then freed


@dataclass(frozen=True, kw_only=True)
class MicroBatchSpec:
    """How a step is divided into padded forward passes."""

    batch_size: int  # the rows of a step, over all processes; for a method that samples, its prompts
    processes: int
    group_size: int | None  # the completions of each prompt; None: the method samples none

    fixed_rows: int | None  # the rows of a pass; None: as many as `max_tokens` holds
    max_tokens: int | None  # the tokens of a pass, with its padding; None: no limit
    min_rows: int  # the fewest rows that `max_tokens` may leave in a pass


@dataclass(frozen=True, kw_only=True)
class TrlVllmSpec:
    """How TRL's trainer reaches vLLM."""

    mode: str  # server or colocate

    # For a server.
    server_url: str
    server_timeout: float
    group_port: int

    # For a copy in each training process.
    gpu_memory_utilization: float
    tensor_parallel_size: int
    sleep_mode: bool


@dataclass(frozen=True, kw_only=True)
class TrlSpec:
    """The trainer class to run, and all that its arguments are made from, but for the method's own keys."""

    trainer_class: str | None  # package.module.Name or file.py:Name; None: TRL's own, or a plugin's
    extra_arguments: FrozenMap  # further fields of TRL's config class
    changed_train_keys: tuple[str, ...]  # those of the optimizer that the user set, which no extra argument may repeat

    output_dir: Path
    seed: int
    hardware: HardwareSpec
    optimizer: OptimizerSpec
    micro_batches: MicroBatchSpec
    recompute: RecomputeSpec
    vllm: TrlVllmSpec | None  # None: the policy samples by itself

    max_length: int
    attention: str | None  # transformers' name for it; None: the model's default
    router_aux_loss_coef: float
    trust_remote_code: bool
