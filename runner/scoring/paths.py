"""Turns a pack's forest into plain sequences, for a model or a layer that cannot follow a forest.

Each path from a root to a leaf becomes a row of a padded grid, so a shared token stands in several rows:

    pack: [p0 p1 a0 a1 b0]    grid: [p0 p1 a0 a1]
                                    [p0 p1 b0 b0]    (the last token is repeated as padding)

Linear layers and MLPs treat each token by itself. Hooks fold the grid back into its distinct tokens before such a
layer and spread the result after it, so that they still compute a shared token once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker
from transformers.pytorch_utils import Conv1D

from runner.core.pack import Indices, Pack, leaf_paths

Upload = Callable[[Indices], Tensor]  # copies indices to the device

# A path is padded by at most this share of its batch's longest, or by this many tokens.
PADDING_SHARE = 0.25
FREE_PADDING = 16


@dataclass(frozen=True)
class SequenceBatch:
    """The paths that the model is given in one call, and where their targets are read."""

    paths: Indices  # [sequences, length], indices of the pack's tokens
    rows: Indices  # [targets]; with `columns`, the cell of each target's source
    columns: Indices  # [targets]; negative, from the end, because virtual tokens may come first
    target_indices: Indices  # [targets], among the pack's. A filler has one source and no target
    needs_gradient: bool


def split_into_sequences(pack: Pack, all_reduce_max: Callable[[int], int], *, batched: bool) -> list[SequenceBatch]:
    """Return the calls of the model that score every target of the pack, those that need a gradient first.

    Each target is read from the first path that holds its source. Unless `batched`, a call has one path. Fillers bring
    the calls with and without a gradient to the numbers that `all_reduce_max` gives, so that sharded processes keep in
    step.
    """
    paths = leaf_paths(pack.end)
    groups = batch_paths(paths) if batched else [[path] for path in paths]

    batches = []
    is_unscored = np.ones(len(pack.sources), bool)
    for group in groups:
        grid = pad_paths(group)
        tokens, first_cells = np.unique(grid, return_index=True)
        target_indices = np.flatnonzero(is_unscored & np.isin(pack.sources, tokens))
        if not len(target_indices):
            continue
        is_unscored[target_indices] = False
        source_cells = first_cells[np.searchsorted(tokens, pack.sources[target_indices])]
        rows, columns = np.divmod(source_cells, grid.shape[1])
        needs_gradient = bool(target_indices[0] < pack.live)
        batches.append(SequenceBatch(grid, rows, columns - grid.shape[1], target_indices, needs_gradient))

    calls = []
    for needs_gradient in (True, False):
        real = [batch for batch in batches if batch.needs_gradient == needs_gradient]
        fillers = [_filler_batch(needs_gradient)] * (all_reduce_max(len(real)) - len(real))
        calls += real + fillers
    return calls


def _filler_batch(needs_gradient: bool) -> SequenceBatch:
    """Return a dummy batch that holds only the pack's first token, and scores no target."""
    return SequenceBatch(
        paths=np.zeros((1, 1), np.int64),
        rows=np.array([0], np.int64),
        columns=np.array([-1], np.int64),
        target_indices=np.empty(0, np.int64),
        needs_gradient=needs_gradient,
    )


def batch_paths(paths: list[Indices], max_tokens: float = np.inf) -> list[list[Indices]]:
    """Group paths of similar length, longest first, into batches of at most `max_tokens` when padded."""
    batches: list[list[Indices]] = []
    for path in sorted(paths, key=len, reverse=True):
        if batches and _fits_in_batch(path, batches[-1], max_tokens):
            batches[-1].append(path)
        else:
            batches.append([path])
    return batches


def _fits_in_batch(path: Indices, batch: list[Indices], max_tokens: float) -> bool:
    """True if the path needs little padding in this batch, and the batch has room for it."""
    longest = len(batch[0])
    needs_little_padding = longest - len(path) <= max(PADDING_SHARE * longest, FREE_PADDING)
    return needs_little_padding and longest * (len(batch) + 1) <= max_tokens


def pad_paths(paths: list[Indices]) -> Indices:
    """Stack paths into [paths, longest]. Each repeats its last token on the right, where causal code never looks."""
    longest = max(map(len, paths))
    return np.stack([np.pad(path, (0, longest - len(path)), "edge") for path in paths])


@dataclass(frozen=True)
class SequenceGrid:
    """Maps between a grid of padded paths and the distinct tokens in it."""

    tokens: Tensor  # [distinct], indices of the pack's tokens
    cells: Tensor  # [paths, length], indices into `tokens`
    first_cells: Tensor  # [distinct], where each of `tokens` first stands in the flattened grid

    @classmethod
    def from_paths(cls, paths: Indices, upload: Upload) -> "SequenceGrid":
        """Return the grid of `paths`, which are [paths, length] indices of a pack's tokens."""
        tokens, first_cells, cells = np.unique(paths, return_index=True, return_inverse=True)
        return cls(upload(tokens), upload(cells.reshape(paths.shape)), upload(first_cells))

    def matches(self, x: Any) -> bool:
        """True if `x` is a tensor of [paths, length, ...]."""
        return isinstance(x, Tensor) and x.shape[:2] == self.cells.shape

    def spread(self, x: Tensor) -> Tensor:
        """Turn [1, distinct, ...] into [paths, length, ...], by copying each token to all its cells."""
        return x[0].index_select(0, self.cells.flatten()).unflatten(0, self.cells.shape)

    def fold(self, x: Tensor) -> Tensor:
        """Turn [paths, length, ...] into [1, distinct, ...], by taking each token from its first cell."""
        return x.flatten(0, 1).index_select(0, self.first_cells)[None]

    def fold_if_matching(self, x: Any) -> Any:
        """Fold a tensor that has the grid's shape, and return anything else as it is."""
        if self.matches(x):
            return self.fold(x)
        return x


class SharedLinears:
    """Makes a backbone's linear layers compute a shared token once, though the backbone is given padded paths."""

    def __init__(self, backbone: nn.Module) -> None:
        self._forward_grid: SequenceGrid | None = None
        self._backward_grid: SequenceGrid | None = None
        self._tracker = ModuleTracker()
        self._hooks = fold_tokenwise_layers(backbone, self._current_grid)

    @contextmanager
    def folding(self, grid: SequenceGrid) -> Iterator[None]:
        """Make the linear layers compute only the distinct tokens of `grid`, in the forward passes of the block."""
        self._forward_grid = grid
        try:
            yield
        finally:
            self._forward_grid = None

    def fold_in_backward(self, output: Tensor, grid: SequenceGrid) -> None:
        """Fold by `grid` in the layers that checkpointing repeats, once the backward pass has reached `output`.

        One grid at a time is enough, because the backward pass finishes a call before it enters the one before.
        """
        if output.requires_grad:
            output.register_hook(lambda _: setattr(self, "_backward_grid", grid))

    def remove(self) -> None:
        """Remove the hooks from the backbone."""
        for hook in self._hooks:
            hook.remove()

    def _current_grid(self) -> SequenceGrid | None:
        """Return the grid of the forward or backward pass that is running, or None."""
        if self._tracker.is_bw:
            return self._backward_grid
        return self._forward_grid


def fold_tokenwise_layers(module: nn.Module, current_grid: Callable[[], SequenceGrid | None]) -> list[RemovableHandle]:
    """Hook the linear layers and MLPs in `module`, so that they compute each token of the current grid once."""
    folded_by: dict[nn.Module, SequenceGrid] = {}  # the layers that are running on folded inputs

    def fold_inputs(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Reduce a layer's [paths, length, ...] arguments to the distinct tokens, or return None to leave them."""
        folded_by.pop(layer, None)  # checkpointing stops a repeated pass in the middle of a layer
        grid = current_grid()
        if grid is None or not (args and grid.matches(args[0]) and args[0].ndim == 3):
            return None
        folded_by[layer] = grid
        return tuple(map(grid.fold_if_matching, args)), {name: grid.fold_if_matching(x) for name, x in kwargs.items()}

    def spread_output(layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        """Expand the (first) output back to [paths, length, ...] if `fold_inputs` reduced the layer's inputs."""
        grid = folded_by.pop(layer, None)
        if grid is None:
            return None
        shape = (1, len(grid.first_cells), -1)
        if isinstance(output, tuple):
            return (grid.spread(output[0].reshape(shape)), *output[1:])
        return grid.spread(output.reshape(shape))

    hooks = []
    for layer in outermost_modules(module, _is_tokenwise):
        hooks.append(layer.register_forward_pre_hook(fold_inputs, with_kwargs=True))
        hooks.append(layer.register_forward_hook(spread_output))
    return hooks


def _is_tokenwise(name: str, layer: nn.Module) -> bool:
    """True for an MLP or a linear layer, which treat each token by itself."""
    return name == "mlp" or hasattr(layer, "in_features") or isinstance(layer, Conv1D)


def outermost_modules(module: nn.Module, matches: Callable[[str, nn.Module], bool]) -> Iterator[nn.Module]:
    """Yield the submodules for which `matches(name, submodule)` holds, without looking inside them."""
    for name, child in module.named_children():
        if matches(name, child):
            yield child
        else:
            yield from outermost_modules(child, matches)
