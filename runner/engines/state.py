"""Trained weights and optimizer state as whole tensors by name, which any strategy or engine can read back."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor


class TrainingState(Protocol):
    """Names are `weights/PARAMETER`, `optimizer/PARAMETER/KEY` and `loss_scale/KEY`. Every process makes each call."""

    def export(self) -> Iterator[tuple[str, Tensor]]:
        """One CPU tensor at a time, in the same order on every process, which must all run it to its end."""

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` may read each value from disk when it is asked for."""


def whole(tensor: Tensor, device: torch.device) -> Tensor:
    tensor = tensor.detach()
    return (tensor.to(device).full_tensor() if isinstance(tensor, DTensor) else tensor).cpu().contiguous()  # type: ignore[attr-defined]


def gathered_weights(model: nn.Module, gather: Callable[[Tensor], Tensor], keep: bool) -> dict[str, Tensor]:
    """What a sharded model saves: its trained weights, and its buffers if it is not an adapter. Empty unless `keep`."""
    is_adapter = hasattr(model, "peft_config")
    saved = model.state_dict(keep_vars=True) if not is_adapter else dict(model.named_parameters())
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


def laid_out_as(value: Tensor, parameter: Tensor) -> Tensor:
    if isinstance(parameter, DTensor) and value.shape == parameter.shape:
        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value.to(parameter.device)


def optimizer_entries(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, str]]:
    """For each parameter, the names in `tensors` of its optimizer state, by key."""
    entries: dict[str, dict[str, str]] = {}
    for name in tensors:
        if name.startswith("optimizer/"):
            _, parameter, key = name.split("/")
            entries.setdefault(parameter, {})[key] = name
    return entries


@dataclass
class OptimizerState:
    """For a torch or bitsandbytes optimizer over plain or FSDP2 parameters."""

    parameters: Mapping[str, nn.Parameter]
    optimizer: torch.optim.Optimizer
    device: torch.device
    loss_scaler: Any = None

    def export(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self.parameters.items():
            yield f"weights/{name}", whole(parameter, self.device)
            for key, value in sorted(self.optimizer.state.get(parameter, {}).items()):
                if value is not None:  # cloned, as bitsandbytes' parameters share one quantization table
                    yield f"optimizer/{name}/{key}", whole(torch.as_tensor(value), self.device).clone()
        for key, value in self.loss_scaler.state_dict().items() if self.loss_scaler else ():
            yield f"loss_scale/{key}", torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        entries = optimizer_entries(tensors)
        for name, parameter in self.parameters.items():
            parameter.copy_(laid_out_as(tensors[f"weights/{name}"], parameter))
            for key, stored in entries.get(name, {}).items():
                self.optimizer.state[parameter][key] = self._placed(key, tensors[stored], parameter)
        scale = {name.partition("/")[2]: tensors[name].item() for name in tensors if name.startswith("loss_scale/")}
        if scale and self.loss_scaler:
            self.loss_scaler.load_state_dict(self.loss_scaler.state_dict() | scale)

    def _placed(self, key: str, value: Tensor, parameter: Tensor) -> Tensor | int:
        allocate = getattr(self.optimizer, "get_state_buffer", None)  # bitsandbytes pages only what it allocates
        if allocate and key in ("state1", "state2"):
            return allocate(parameter, dtype=value.dtype).copy_(value)
        return int(value) if allocate and key == "step" else laid_out_as(value.clone(), parameter)
