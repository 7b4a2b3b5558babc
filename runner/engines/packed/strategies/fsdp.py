"""FSDP2: each process holds a slice of every weight, gradient and optimizer state."""

import torch
from torch import Tensor, nn

from runner.engines.packed.strategies.base import Strategy
from runner.engines.parallel.fsdp import load_device, shard
from runner.engines.parallel.state import gathered_weights, whole
from runner.scoring.probe import probe
from runner.scoring.scorer import Scorer


class FsdpStrategy(Strategy):
    lockstep = True

    @property
    def load_device(self) -> torch.device:
        return load_device(self.world.rank)

    def adopt(self, scorer: Scorer) -> None:
        self.module = self.scorer = scorer
        self.place_frozen(scorer)
        probe(scorer)
        self._set_up_optimizer()

    def place_frozen(self, scorer: Scorer) -> nn.Module:
        shard(scorer, self.world.device, scorer.dtype, cpu_offload=self.spec.hardware.cpu_offload)
        return scorer

    def final_weights(self) -> dict[str, Tensor]:
        return gathered_weights(self.scorer.model, lambda tensor: whole(tensor, self.world.device), self.world.is_first)
