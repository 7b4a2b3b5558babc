"""What is measured: one method on one file, and the overrides that run it on each engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.methods.online import OnlineMethod
from runner.methods.registry import METHODS

REWARD = f"rl_method.rewards=['{Path(__file__).resolve().parents[1] / 'bench_reward.py'}:alternating']"
SAMPLING = ["rl_method.num_generations=8", "rl_method.max_completion_length=64"]
# With each step's rate the same, a short trial is the start of the real run.
MEASURING = ["data.eval_fraction=0", "train.schedule=constant", "train.save_every=0"]
PACKED_ONLY = ("kernels.", "train.pack_tokens", "train.held_tokens", "train.recomputed_layers")


@dataclass(frozen=True)
class Workload:
    """A short run that both engines make on the same rows."""

    method: str
    file: str
    batch_size: int
    steps: int  # that are measured, after a first one that is not
    overrides: tuple[str, ...] = ()

    @property
    def samples(self) -> bool:
        """True if the method samples its own completions."""
        return issubclass(METHODS[self.method], OnlineMethod)

    def packed_overrides(self) -> list[str]:
        """Return the overrides of a run on the packed engine."""
        return [text for text in self._common() if not text.startswith("engine.")] + ["engine=packed"]

    def trl_overrides(self) -> list[str]:
        """Return the overrides of a run on TRL, without its micro-batch."""
        return [text for text in self._common() if not text.startswith(PACKED_ONLY)] + ["engine=trl"]

    def _common(self) -> list[str]:
        """Return the overrides of both engines, with one for each key."""
        common = [f"rl_method={self.method}", f"data.path='{self.file}'", *MEASURING]
        if self.samples:
            common += SAMPLING
        if getattr(METHODS[self.method], "learns_from_rewards", False):
            common.append(REWARD)
        common += [f"train.batch_size={self.batch_size}", f"train.max_steps={self.steps + 1}", *self.overrides]
        return list(by_key(common).values())


def by_key(overrides: Sequence[str]) -> dict[str, str]:
    """Return the last override of each key."""
    return {text.partition("=")[0]: text for text in overrides}
