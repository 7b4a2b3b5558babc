"""Spares the last layer's MLP the positions that nothing reads, which are most of every prompt."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from runner.models.attention import Attend, Layer


class UnreadSkipper:
    def __init__(self, backbone: nn.Module) -> None:
        self._last_layer: set[nn.Module] = set()
        self._announced: Tensor | None = None
        self._read: Tensor | None = None
        self._length = 0
        layers = [module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer)]
        if layers and isinstance(mlp := getattr(layers[-1], "mlp", None), nn.Module):
            self._last_layer = set(layers[-1].modules())
            mlp.register_forward_pre_hook(self._select)
            mlp.register_forward_hook(self._restore)

    def around(self, attend: Attend, read: Tensor | None) -> Attend:
        """The last attention tells the MLP that follows it what is read.

        So a layer that checkpointing runs again skips the same positions, and any other call of the model skips none.
        """

        def announcing(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            attended = attend(query, key, value, layer)
            if layer.module in self._last_layer:
                self._announced = read
            return attended

        return announcing

    def _select(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self._read, self._announced = self._announced if len(inputs) == 1 else None, None
        if self._read is None:
            return None
        self._length = inputs[0].shape[1]
        return (inputs[0].index_select(1, self._read),)

    def _restore(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if self._read is None:
            return None
        computed = output[0] if isinstance(output, tuple) else output
        whole = computed.new_zeros(1, self._length, computed.shape[-1]).index_copy(1, self._read, computed)
        return (whole, *output[1:]) if isinstance(output, tuple) else whole
