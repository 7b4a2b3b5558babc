"""Shards a model with FSDP2. Only the first process reads the weights; the others receive their slices."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from runner.core.errors import RunFailed


def load_device(rank: int) -> torch.device:
    """Where to load a model that `shard` will be given."""
    return torch.device("cpu" if rank == 0 else "meta")


def shard(root: nn.Module, device: torch.device, dtype: torch.dtype, *, cpu_offload: bool) -> None:
    """Each decoder layer is gathered by itself, in `dtype`. Gradients are reduced in fp32."""
    _share_quantization_states(root, device)
    loaded = {name: parameter.detach() for name, parameter in root.named_parameters()}
    buffers = {name: _broadcast(buffer, device) for name, buffer in root.named_buffers()}
    _empty(root)

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    options: dict[str, Any] = {
        "mesh": mesh,
        "reshard_after_forward": True,
        "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if cpu_offload else OffloadPolicy(),
    }
    for module in reversed(list(root.modules())):
        if isinstance(module, GradientCheckpointingLayer) or module is root:
            fully_shard(module, **options)
    root.to_empty(device="cpu" if cpu_offload else device)

    with torch.no_grad():
        for name, parameter in root.named_parameters():
            if not isinstance(parameter, DTensor) or parameter.device_mesh.size() != dist.get_world_size():
                raise RunFailed(f"hardware.strategy=fsdp was asked for, and {name} is not sharded over all processes.")
            whole = _on(loaded.pop(name), device)
            parameter.to_local().copy_(distribute_tensor(whole, mesh, parameter.placements).to_local())
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(root.get_submodule(owner), attribute, buffer)


def _on(tensor: Tensor, device: torch.device) -> Tensor:
    plain = tensor.as_subclass(Tensor)
    return (
        torch.empty(plain.shape, dtype=plain.dtype, device=device) if plain.is_meta else plain.to(device).contiguous()
    )


def _broadcast(tensor: Tensor, device: torch.device) -> Tensor:
    tensor = _on(tensor, device)
    dist.broadcast(tensor, 0)
    return tensor


def _empty(root: nn.Module) -> None:
    """Puts plain parameters without data in place of all, so that FSDP does not move a whole layer to the device."""
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for module in root.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in replacements:
                empty = torch.empty(old.shape, dtype=old.dtype, device="meta")
                replacements[old] = nn.Parameter(empty, old.requires_grad)
            setattr(module, name, replacements[old])


def _share_quantization_states(root: nn.Module, device: torch.device) -> None:
    """A 4-bit layer's scales are not a parameter. Every process keeps them whole, on the layer."""
    layers: list[Any] = [module for module in root.modules() if hasattr(module, "quant_storage")]
    if not layers:
        return
    from bitsandbytes.functional import QuantState

    for layer in layers:
        message = [layer.weight.quant_state.as_dict(packed=True) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(message, 0)
        layer.quant_state = QuantState.from_dict(message[0], device)
