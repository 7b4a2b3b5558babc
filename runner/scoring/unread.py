"""Spares the last layer the positions that nothing reads, which are most of every prompt.

Their keys and values are still needed. Their queries, attention, output projection and MLP are not.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from runner.models.fusion.linear import detach_from_siblings
from runner.scoring.attention import Attend, AttentionLayer


class _OnReadOnly:
    """Runs a module that treats each position alone on some positions, and gives zeros for the others."""

    def __init__(self, module: nn.Module) -> None:
        self.announced: Tensor | None = None  # for the next call only
        self.calls = 0
        self._read: Tensor | None = None
        self._length = 0
        module.register_forward_pre_hook(self._select)
        module.register_forward_hook(self._restore)

    def _select(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self.calls += 1
        self._read, self.announced = self.announced if len(inputs) == 1 and inputs[0].ndim == 3 else None, None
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


@dataclass(frozen=True)
class _Announcing:
    """What is read travels with a pass's attention.

    So a layer that checkpointing runs again skips the same positions, and any other call of the model skips none.
    """

    attend: Attend
    read: Tensor | None
    last_layer: Collection[nn.Module]
    following: list[_OnReadOnly]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
        attended = self.attend(query, key, value, layer)
        for part in self.following if layer.module in self.last_layer else ():
            part.announced = self.read
        return attended


class UnreadSkipper:
    def __init__(self, backbone: nn.Module, mixers: Collection[nn.Module] = ()) -> None:
        self.attention: Any = None  # the last one, if only the read positions of its result are used
        self._last_layer: set[nn.Module] = set()
        self._queries: list[_OnReadOnly] = []
        self._following: list[_OnReadOnly] = []
        layers = [module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer)]
        if not layers or not isinstance(mlp := getattr(layers[-1], "mlp", None), nn.Module):
            return
        self._last_layer = set(layers[-1].modules())
        self._following.append(_OnReadOnly(mlp))
        attention = getattr(layers[-1], "self_attn", None)
        if isinstance(output := getattr(attention, "o_proj", None), nn.Module) and self._last_layer.isdisjoint(mixers):
            self.attention = attention
            self._following.append(_OnReadOnly(output))
        if isinstance(queries := getattr(self.attention, "q_proj", None), nn.Module):
            detach_from_siblings(queries)
            self._queries.append(_OnReadOnly(queries))
            self.attention.register_forward_pre_hook(self._announce_to_queries, with_kwargs=True)

    @property
    def calls(self) -> int:
        """Of the last MLP, so far."""
        return self._following[0].calls if self._following else 0

    def around(self, attend: Attend, read: Tensor | None) -> Attend:
        return _Announcing(attend, read, self._last_layer, self._following)

    def forget(self) -> None:
        """Call before each pass. The last one may have broken off between the attention and the MLP."""
        for part in self._queries + self._following:
            part.announced = None

    def _announce_to_queries(self, module: nn.Module, inputs: Any, options: dict[str, Any]) -> None:
        attend = options.get("attend")
        # Another scorer of the same model has hooks of its own.
        is_ours = isinstance(attend, _Announcing) and attend.following is self._following
        self._queries[0].announced = attend.read if attend and is_ours else None
