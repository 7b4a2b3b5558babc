"""Trained weights and optimizer state as tensors by name, which any strategy or engine can read back."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from runner.core.errors import Refusal
from runner.engines.parallel.world import World
from runner.runs.checkpoints import Checkpoint

LOW_BIT_PARTS = ("codes", "scale")  # the attributes of torchao's quantized tensors


class TrainingState(Protocol):
    """What a checkpoint holds of a model and its optimizer. Every process makes each call.

    Names are `weights/PARAMETER`, `optimizer/PARAMETER/KEY` and `loss_scale/KEY`.
    """

    def export(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what this process is to write, one tensor at a time: on the CPU, or sharded as it is."""

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the weights, the optimizer's state and the loss scale from the checkpoint."""


def gather_fsdp_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor in full on the CPU. A sharded one is gathered on `device`."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.to(device).full_tensor()  # type: ignore[attr-defined]
    return tensor.cpu().contiguous()


def gather_state_dict(model: nn.Module, gather: Callable[[Tensor], Tensor], keep: bool) -> dict[str, Tensor]:
    """Return what a sharded model saves: an adapter's trained weights, or all weights and buffers.

    Every process has to call `gather` on each tensor. Those without `keep` drop the results, and get an empty dict.
    """
    tensors: dict[str, Tensor]
    if hasattr(model, "peft_config"):
        parameters = model.named_parameters(remove_duplicate=False)
        tensors = {name: parameter for name, parameter in parameters if parameter.requires_grad}
    else:
        tensors = model.state_dict(keep_vars=True)

    gathered: dict[int, Tensor] = {}  # by id, so that tied weights stay tied
    for tensor in tensors.values():
        if id(tensor) not in gathered:
            gathered[id(tensor)] = gather(tensor)
            if not keep:
                gathered[id(tensor)] = torch.empty(0)
    if not keep:
        return {}
    return {name: gathered[id(tensor)] for name, tensor in tensors.items()}


def optimizer_entries(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, str]]:
    """Index a checkpoint's optimizer tensors, as {parameter name: {state key: tensor name}}."""
    entries: dict[str, dict[str, str]] = {}
    for name in tensors:
        if name.startswith("optimizer/"):
            _, parameter, key = name.split("/")
            entries.setdefault(parameter, {})[key] = name
    return entries


def _local_shard(tensor: Tensor) -> Any:
    """Return this process's slice of a sharded tensor, or a plain tensor as it is."""
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    return tensor


@dataclass
class OptimizerState:
    """The `TrainingState` of a torch, bitsandbytes or torchao optimizer over plain or FSDP2 parameters."""

    parameters: Mapping[str, nn.Parameter]
    optimizer: torch.optim.Optimizer
    world: World
    loss_scaler: Any = None

    @property
    def _has_low_bit_tensors(self) -> bool:
        """True for torchao's optimizers, whose moments are stored as codes and scales."""
        return type(self.optimizer).__module__.startswith("torchao.")

    def _low_bit_name(self, name: str, key: str, part: str) -> str:
        """Return the name under which torchao's codes or scales are stored.

        They depend on how a weight is sharded, and make a resume exact where it is sharded in the same way.
        """
        piece = "whole"
        if isinstance(self.parameters[name], DTensor):
            piece = f"{self.world.rank}of{self.world.size}"
        return f"low_bit/{piece}/{name}/{key}/{part}"

    def export(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the named tensors that this process writes: its shards, and on rank 0 the replicated tensors too."""
        for name, tensor, is_only_here in self._named_tensors():
            if isinstance(tensor, DTensor):
                yield name, tensor
            elif is_only_here or self.world.is_first:
                # A copy, as bitsandbytes' parameters share one quantization table.
                yield name, tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def _named_tensors(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Yield the weights, optimizer state and loss scale as (name, tensor, whether only this process has it)."""
        for name, parameter in self.parameters.items():
            yield f"weights/{name}", parameter.detach(), False
            for key, value in sorted(self.optimizer.state.get(parameter, {}).items()):
                if value is None:
                    continue
                if self._has_low_bit_tensors and hasattr(_local_shard(value), "codes"):
                    quantized = _local_shard(value)
                    for part in LOW_BIT_PARTS:
                        yield self._low_bit_name(name, key, part), getattr(quantized, part), isinstance(value, DTensor)
                    # Also in full precision, for a resume that shards differently.
                    value = torch.empty_like(parameter, requires_grad=False)
                    _local_shard(value).copy_(quantized.dequantize())
                yield f"optimizer/{name}/{key}", torch.as_tensor(value), False

        if self.loss_scaler:
            for key, value in self.loss_scaler.state_dict().items():
                dtype = None
                if isinstance(value, float):
                    dtype = torch.float64
                yield f"loss_scale/{key}", torch.tensor(value, dtype=dtype), False

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the weights, the optimizer's state and the loss scale from the checkpoint.

        Refuse state that bitsandbytes saved if the optimizer is not from bitsandbytes, and the reverse.
        """
        entries = optimizer_entries(checkpoint)
        if entries:
            saved_by_bitsandbytes = "state1" in next(iter(entries.values()))
            if saved_by_bitsandbytes != hasattr(self.optimizer, "get_state_buffer"):
                raise Refusal(
                    f"The 8-bit optimizer state in {checkpoint.path} has one form under hardware.strategy=fsdp and "
                    "another under ddp. Continue under the strategy that saved it."
                )
            if self._has_low_bit_tensors:
                self._create_state()

        tensors = ChainMap(self._read_sharded(checkpoint, entries), checkpoint)  # type: ignore[arg-type]
        for name, parameter in self.parameters.items():
            parameter.copy_(tensors[f"weights/{name}"])
            state = self.optimizer.state[parameter]
            if name not in entries:
                state.clear()
            for key, stored in entries.get(name, {}).items():
                if not self._has_low_bit_tensors:
                    state[key] = self._as_state_value(key, tensors[stored], parameter)
                    continue
                local = _local_shard(state[key])
                local.copy_(_local_shard(tensors[stored]).to(local.device))
                if self._low_bit_name(name, key, "codes") in checkpoint:
                    for part in LOW_BIT_PARTS:
                        getattr(local, part).copy_(checkpoint[self._low_bit_name(name, key, part)])

        scale = {name.partition("/")[2]: tensors[name].item() for name in checkpoint if name.startswith("loss_scale/")}
        if scale and self.loss_scaler:
            self.loss_scaler.load_state_dict(self.loss_scaler.state_dict() | scale)

    def _read_sharded(self, checkpoint: Checkpoint, entries: dict[str, dict[str, str]]) -> dict[str, Tensor]:
        """Read this process's slices of the sharded parameters and their moments, and return them by name.

        The parameters are overwritten in place.
        """
        targets: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            if isinstance(parameter, DTensor):
                targets[f"weights/{name}"] = parameter.detach()
                moments = (stored for key, stored in entries.get(name, {}).items() if key != "step")
                targets |= {stored: torch.empty_like(parameter) for stored in moments}
        if targets:
            checkpoint.read_into(targets)
        return targets

    def _create_state(self) -> None:
        """Make the optimizer allocate its state, by a step on zero gradients. The caller must restore the weights."""
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _as_state_value(self, key: str, value: Tensor, parameter: Tensor) -> Tensor | int:
        """Return a stored tensor in the form and on the device that the optimizer expects for this key."""
        allocate = getattr(self.optimizer, "get_state_buffer", None)  # bitsandbytes pages only what it allocates
        if allocate and key in ("state1", "state2"):
            return allocate(parameter, dtype=value.dtype).copy_(value)
        if allocate and key == "step":
            return int(value)
        return value.to(parameter.device)
