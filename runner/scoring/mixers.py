"""Recurrent and convolution layers in a pack.

A mixer sees each path of the forest as a sequence of its own. Its linear layers, like the rest of the model, see a
shared token once. So does the rest of it on a long prompt, if it can continue from a state (trunks.py).
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from runner.core.pack import Indices, leaf_paths
from runner.models.subclass import mix_in, original_class
from runner.scoring.attention import CannotPack
from runner.scoring.paths import SequenceGrid, Upload, batch_paths, fold_tokenwise_layers, outermost, padded
from runner.scoring.trunks import States, Trunk, grow

# What transformers calls the layers that carry a state from token to token.
STATEFUL_LAYER_TYPES = ("linear_attention", "conv")
_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
# The packages whose kernels transformers uses where they are installed, by a word in the functions that they replace.
_KERNELS = {
    "causal_conv1d": ("causal_conv1d", "causal-conv1d"),
    "delta": ("fla", "flash-linear-attention"),
    "mamba": ("mamba_ssm", "mamba-ssm"),
}

# Paths repeat their shared tokens. Beyond this many times the pack, activations are computed again, not kept.
KEPT_PER_TOKEN = 3
# What a trunk must save to be worth calls of its own. A GPU gains little from small ones, and pays for each launch.
LEAST_SAVED = {"cpu": 128, "cuda": 2048}


class Mix(Protocol):
    def __call__(self, mixer: nn.Module, hidden: Tensor, forward: Callable[..., Tensor]) -> Tensor:
        """Stands in for the mixer. `forward(hidden, cache=None, attention_mask=None)` runs the mixer's own code."""


def find_mixers(backbone: Any) -> list[nn.Module]:
    """The parts of layers that own a convolution over tokens, or that the config declares to carry a state."""
    kinds = getattr(backbone.config.get_text_config(), "layer_types", None) or ()
    stateful = {index for index, kind in enumerate(kinds) if kind in STATEFUL_LAYER_TYPES}

    def is_mixer(name: str, module: nn.Module) -> bool:
        if isinstance(module, GradientCheckpointingLayer | nn.ModuleList):
            return False
        if any(isinstance(getattr(child, "base_layer", child), nn.Conv1d) for child in module.children()):
            return True
        return getattr(module, "layer_idx", None) in stateful and _cache_argument(original_class(module)) is not None

    # A model inside the backbone is an audio tower, say, which text never reaches.
    found = outermost(backbone, lambda name, module: isinstance(module, PreTrainedModel) or is_mixer(name, module))
    return [module for module in found if not isinstance(module, PreTrainedModel)]


def missing_kernels(mixers: list[nn.Module]) -> list[str]:
    """The distributions that would make these mixers fast on CUDA, and are not installed."""
    modules = {sys.modules[original_class(mixer).__module__] for mixer in mixers}
    functions = " ".join(name for module in modules for name in vars(module) if name.islower())
    return [name for word, (package, name) in _KERNELS.items() if word in functions and not find_spec(package)]


@cache
def _signature(cls: Any) -> inspect.Signature:
    return inspect.signature(cls.forward)


def _cache_argument(cls: type) -> str | None:
    return next((name for name in _CACHE_ARGUMENTS if name in _signature(cls).parameters), None)


def take_over(mixer: nn.Module) -> None:
    """From now on, a `mix` that is passed to the model stands in for this mixer."""
    mix_in(mixer, _Mixer)


class _Mixer(nn.Module):
    has_mixed = False  # whether a `mix` has ever reached it

    def forward(self, *args: Any, mix: Mix | None = None, **kwargs: Any) -> Any:
        cls, original = original_class(self), super().forward

        def own(*args: Any, **kwargs: Any) -> Any:
            # In training mode, Mamba's fused kernel reads the output projection's weight, even a 4-bit one.
            training, self.training = self.training, False
            try:
                return original(*args, **kwargs)
            finally:
                self.training = training

        if mix is None:
            return own(*args, **kwargs)
        self.has_mixed = True
        names = list(_signature(cls).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        given.pop("attend", None)
        rest: list[Any] = []

        def forward(hidden: Tensor, cache: Any = None, attention_mask: Tensor | None = None) -> Tensor:
            arguments = given | ({"attention_mask": attention_mask} if "attention_mask" in names else {})
            if cache is not None:
                arguments[_cache_argument(cls) or "cache"] = cache
            output = own(hidden, **arguments)
            rest[:] = [None] * (len(output) - 1) if isinstance(output, tuple) else []
            return output[0] if isinstance(output, tuple) else output

        mixed = mix(self, given.pop(names[0]), forward)
        return (mixed, *rest) if rest else mixed


@dataclass(frozen=True)
class _Call:
    grid: SequenceGrid
    follows: int | None  # the call whose state it starts from
    is_trunk: bool


class TreeMixing:
    """The `Mix` of one pack. A shared stretch becomes a trunk where that saves at least `least_saved` tokens.

    With `one_call`, which ZeRO-3 needs to keep processes in step, padding is not bounded.
    """

    def __init__(self, end: Indices, upload: Upload, least_saved: float = np.inf, *, one_call: bool = False) -> None:
        most, batches = KEPT_PER_TOKEN * len(end), []
        self._calls: list[_Call] = []

        def add(paths: list[Indices], follows: int | None, *, is_trunk: bool = False) -> int:
            batches.append(padded(paths))
            self._calls.append(_Call(SequenceGrid.of(batches[-1], upload), follows, is_trunk))
            return len(batches) - 1

        def add_what_follows(trunk: Trunk, call: int | None) -> None:
            for alike in batch_paths(trunk.tips, most):
                add(alike, call)
            for further in trunk.trunks:
                add_what_follows(further, add([further.tokens], call, is_trunk=True))

        if one_call:
            add(leaf_paths(end), None)
        else:
            add_what_follows(grow(Trunk(end[:0]), leaf_paths(end), least_saved), None)
        computed = np.concatenate([np.unique(batch) for batch in batches])
        self._source = upload(np.unique(computed, return_index=True)[1])
        self._recompute = not one_call and sum(batch.size for batch in batches) > most

    def __call__(self, mixer: nn.Module, hidden: Tensor, forward: Callable[..., Tensor]) -> Tensor:
        if hidden.shape[:2] != (1, len(self._source)):
            raise CannotPack(f"its {type(mixer).__name__} does not take a row of tokens")

        def run(hidden: Tensor, call: _Call, before: dict[Any, Tensor]) -> tuple[Tensor, dict[Any, Tensor]]:
            grid, states = call.grid, States(before, len(call.grid.cells))
            cache = states if call.is_trunk or call.follows is not None else None
            with ExitStack() as hooks:
                for hook in fold_tokenwise_layers(mixer, lambda: grid) if len(grid.cells) > 1 else ():
                    hooks.enter_context(hook)
                return grid.fold(forward(grid.spread(hidden), cache)), states.after if call.is_trunk else {}

        repeatable = partial(checkpoint, run, use_reentrant=False) if self._recompute else run
        # One gather has one gradient buffer, where each call's own would have a zero-filled one.
        tokens = [call.grid.tokens for call in self._calls]
        inputs = hidden.index_select(1, torch.cat(tokens)).split(list(map(len, tokens)), 1)
        results: list[Any] = []
        for call, own in zip(self._calls, inputs, strict=True):
            results.append(repeatable(own, call, {} if call.follows is None else results[call.follows][1]))
        return torch.cat([output for output, _ in results], 1).index_select(1, self._source)
