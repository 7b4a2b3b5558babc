"""Lets a mixer pass once over a long shared prompt, and continue each completion from the state at its end."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from runner.core.pack import Indices, common_prefix

# Given one token and a state, mixers take their decoding path, which has no backward pass.
SHORTEST = 2


@dataclass
class Trunk:
    """Tokens that several paths share, and what follows them. The root has no tokens."""

    tokens: Indices
    trunks: list["Trunk"] = field(default_factory=list)
    tips: list[Indices] = field(default_factory=list)  # the rest of each path that is on no further trunk


def grow(trunk: Trunk, paths: list[Indices], least_saved: float, start: int = 0) -> Trunk:
    """Hangs `paths` on the trunk that they follow. They agree on their first `start` tokens.

    A further trunk costs a call, so it is made only where it saves at least `least_saved` tokens.
    """
    by_next = defaultdict(list)
    for path in paths:
        by_next[int(path[start])].append(path)
    for alike in by_next.values():
        common = min(common_prefix(alike[0], path) for path in alike)
        length = min(common, min(map(len, alike)) - SHORTEST)
        if length >= SHORTEST and length * (len(alike) - 1) >= least_saved:
            rest = [path[length:] for path in alike]
            trunk.trunks.append(grow(Trunk(alike[0][:length]), rest, least_saved, common - length))
        elif len(alike) > 1:
            grow(trunk, alike, least_saved, common)
        else:
            trunk.tips += alike
    return trunk


class States:
    """Stands in for transformers' cache in one call of one mixer. It writes nothing in place, so gradients pass."""

    def __init__(self, before: dict[Any, Tensor], sequences: int) -> None:
        self._before = {name: state.expand(sequences, *state.shape[1:]) for name, state in before.items()}
        self.after: dict[Any, Tensor] = {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._before.get(("conv", state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Returns the convolution's inputs, preceded by the earlier ones that it still reaches."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        inputs = inputs if earlier is None else torch.cat([earlier, inputs], -1)
        self.after["conv", state_idx] = inputs[..., -conv_kernel_size:]
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        state = self._before.get(("recurrent", state_idx))
        return None if state is None else state.contiguous()

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.after["recurrent", state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0
