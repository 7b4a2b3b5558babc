"""A pack as plain sequences, for a model whose attention cannot follow a forest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from runner.core.pack import Indices, Pack, leaf_paths
from runner.scoring.paths import SequenceGrid, batch_paths, fold_tokenwise_layers, padded


@dataclass(frozen=True)
class Sequences:
    """What the model is given in one call."""

    paths: Indices  # [sequences, length], of the pack's tokens
    rows: Indices  # with `columns`, where each target's source is
    columns: Indices  # negative, from the end, because virtual tokens may come first
    places: Indices  # of its targets among the pack's. A filler has a source and no place
    is_live: bool


def sequences_of(pack: Pack, all_reduce_max: Callable[[int], int], *, batched: bool) -> list[Sequences]:
    """Each target is read from the first path that holds its source. Calls that need a gradient come first.

    Fillers make each kind as many as `all_reduce_max` says, so that sharded processes keep in step.
    """
    found, unread, paths = [], np.ones(len(pack.sources), bool), leaf_paths(pack.end)
    for grid in map(padded, batch_paths(paths) if batched else [[path] for path in paths]):
        tokens, home = np.unique(grid, return_index=True)
        places = np.flatnonzero(unread & np.isin(pack.sources, tokens))
        unread[places] = False
        if len(places):
            rows, columns = np.divmod(home[np.searchsorted(tokens, pack.sources[places])], grid.shape[1])
            found.append(Sequences(grid, rows, columns - grid.shape[1], places, bool(places[0] < pack.live)))
    zero, calls = np.zeros(1, np.int64), []
    for is_live in (True, False):
        kind = [call for call in found if call.is_live == is_live]
        filler = Sequences(zero[None], zero, zero - 1, zero[:0], is_live)
        calls += kind + [filler] * (all_reduce_max(len(kind)) - len(kind))
    return calls


class SharedLinears:
    """Makes a backbone's linear layers compute a shared token once, though the backbone is given padded paths."""

    def __init__(self, backbone: nn.Module) -> None:
        self._forward: SequenceGrid | None = None
        self._backward: SequenceGrid | None = None
        self._tracker = ModuleTracker()
        self._hooks = fold_tokenwise_layers(backbone, lambda: self._backward if self._tracker.is_bw else self._forward)

    @contextmanager
    def on(self, grid: SequenceGrid) -> Iterator[None]:
        self._forward = grid
        try:
            yield
        finally:
            self._forward = None

    def again_behind(self, output: Tensor, grid: SequenceGrid) -> None:
        """For the layers that checkpointing repeats. The backward pass finishes one call before it enters the last."""
        if output.requires_grad:
            output.register_hook(lambda _: setattr(self, "_backward", grid))

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
