"""The paths of a forest as the rows of a grid, for the parts of a model that need plain sequences.

The layers inside such a part that treat each token by itself still see a shared token once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.pytorch_utils import Conv1D

from runner.core.pack import Indices

Upload = Callable[[Indices], Tensor]

# A path is padded by at most this share of its batch's longest, or by this many tokens.
PADDING_SHARE, FREE_PADDING = 0.25, 16


def batch_paths(paths: list[Indices], most_tokens: float = np.inf) -> list[list[Indices]]:
    """Batches of paths of like length, none of more than `most_tokens` when padded."""
    batches: list[list[Indices]] = []
    for path in sorted(paths, key=len, reverse=True):
        longest = len(batches[-1][0]) if batches else 0
        is_alike = longest - len(path) <= max(PADDING_SHARE * longest, FREE_PADDING)
        if batches and is_alike and longest * (len(batches[-1]) + 1) <= most_tokens:
            batches[-1].append(path)
        else:
            batches.append([path])
    return batches


def padded(paths: list[Indices]) -> Indices:
    """On the right, where causal code never looks."""
    longest = max(map(len, paths))
    return np.stack([np.pad(path, (0, longest - len(path)), "edge") for path in paths])


@dataclass(frozen=True)
class SequenceGrid:
    tokens: Tensor  # of the pack, each once
    cells: Tensor  # [paths, length], of indices into `tokens`
    home: Tensor  # for each of `tokens`, its first place in the flattened cells

    @classmethod
    def of(cls, paths: Indices, upload: Upload) -> "SequenceGrid":
        tokens, home, cells = np.unique(paths, return_index=True, return_inverse=True)
        return cls(upload(tokens), upload(cells.reshape(paths.shape)), upload(home))

    def holds(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.shape[:2] == self.cells.shape

    def spread(self, x: Tensor) -> Tensor:
        return x[0].index_select(0, self.cells.flatten()).unflatten(0, self.cells.shape)

    def fold(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.home)[None]


def outermost(module: nn.Module, matches: Callable[[str, nn.Module], bool]) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        yield from [child] if matches(name, child) else outermost(child, matches)


def fold_tokenwise_layers(part: nn.Module, current: Callable[[], SequenceGrid | None]) -> list[RemovableHandle]:
    """Hooks with which the linear layers and MLPs in `part` compute each token of the `current` grid once."""
    folded: dict[nn.Module, SequenceGrid] = {}

    def before(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        folded.pop(layer, None)  # checkpointing stops a repeated pass in the middle of a layer
        if (grid := current()) is None or not (args and grid.holds(args[0]) and args[0].ndim == 3):
            return None
        folded[layer] = grid
        return (
            tuple(grid.fold(x) if grid.holds(x) else x for x in args),
            {name: grid.fold(x) if grid.holds(x) else x for name, x in kwargs.items()},
        )

    def after(layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if (grid := folded.pop(layer, None)) is None:
            return None
        first, *rest = output if isinstance(output, tuple) else (output,)
        spread = grid.spread(first.reshape(1, len(grid.home), -1))
        return (spread, *rest) if isinstance(output, tuple) else spread

    def is_tokenwise(name: str, layer: nn.Module) -> bool:
        return name == "mlp" or hasattr(layer, "in_features") or isinstance(layer, Conv1D)

    return [
        handle
        for layer in outermost(part, is_tokenwise)
        for handle in (layer.register_forward_pre_hook(before, with_kwargs=True), layer.register_forward_hook(after))
    ]
