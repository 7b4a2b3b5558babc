"""Spares the last layer's MLP the positions that nothing reads, which are most of every prompt."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer


class UnreadSkipper:
    """`read` must stay set until the backward pass is over, because checkpointing runs the layer again."""

    def __init__(self, backbone: nn.Module) -> None:
        self.read: Tensor | None = None
        self._length = 0
        layers = [module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer)]
        if layers and isinstance(mlp := getattr(layers[-1], "mlp", None), nn.Module):
            mlp.register_forward_pre_hook(self._select)
            mlp.register_forward_hook(self._restore)

    def _select(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self._length = inputs[0].shape[1] if self.read is not None and len(inputs) == 1 else 0
        return (inputs[0].index_select(1, self.read),) if self._length else None

    def _restore(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if not self._length:
            return None
        computed = output[0] if isinstance(output, tuple) else output
        whole = computed.new_zeros(1, self._length, computed.shape[-1]).index_copy(1, self.read, computed)
        return (whole, *output[1:]) if isinstance(output, tuple) else whole
