"""A run with every choice made."""

from dataclasses import dataclass, field
from pathlib import Path

from runner.methods.base import Method
from runner.specs.data import DataSpec, RetainSpec
from runner.specs.engines import KernelsSpec, PackedSpec, RecomputeSpec, TrlSpec
from runner.specs.frozen import FrozenMap
from runner.specs.model import PolicySpec, QatSpec
from runner.specs.outputs import CardSpec, TrackingSpec
from runner.specs.rollout import RewardSpec, RolloutSpec
from runner.specs.training import HardwareSpec, OptimizerSpec, StepsSpec, StrategySpec


@dataclass(frozen=True, kw_only=True)
class ResolvedRun:
    """The descriptions of all of a run's components.

    `runner.check.resolve` makes one from what the user wrote, and `RunFolder.read_run` from what a run stored. Only
    the code that assembles a job or opens a stored run takes the whole of it.
    """

    # What is trained, on what, and to which end.
    policy: PolicySpec
    method: Method  # a copy that belongs to this run
    data: DataSpec
    retain: RetainSpec
    rewards: RewardSpec
    rollout: RolloutSpec

    # How it is trained.
    steps: StepsSpec
    optimizer: OptimizerSpec
    hardware: HardwareSpec
    strategy: StrategySpec
    recompute: RecomputeSpec
    kernels: KernelsSpec
    qat: QatSpec | None
    engine: str  # packed or trl: which of the next two applies
    packed: PackedSpec
    trl: TrlSpec
    plugins: tuple[FrozenMap, ...]  # each with its class's `path`, and its arguments beside that

    # Where it writes.
    output_dir: Path  # of a stored run: where it last trained, which need not be where it lies now
    cache_dir: Path
    tracking: TrackingSpec
    card: CardSpec

    # The config that all of the above was read from, for storing it and for handing it to plugins and trackers.
    # Nothing is decided by it. It may hold credentials.
    settings: FrozenMap = field(repr=False)
