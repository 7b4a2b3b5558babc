"""DeepSpeed's settings and state, for both engines."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.errors import RunFailed
from runner.engines.parallel.state import optimizer_entries
from runner.engines.parallel.world import World
from runner.runs.checkpoints import Checkpoint
from runner.specs.training import StrategySpec

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
BACKENDS = {"cuda": "nccl", "cpu": "gloo"}


def deepspeed_config(spec: StrategySpec) -> dict[str, Any]:
    """Return the settings that DeepSpeed's engine is started with."""
    hardware = spec.hardware
    zero: dict[str, Any] = {"stage": int(hardware.strategy[-1])}
    if hardware.device == "cpu":  # the default bucket takes 2 GB, whatever the model
        zero["reduce_bucket_size"] = 1 << 22
    if hardware.strategy == "zero3":
        # Prefetching follows the last pass's order of modules, and the reference's pass skips the adapter's.
        zero |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
    if hardware.cpu_offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if hardware.cpu_offload and hardware.strategy == "zero3":
        zero["offload_param"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": spec.optimizer.max_grad_norm,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": hardware.compute_dtype == "bf16"},
        "fp16": {"enabled": hardware.compute_dtype == "fp16"},
    }


def set_up_deepspeed(spec: StrategySpec, world: World) -> Any:
    """Initialise DeepSpeed, before the model loads.

    Under ZeRO-3, transformers loads each weight straight into its shards for as long as the returned object lives.
    Returns None where weights are loaded in full.
    """
    os.environ["DS_ACCELERATOR"] = world.device.type
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    # DeepSpeed logs to standard output. Its messages belong in train.log, where transformers' go.
    logging.getLogger("DeepSpeed").handlers = logging.getLogger("transformers").handlers
    deepspeed.init_distributed(BACKENDS[world.device.type])
    # A weight has to be whole to be quantized or merged. It is sharded once DeepSpeed's engine starts.
    if spec.hardware.strategy == "zero3" and not spec.loads_whole_weights:
        return HfDeepSpeedConfig(deepspeed_config(spec))
    return None


def start_engine(module: nn.Module, optimizer: torch.optim.Optimizer | None, settings: dict[str, Any]) -> Any:
    """Return DeepSpeed's engine around `module`, after checking that it is sharded as `settings` ask."""
    import deepspeed

    # DeepSpeed casts buffers along with the weights, and rotary frequencies are too coarse in 16 bits.
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers() if buffer.dtype == torch.float32}
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)[0]
    for name, buffer in buffers.items():
        module.get_buffer(name).data = buffer.to(engine.device)

    stage = settings["zero_optimization"]["stage"]
    has_unsharded_weights = stage == 3 and not all(hasattr(parameter, "ds_id") for parameter in module.parameters())
    if engine.zero_optimization_stage() != stage or has_unsharded_weights:
        raise RunFailed(f"hardware.strategy=zero{stage} was asked for, and DeepSpeed did not shard the model that way.")
    return engine


def gather_zero_tensor(tensor: Tensor) -> Tensor:
    """Return a full copy of a ZeRO parameter on the CPU, from the fp32 master where there is one."""
    import deepspeed

    if tensor.requires_grad:
        master = deepspeed.utils.safe_get_full_fp32_param(tensor)
        if master is not None:
            return master.detach().cpu().clone()
    with deepspeed.zero.GatheredParameters([tensor]):
        return tensor.detach().cpu().clone()


@dataclass
class DeepSpeedState:
    """The `TrainingState` under DeepSpeed. It has `OptimizerState`'s names, so checkpoints suit any strategy."""

    engine: Any
    parameters: Mapping[str, nn.Parameter]
    world: World

    def __post_init__(self) -> None:
        """Create AdamW's moments ahead of the first step under ZeRO-2."""
        # ZeRO-2 looks for the moments once, after its first parameter group's update, when the second has none yet.
        if isinstance(self._optimizer, torch.optim.AdamW) and self.engine.zero_optimization_stage() == 2:
            self._create_moments(0)

    @property
    def _optimizer(self) -> torch.optim.Optimizer:
        """Return the torch optimizer inside DeepSpeed's."""
        return self.engine.basic_optimizer

    def export(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that this process is to write.

        DeepSpeed's slices cut across weights, so each tensor is gathered, and goes to whoever has written least.
        """
        written = [0] * self.world.size
        for name, tensor in self._gather_tensors():
            writer = written.index(min(written))
            written[writer] += tensor.nbytes
            if writer == self.world.rank:
                yield name, tensor

    def _gather_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor of the state in full, on every process."""
        from deepspeed.utils import safe_get_full_optimizer_state

        step_counts = [state["step"] for state in self._optimizer.state.values() if "step" in state]
        for name, parameter in self.parameters.items():
            yield f"weights/{name}", gather_zero_tensor(parameter)
            if step_counts:
                for key in ADAM_MOMENTS:
                    yield f"optimizer/{name}/{key}", safe_get_full_optimizer_state(parameter, key).cpu().clone()
                yield f"optimizer/{name}/step", torch.tensor(float(step_counts[0]))
        if self.engine.fp16_enabled():
            yield "loss_scale/scale", torch.tensor(float(self.engine.optimizer.loss_scaler.cur_scale))

    @torch.no_grad()
    def restore(self, tensors: Checkpoint) -> None:
        """Load the weights, Adam's state and the loss scale from the checkpoint into DeepSpeed's shards."""
        import deepspeed
        from deepspeed.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state

        if self.engine.fp16_enabled() and "loss_scale/scale" in tensors:
            self.engine.optimizer.loss_scaler.cur_scale = float(tensors["loss_scale/scale"])
        entries = optimizer_entries(tensors)
        if entries:
            first_entry = next(iter(entries.values()))
            self._create_moments(float(tensors[first_entry["step"]]))
        readers = itertools.cycle(range(self.world.size))

        def read_and_broadcast(name: str, shape: torch.Size) -> Tensor:
            """Return a tensor of the checkpoint, which the processes take turns to read and send to the others."""
            reader = next(readers)
            value = torch.empty(shape, device=self.engine.device)
            if reader == self.world.rank:
                value.copy_(tensors[name])
            torch.distributed.broadcast(value, reader)
            return value

        for name, parameter in self.parameters.items():
            shape = getattr(parameter, "ds_shape", parameter.shape)
            value = read_and_broadcast(f"weights/{name}", shape)
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                parameter.copy_(value)
            safe_set_full_fp32_param(parameter, value)
            if name in entries:
                for key in ADAM_MOMENTS:
                    safe_set_full_optimizer_state(parameter, read_and_broadcast(entries[name][key], shape), key)

    def _create_moments(self, step: float) -> None:
        """Create Adam's state now. Adam would wait for its first step, and DeepSpeed only fills state that exists."""
        zero = self.engine.optimizer
        is_stage_3 = self.engine.zero_optimization_stage() == 3
        if is_stage_3:
            shards = zero.fp32_partitioned_groups_flat
        else:
            shards = zero.single_partition_of_fp32_groups
        for shard in shards:
            state = self._optimizer.state[shard]
            state["step"] = torch.tensor(float(step), device=shard.device)
            state.update({key: torch.zeros_like(shard) for key in ADAM_MOMENTS if key not in state})
        if not is_stage_3:
            zero._lazy_init_hp_params_optimizer_state()
