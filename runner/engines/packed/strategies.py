"""How the packed engine spreads the model and its optimizer over processes: DDP, FSDP2 or DeepSpeed's ZeRO."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runner.core.pack import Pack, filler_pack
from runner.engines.optimizers import make_optimizer, set_learning_rate, trained_parameters
from runner.engines.packed.passes import PassWatch
from runner.engines.parallel.deepspeed import (
    DeepSpeedState,
    deepspeed_config,
    gather_zero_tensor,
    set_up_deepspeed,
    start_engine,
)
from runner.engines.parallel.fsdp import load_device, shard
from runner.engines.parallel.state import OptimizerState, TrainingState, gather_fsdp_tensor, gather_state_dict
from runner.engines.parallel.world import World
from runner.scoring.probe import probe
from runner.scoring.scorer import Scorer
from runner.specs.training import StrategySpec


class Strategy:
    """The base class for distributing a model and its optimizer over processes. It is made before the model loads.

    This class steps a torch optimizer, and each subclass wraps or shards the model.
    """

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
        self.passes = PassWatch()  # of the policy and of a frozen copy

    @property
    def load_device(self) -> torch.device | None:
        """Return the device to load the model on, or None if DeepSpeed places it."""
        return self.world.device

    def prepare(self, scorer: Scorer) -> None:
        """Wrap or shard the policy, probe for its layout, and make its optimizer."""
        raise NotImplementedError

    def place_frozen(self, scorer: Scorer) -> nn.Module:
        """Return the module to call for a model that is not trained. By default that is the scorer, unchanged."""
        self.passes.watch(scorer)
        return scorer

    def _set_up_optimizer(self) -> None:
        """Make the optimizer, the fp16 loss scaler, and the state that checkpoints hold."""
        model = self.scorer.model
        device = self.world.device
        self.parameters = trained_parameters(model)
        self.optimizer = make_optimizer(self.spec.optimizer, model)
        self.loss_scaler = torch.amp.GradScaler(device.type, enabled=self.scorer.dtype == torch.float16)
        self.state = OptimizerState(self.parameters, self.optimizer, self.world, self.loss_scaler)

    def with_fillers(self, packs: list[Pack], *, training: bool) -> list[Pack]:
        """Return the packs, with enough empty ones for this process to join every collective operation."""
        needed = int(training)  # gradients are combined in a backward pass
        if self.lockstep:
            needed = self.world.all_reduce_max(len(packs))
        return packs + [filler_pack() for _ in range(needed - len(packs))]

    def accumulating(self, *, last: bool) -> AbstractContextManager[Any]:
        """Return the context for one pack's forward and backward pass. The `last` one synchronizes gradients."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of `loss`, which is a share of the whole step's."""
        # Gradients are averaged over processes, and each loss is already a share of the whole step's.
        self.loss_scaler.scale(loss * self.world.size).backward()

    def clip(self) -> float:
        """Clip the gradient, and return its norm before clipping."""
        self.loss_scaler.unscale_(self.optimizer)
        limit = self.spec.optimizer.max_grad_norm or torch.inf
        norm = nn.utils.clip_grad_norm_(self.parameters.values(), limit)
        if hasattr(norm, "full_tensor"):  # under FSDP
            norm = norm.full_tensor()
        return float(norm)

    @property
    def skips_overflows(self) -> bool:
        """True if fp16's loss scaling will skip a step whose gradient is not finite."""
        return self.loss_scaler.is_enabled() and self.loss_scaler.get_scale() > 1

    def update(self, lr: float) -> None:
        """Step the optimizer at this learning rate, and clear the gradients."""
        set_learning_rate(self.optimizer, lr)
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()
        self.optimizer.zero_grad()

    def gather_weights(self) -> dict[str, Tensor] | None:
        """Gather and return a sharded model's current state dict, or return None if it is not sharded.

        The result is for `save_pretrained`. Every process calls this.
        """
        return None


class DdpStrategy(Strategy):
    """Every process holds the whole model, and DDP combines the gradients."""

    def prepare(self, scorer: Scorer) -> None:
        """Probe for the layout, wrap the scorer in DDP if there are several processes, and make the optimizer."""
        self.scorer = scorer
        self.module = scorer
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
        self.passes.watch(scorer)
        self._set_up_optimizer()

    def accumulating(self, *, last: bool) -> AbstractContextManager[Any]:
        """Return DDP's `no_sync` context for every pack but the last."""
        if isinstance(self.module, DistributedDataParallel) and not last:
            return self.module.no_sync()
        return nullcontext()


class FsdpStrategy(Strategy):
    """FSDP2: each process holds a slice of every weight, gradient and optimizer state."""

    lockstep = True

    @property
    def load_device(self) -> torch.device:
        """Return the CPU on rank 0, which alone reads the weights, and the meta device elsewhere."""
        return load_device(self.world.rank)

    def prepare(self, scorer: Scorer) -> None:
        """Shard the policy with FSDP2, probe for its layout, and make its optimizer."""
        self.scorer = scorer
        self.module = scorer
        self.place_frozen(scorer)
        probe(scorer)
        self.passes.begin_phase(may_sample=True)
        self._set_up_optimizer()

    def place_frozen(self, scorer: Scorer) -> nn.Module:
        """Shard the scorer in place with FSDP2, and return it."""
        shard(scorer, self.world.device, scorer.dtype, cpu_offload=self.spec.hardware.cpu_offload)
        return super().place_frozen(scorer)

    def gather_weights(self) -> dict[str, Tensor]:
        """Gather the state dict from FSDP's shards. Ranks other than 0 get an empty dict."""
        return gather_state_dict(
            self.scorer.model, lambda tensor: gather_fsdp_tensor(tensor, self.world.device), self.world.is_first
        )


class ZeroStrategy(Strategy):
    """DeepSpeed: ZeRO-2 shards gradients and optimizer state, and ZeRO-3 the weights too."""

    # ZeRO-2 reduces gradients in every backward pass, so it too needs equally many packs on each process.
    lockstep = True

    def __init__(self, spec: StrategySpec, world: World) -> None:
        super().__init__(spec, world)
        self.per_module_weights = spec.hardware.strategy == "zero3"
        self._sharded_loading = set_up_deepspeed(spec, world)

    @property
    def load_device(self) -> torch.device | None:
        """Return this process's device, or None if ZeRO-3 loads the weights straight into their shards."""
        if self._sharded_loading:
            return None
        return self.world.device

    def prepare(self, scorer: Scorer) -> None:
        """Start DeepSpeed's engine on the policy and a new optimizer, and probe for the layout."""
        self.scorer = scorer
        self.parameters = trained_parameters(scorer.model)
        if not self.per_module_weights:
            probe(scorer)
        self.engine = self._start_engine(scorer, make_optimizer(self.spec.optimizer, scorer.model))
        self.module = self.engine
        if self.per_module_weights:
            probe(scorer, with_gradients=False)
        self.passes.watch(scorer)
        self.state = DeepSpeedState(self.engine, self.parameters, self.world)

    def place_frozen(self, scorer: Scorer) -> nn.Module:
        """Return a frozen model in a DeepSpeed engine under ZeRO-3, or cast in place to its dtype under ZeRO-2."""
        self.passes.watch(scorer)
        if self.per_module_weights:
            return self._start_engine(scorer, None)
        for parameter in scorer.parameters():  # as DeepSpeed holds the policy's
            parameter.data = parameter.data.to(scorer.dtype)
        return scorer

    def _start_engine(self, scorer: Scorer, optimizer: torch.optim.Optimizer | None) -> Any:
        """Return DeepSpeed's engine around the scorer. A frozen model has no optimizer."""
        import deepspeed

        engine = start_engine(scorer, optimizer, deepspeed_config(self.spec))
        if self.per_module_weights and scorer.head is not None:
            # The head's weight is read without calling its module, so the scorer has to ask for it.
            for parameter in scorer.plain_model.get_output_embeddings().parameters():
                deepspeed.zero.register_external_parameter(scorer, parameter)
        return engine

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        """Tell DeepSpeed whether the block's backward pass is the last of the step."""
        self.engine.set_gradient_accumulation_boundary(last)
        yield

    def backward(self, loss: Tensor) -> None:
        """Run DeepSpeed's backward pass, with the loss scaled to undo the averaging over processes."""
        self.engine.backward(loss * self.world.size)

    def clip(self) -> float:
        """Return the gradient's norm without clipping, which DeepSpeed does in `update`.

        The norm is computed here because DeepSpeed reports it too late to stop the step.
        """
        from deepspeed.utils import safe_get_local_grad

        zero = self.engine.optimizer
        if not self.per_module_weights:
            norm = float(zero.scaled_global_norm())
            if norm >= 0:
                return norm / zero.loss_scale
            return math.inf  # DeepSpeed reports an overflow as -1
        slices = (safe_get_local_grad(parameter) for parameter in self.parameters.values())
        squares = torch.stack([part.float().square().sum() for part in slices if part is not None])
        return float(self.world.sum(squares.sum().to(self.world.device)).sqrt()) / zero.loss_scale

    @property
    def skips_overflows(self) -> bool:
        """True if DeepSpeed's fp16 loss scaling will skip a step whose gradient is not finite."""
        return self.engine.fp16_enabled() and self.engine.optimizer.loss_scale > 1

    def update(self, lr: float) -> None:
        """Take DeepSpeed's step at this learning rate, which also clips and clears the gradients."""
        set_learning_rate(self.engine.optimizer, lr)
        self.engine.step()

    def gather_weights(self) -> dict[str, Tensor]:
        """Gather the state dict from ZeRO's shards. Ranks other than 0 get an empty dict."""
        return gather_state_dict(self.scorer.model, gather_zero_tensor, self.world.is_first)
