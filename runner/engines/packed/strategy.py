"""How the model and its optimizer are spread over processes."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.config.schema import RunConfig
from runner.data.packing import Pack, filler_pack
from runner.engines.optimizers import make_optimizer, trained_parameters
from runner.engines.state import OptimizerState, TrainingState
from runner.engines.world import World
from runner.models.probe import probe
from runner.models.scorer import Scorer


class Replicated:
    """Every process holds the whole model, and DDP sums the gradients."""

    # Whether every forward pass is a collective operation, so that all processes must make equally many.
    lockstep = False

    def __init__(self, config: RunConfig, world: World, scorer: Scorer) -> None:
        self.world, self.scorer = world, scorer
        self.max_grad_norm = config.train.max_grad_norm
        has_unused = probe(scorer)
        self.module: nn.Module = scorer
        if world.size > 1:
            # Every process starts from the same files and seed, so there is nothing to broadcast.
            self.module = DistributedDataParallel(
                scorer,
                init_sync=False,
                forward_sync_buffers=False,
                find_unused_parameters=has_unused,
                gradient_as_bucket_view=True,
            )
        self.parameters = trained_parameters(scorer.model)
        self.optimizer = make_optimizer(config, scorer.model)
        self.loss_scaler = torch.amp.GradScaler(world.device.type, enabled=scorer.dtype == torch.float16)
        self.state: TrainingState = OptimizerState(self.parameters, self.optimizer, world.device, self.loss_scaler)

    def with_fillers(self, packs: list[Pack], *, training: bool) -> list[Pack]:
        """Enough packs for this process to take part in every collective operation."""
        return packs or ([filler_pack()] if training else [])

    def accumulating(self, *, last: bool) -> AbstractContextManager[None]:
        """Wraps one pack's forward and backward pass."""
        return self.module.no_sync() if isinstance(self.module, DistributedDataParallel) and not last else nullcontext()

    def backward(self, loss: Tensor, *, last: bool) -> None:
        # DDP averages over processes, and each loss is already a share of the whole step's.
        self.loss_scaler.scale(loss * self.world.size).backward()

    def clip(self) -> float:
        """Returns the gradient's norm before clipping."""
        self.loss_scaler.unscale_(self.optimizer)
        return float(nn.utils.clip_grad_norm_(self.parameters.values(), self.max_grad_norm or torch.inf))

    @property
    def skips_overflows(self) -> bool:
        return self.loss_scaler.is_enabled() and self.loss_scaler.get_scale() > 1

    def final_weights(self) -> dict[str, Tensor] | None:
        """What `save_pretrained` needs in place of the model's own state dict. Every process calls it."""
        return None

    def update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()
        self.optimizer.zero_grad()
