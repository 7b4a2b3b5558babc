"""Skips the last layer's work at the positions whose output nothing reads, which are most of every prompt.

Their keys and values are still needed. Their queries, attention, output projection and MLP are not.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from runner.models.fusion.linear import detach_from_siblings
from runner.scoring.attention import Attend, AttentionLayer


class LastLayerSkipper:
    """Makes the last layer compute only the positions that are read.

    It hooks that layer's `q_proj`, `o_proj` and `mlp`, as far as the model has modules of those names.
    """

    def __init__(self, backbone: nn.Module, mixers: Collection[nn.Module] = ()) -> None:
        self.attention: Any = None  # the last one, if only the read positions of its result are used
        self._last_layer: set[nn.Module] = set()
        self._query_filter: _PositionFilter | None = None
        self._filters_after_attention: list[_PositionFilter] = []  # the MLP's first

        layers = [module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer)]
        if not layers:
            return
        mlp = getattr(layers[-1], "mlp", None)
        if not isinstance(mlp, nn.Module):
            return
        self._last_layer = set(layers[-1].modules())
        self._filters_after_attention.append(_PositionFilter(mlp))

        attention = getattr(layers[-1], "self_attn", None)
        output_projection = getattr(attention, "o_proj", None)
        if not isinstance(output_projection, nn.Module) or not self._last_layer.isdisjoint(mixers):
            return
        self.attention = attention
        self._filters_after_attention.append(_PositionFilter(output_projection))

        query_projection = getattr(attention, "q_proj", None)
        if isinstance(query_projection, nn.Module):
            detach_from_siblings(query_projection)
            self._query_filter = _PositionFilter(query_projection)
            self.attention.register_forward_pre_hook(self._set_query_positions, with_kwargs=True)

    @property
    def mlp_calls(self) -> int:
        """How often the last MLP has been called so far."""
        if not self._filters_after_attention:
            return 0
        return self._filters_after_attention[0].calls

    def wrap(self, attend: Attend, read: Tensor | None) -> Attend:
        """Return an attention with which the last layer computes only the positions `read`. None means all."""
        return _SkippingAttention(attend, read, self._last_layer, self._filters_after_attention)

    def reset(self) -> None:
        """Clear the selected positions, which a pass that failed between attention and the MLP may have left set."""
        if self._query_filter:
            self._query_filter.next_positions = None
        for position_filter in self._filters_after_attention:
            position_filter.next_positions = None

    def _set_query_positions(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Tell the query projection's filter which positions this pass reads. It runs before `attend` is called."""
        assert self._query_filter is not None
        attend = kwargs.get("attend")
        self._query_filter.next_positions = None
        # Another scorer of the same model has other filters.
        if isinstance(attend, _SkippingAttention) and attend.filters is self._filters_after_attention:
            self._query_filter.next_positions = attend.read


class _PositionFilter:
    """Hooks a position-wise module so that it computes only `next_positions`, and gives zeros elsewhere."""

    def __init__(self, module: nn.Module) -> None:
        self.next_positions: Tensor | None = None  # for the next call only; None: all
        self.calls = 0
        self._positions: Tensor | None = None  # of the running call
        self._length = 0
        module.register_forward_pre_hook(self._select)
        module.register_forward_hook(self._restore)

    def _select(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Cut the input from [1, tokens, width] down to `next_positions`, and clear those. Return None to keep all."""
        self.calls += 1
        self._positions = None
        if len(inputs) == 1 and inputs[0].ndim == 3:
            self._positions = self.next_positions
        self.next_positions = None
        if self._positions is None:
            return None
        self._length = inputs[0].shape[1]
        return (inputs[0].index_select(1, self._positions),)

    def _restore(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        """Scatter the (first) output into zeros of [1, tokens, width]."""
        if self._positions is None:
            return None
        computed = output[0] if isinstance(output, tuple) else output
        restored = computed.new_zeros(1, self._length, computed.shape[-1]).index_copy(1, self._positions, computed)
        if isinstance(output, tuple):
            return (restored, *output[1:])
        return restored


@dataclass(frozen=True)
class _SkippingAttention:
    """Attends, and in the last layer tells the modules that follow which positions are read.

    The positions travel with a pass's attention. So a layer that checkpointing runs again skips the same ones, and
    any other call of the model skips none.
    """

    attend: Attend
    read: Tensor | None
    last_layer: Collection[nn.Module]
    filters: list[_PositionFilter]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
        """Run the wrapped attention, and in the last layer pass `read` to the filters of the modules that follow."""
        attended = self.attend(query, key, value, layer)
        if layer.module in self.last_layer:
            for position_filter in self.filters:
                position_filter.next_positions = self.read
        return attended
