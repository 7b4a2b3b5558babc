"""What the loop asks of a strategy."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.pack import Pack, filler_pack
from runner.engines.optimizers import make_optimizer, set_learning_rate, trained_parameters
from runner.engines.parallel.state import OptimizerState, TrainingState
from runner.engines.parallel.world import World
from runner.scoring.scorer import Scorer
from runner.specs.training import StrategySpec


class Strategy:
    """Made before the model loads. This class steps a torch optimizer; each subclass places the model."""

    # Whether every forward pass is a collective operation, so that all processes must make equally many.
    lockstep = False
    # Whether a module's weights exist only while that module is being called.
    per_module_weights = False

    scorer: Scorer
    module: nn.Module  # the scorer as training calls it
    state: TrainingState

    def __init__(self, spec: StrategySpec, world: World) -> None:
        self.spec = spec
        self.world = world

    @property
    def load_device(self) -> torch.device | None:
        return self.world.device

    def adopt(self, scorer: Scorer) -> None:
        """Places the policy, checks that it can be packed, and makes its optimizer."""
        raise NotImplementedError

    def place_frozen(self, scorer: Scorer) -> nn.Module:
        return scorer

    def _set_up_optimizer(self) -> None:
        model, device = self.scorer.model, self.world.device
        self.parameters = trained_parameters(model)
        self.optimizer = make_optimizer(self.spec.optimizer, model)
        self.loss_scaler = torch.amp.GradScaler(device.type, enabled=self.scorer.dtype == torch.float16)
        self.state = OptimizerState(self.parameters, self.optimizer, self.world, self.loss_scaler)

    def with_fillers(self, packs: list[Pack], *, training: bool) -> list[Pack]:
        """Enough packs for this process to take part in every collective operation."""
        needed = int(training)  # gradients are combined in a backward pass
        if self.lockstep:
            needed = self.world.all_reduce_max(len(packs))
        return packs + [filler_pack() for _ in range(needed - len(packs))]

    def accumulating(self, *, last: bool) -> AbstractContextManager[Any]:
        """Wraps one pack's forward and backward pass."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        # Gradients are averaged over processes, and each loss is already a share of the whole step's.
        self.loss_scaler.scale(loss * self.world.size).backward()

    def clip(self) -> float:
        """Returns the gradient's norm before clipping."""
        self.loss_scaler.unscale_(self.optimizer)
        limit = self.spec.optimizer.max_grad_norm or torch.inf
        norm = nn.utils.clip_grad_norm_(self.parameters.values(), limit)
        return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)

    @property
    def skips_overflows(self) -> bool:
        return self.loss_scaler.is_enabled() and self.loss_scaler.get_scale() > 1

    def update(self, lr: float) -> None:
        set_learning_rate(self.optimizer, lr)
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()
        self.optimizer.zero_grad()

    def final_weights(self) -> dict[str, Tensor] | None:
        """What `save_pretrained` needs in place of the model's own state dict. Every process calls it."""
        return None
