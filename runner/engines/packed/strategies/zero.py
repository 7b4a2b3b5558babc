"""DeepSpeed: ZeRO-2 shards gradients and optimizer state, and ZeRO-3 the weights too."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runner.engines.optimizers import make_optimizer, set_learning_rate, trained_parameters
from runner.engines.packed.strategies.base import Strategy
from runner.engines.parallel.deepspeed import DeepSpeedState, deepspeed_config, gathered, set_up_deepspeed, start_engine
from runner.engines.parallel.state import gathered_weights
from runner.engines.parallel.world import World
from runner.scoring.probe import probe
from runner.scoring.scorer import Scorer
from runner.specs.training import StrategySpec


class ZeroStrategy(Strategy):
    # ZeRO-2 reduces gradients in every backward pass, so it too needs equally many packs on each process.
    lockstep = True

    def __init__(self, spec: StrategySpec, world: World) -> None:
        super().__init__(spec, world)
        self.per_module_weights = spec.hardware.strategy == "zero3"
        self._loading = set_up_deepspeed(spec, world)

    @property
    def load_device(self) -> torch.device | None:
        return None if self._loading else self.world.device

    def adopt(self, scorer: Scorer) -> None:
        self.scorer, self.parameters = scorer, trained_parameters(scorer.model)
        if not self.per_module_weights:
            probe(scorer)
        self.engine = self.module = self._start(scorer, make_optimizer(self.spec.optimizer, scorer.model))
        if self.per_module_weights:
            probe(scorer, with_gradients=False)
        self.state = DeepSpeedState(self.engine, self.parameters, self.world)

    def place_frozen(self, scorer: Scorer) -> nn.Module:
        if self.per_module_weights:
            return self._start(scorer, None)
        for parameter in scorer.parameters():  # as DeepSpeed holds the policy's
            parameter.data = parameter.data.to(scorer.dtype)
        return scorer

    def _start(self, scorer: Scorer, optimizer: torch.optim.Optimizer | None) -> Any:
        import deepspeed

        engine = start_engine(scorer, optimizer, deepspeed_config(self.spec))
        if self.per_module_weights and scorer.head is not None:
            # The head's weight is read without calling its module, so the scorer has to ask for it.
            for parameter in scorer.plain_model.get_output_embeddings().parameters():
                deepspeed.zero.register_external_parameter(scorer, parameter)
        return engine

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        self.engine.set_gradient_accumulation_boundary(last)
        yield

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.world.size)

    def clip(self) -> float:
        """DeepSpeed clips inside its update, and tells the norm only afterwards, which is too late to stop."""
        from deepspeed.utils import safe_get_local_grad

        zero = self.engine.optimizer
        if not self.per_module_weights:
            norm = float(zero.scaled_global_norm())
            return norm / zero.loss_scale if norm >= 0 else math.inf  # its word for an overflow is -1
        slices = (safe_get_local_grad(parameter) for parameter in self.parameters.values())
        squares = torch.stack([part.float().square().sum() for part in slices if part is not None])
        return float(self.world.sum(squares.sum().to(self.world.device)).sqrt()) / zero.loss_scale

    @property
    def skips_overflows(self) -> bool:
        return self.engine.fp16_enabled() and self.engine.optimizer.loss_scale > 1

    def update(self, lr: float) -> None:
        set_learning_rate(self.engine.optimizer, lr)
        self.engine.step()

    def final_weights(self) -> dict[str, Tensor]:
        return gathered_weights(self.scorer.model, gathered, self.world.is_first)
