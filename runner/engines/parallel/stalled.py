"""Reads the training state of processes that are stalled in a collective, which one of them will never join.

The device's process groups are unusable by then, so whatever has to be exchanged goes over a group on the host.
"""

import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from runner.engines.parallel.deepspeed import ADAM_MOMENTS, DeepSpeedState
from runner.engines.parallel.state import OptimizerState, TrainingState
from runner.engines.parallel.world import World


def release_device(device: torch.device, state: TrainingState, other_groups: list[Any]) -> None:
    """Abort the collectives that block a GPU, and wait until it is idle. No collective works on it afterwards.

    A copy to the host would otherwise queue behind them for ever. What they were to produce is garbage, so the caller
    must see to it that no update follows. A CPU needs none of this.
    """
    if device.type != "cuda":
        return
    groups: list[Any] = [dist.group.WORLD, *other_groups, *_groups_of(state)]
    # All at once, since aborting one NCCL communicator may wait for the kernels of another.
    threads = [threading.Thread(target=group.abort, daemon=True) for group in dict.fromkeys(groups)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize(device)


def _groups_of(state: TrainingState) -> list[Any]:
    """Return the process groups over which the state is sharded."""
    if isinstance(state, DeepSpeedState):
        return [state.engine.data_parallel_group, state.engine.seq_data_parallel_group]
    assert isinstance(state, OptimizerState)
    return [weight.device_mesh.get_group() for weight in state.parameters.values() if isinstance(weight, DTensor)]


def export_on_host(state: TrainingState, world: World) -> Iterator[tuple[str, Tensor]]:
    """Yield what `state.export` would, with no collective but those of the host group of `world`."""
    if isinstance(state, DeepSpeedState):
        return _export_zero(state, world)
    assert isinstance(state, OptimizerState)
    return replace(state, world=world).export()


def _export_zero(state: DeepSpeedState, world: World) -> Iterator[tuple[str, Tensor]]:
    """Yield this process's share of the state's whole tensors. The processes take turns to receive a parameter's."""
    engine = state.engine
    optimizer_state = engine.basic_optimizer.state
    step_counts = [entry["step"] for entry in optimizer_state.values() if "step" in entry]
    slices = _zero_slices(engine, list(state.parameters.values()))

    for index, (name, parameter) in enumerate(state.parameters.items()):
        local: dict[str, Tensor] = {}
        if parameter in slices:
            flat, span = slices[parameter]
            local[f"weights/{name}"] = flat.detach()[span].to("cpu", copy=True)
            if step_counts:
                for key in ADAM_MOMENTS:
                    local[f"optimizer/{name}/{key}"] = optimizer_state[flat][key][span].to("cpu", copy=True)

        pieces = [piece for piece in world.gather_on(index % world.size, local) if piece]
        if not pieces:  # another process writes it
            continue
        shape = getattr(parameter, "ds_shape", parameter.shape)
        for key in pieces[0]:
            yield key, torch.cat([piece[key] for piece in pieces])[: shape.numel()].view(shape)  # ZeRO-3 pads the end
        if step_counts:
            yield f"optimizer/{name}/step", torch.tensor(float(step_counts[0]))

    if engine.fp16_enabled() and world.is_first:
        yield "loss_scale/scale", torch.tensor(float(engine.optimizer.loss_scaler.cur_scale))


def _zero_slices(engine: Any, parameters: list[nn.Parameter]) -> dict[nn.Parameter, tuple[Tensor, slice]]:
    """Return, for each parameter of which this process has a part, its flat fp32 shard and the part's place in it."""
    zero = engine.optimizer
    slices = {}
    if engine.zero_optimization_stage() == 3:
        for parameter in parameters:
            group, start, length = zero.grad_position[zero.get_param_id(parameter)]
            slices[parameter] = (zero.fp32_partitioned_groups_flat[group], slice(start, start + length))
        return slices

    by_name = {engine.param_names[parameter]: parameter for parameter in parameters}
    mappings = zero.state_dict()["param_slice_mappings"]
    for flat, places in zip(zero.single_partition_of_fp32_groups, mappings, strict=True):
        for name, place in places.items():
            slices[by_name[name]] = (flat, slice(place.start, place.start + place.numel))
    return slices
