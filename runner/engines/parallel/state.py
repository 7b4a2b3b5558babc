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


class TrainingState(Protocol):
    """Names are `weights/PARAMETER`, `optimizer/PARAMETER/KEY` and `loss_scale/KEY`. Every process makes each call."""

    def export(self) -> Iterator[tuple[str, Tensor]]:
        """What this process is to write, one tensor at a time: on the CPU, or sharded as it is."""

    def restore(self, checkpoint: Checkpoint) -> None: ...


def whole(tensor: Tensor, device: torch.device) -> Tensor:
    tensor = tensor.detach()
    return (tensor.to(device).full_tensor() if isinstance(tensor, DTensor) else tensor).cpu().contiguous()  # type: ignore[attr-defined]


def gathered_weights(model: nn.Module, gather: Callable[[Tensor], Tensor], keep: bool) -> dict[str, Tensor]:
    """What a sharded model saves: its trained weights, and its buffers if it is not an adapter. Empty unless `keep`."""
    is_adapter = hasattr(model, "peft_config")
    saved = model.state_dict(keep_vars=True) if not is_adapter else dict(model.named_parameters(remove_duplicate=False))
    once: dict[int, Tensor] = {}  # tied weights stay tied
    weights = {}
    for name, tensor in saved.items():
        if is_adapter and not tensor.requires_grad:
            continue
        if id(tensor) not in once:
            value = gather(tensor)
            once[id(tensor)] = value if keep else torch.empty(0)
        weights[name] = once[id(tensor)]
    return weights if keep else {}


def optimizer_entries(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, str]]:
    """For each parameter, the names in `tensors` of its optimizer state, by key."""
    entries: dict[str, dict[str, str]] = {}
    for name in tensors:
        if name.startswith("optimizer/"):
            _, parameter, key = name.split("/")
            entries.setdefault(parameter, {})[key] = name
    return entries


def _local(tensor: Tensor) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass
class OptimizerState:
    """For a torch, bitsandbytes or torchao optimizer over plain or FSDP2 parameters."""

    parameters: Mapping[str, nn.Parameter]
    optimizer: torch.optim.Optimizer
    world: World
    loss_scaler: Any = None

    @property
    def _has_low_bit_tensors(self) -> bool:
        return type(self.optimizer).__module__.startswith("torchao.")

    def _raw_name(self, name: str, key: str, part: str) -> str:
        """torchao's codes and scales depend on how a weight is cut, and make a resume exact where it is cut alike."""
        is_sharded = isinstance(self.parameters[name], DTensor)
        return f"low_bit/{f'{self.world.rank}of{self.world.size}' if is_sharded else 'whole'}/{name}/{key}/{part}"

    def export(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor, is_own in self._tensors():
            if isinstance(tensor, DTensor):
                yield name, tensor
            elif is_own or self.world.is_first:  # a copy, as bitsandbytes' parameters share one quantization table
                yield name, tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def _tensors(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Each with whether this process alone has it."""
        for name, parameter in self.parameters.items():
            yield f"weights/{name}", parameter.detach(), False
            for key, value in sorted(self.optimizer.state.get(parameter, {}).items()):
                if value is not None and self._has_low_bit_tensors and hasattr(local := _local(value), "codes"):
                    for part in ("codes", "scale"):
                        yield self._raw_name(name, key, part), getattr(local, part), isinstance(value, DTensor)
                    value = torch.empty_like(parameter, requires_grad=False)
                    _local(value).copy_(local.dequantize())
                if value is not None:
                    yield f"optimizer/{name}/{key}", torch.as_tensor(value), False
        for key, value in self.loss_scaler.state_dict().items() if self.loss_scaler else ():
            dtype = torch.float64 if isinstance(value, float) else None
            yield f"loss_scale/{key}", torch.tensor(value, dtype=dtype), False

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        entries = optimizer_entries(checkpoint)
        if entries and ("state1" in next(iter(entries.values()))) != hasattr(self.optimizer, "get_state_buffer"):
            raise Refusal(
                f"The 8-bit optimizer state in {checkpoint.path} has one form under hardware.strategy=fsdp and another "
                "under ddp. Continue under the strategy that saved it."
            )
        if entries and self._has_low_bit_tensors:
            self._create_state()
        tensors = ChainMap(self._read_sharded(checkpoint, entries), checkpoint)  # type: ignore[arg-type]
        for name, parameter in self.parameters.items():
            parameter.copy_(tensors[f"weights/{name}"])
            state = self.optimizer.state[parameter]
            if name not in entries:
                state.clear()
            for key, stored in entries.get(name, {}).items():
                if not self._has_low_bit_tensors:
                    state[key] = self._placed(key, tensors[stored], parameter)
                    continue
                local = _local(state[key])
                local.copy_(_local(tensors[stored]).to(local.device))
                for part in ("codes", "scale") if self._raw_name(name, key, "codes") in checkpoint else ():
                    getattr(local, part).copy_(checkpoint[self._raw_name(name, key, part)])
        scale = {name.partition("/")[2]: tensors[name].item() for name in checkpoint if name.startswith("loss_scale/")}
        if scale and self.loss_scaler:
            self.loss_scaler.load_state_dict(self.loss_scaler.state_dict() | scale)

    def _read_sharded(self, checkpoint: Checkpoint, entries: dict[str, dict[str, str]]) -> dict[str, Tensor]:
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
        """An optimizer makes its state in its first step. The weights that this moves are restored afterwards."""
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _placed(self, key: str, value: Tensor, parameter: Tensor) -> Tensor | int:
        allocate = getattr(self.optimizer, "get_state_buffer", None)  # bitsandbytes pages only what it allocates
        if allocate and key in ("state1", "state2"):
            return allocate(parameter, dtype=value.dtype).copy_(value)
        return int(value) if allocate and key == "step" else value.to(parameter.device)
