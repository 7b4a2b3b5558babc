"""Every process holds the whole model, and DDP combines the gradients."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from runner.engines.packed.strategies.base import Strategy
from runner.scoring.probe import probe
from runner.scoring.scorer import Scorer


class DdpStrategy(Strategy):
    def adopt(self, scorer: Scorer) -> None:
        self.module = self.scorer = scorer
        has_unused = probe(scorer)
        if self.world.size > 1:
            # Every process starts from the same files and seed, so there is nothing to broadcast.
            self.module = DistributedDataParallel(
                scorer,
                init_sync=False,
                forward_sync_buffers=False,
                find_unused_parameters=has_unused,
                gradient_as_bucket_view=True,
            )
        self._set_up_optimizer()

    def accumulating(self, *, last: bool) -> AbstractContextManager[Any]:
        return self.module.no_sync() if isinstance(self.module, DistributedDataParallel) and not last else nullcontext()
