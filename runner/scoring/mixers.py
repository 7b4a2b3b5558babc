"""Runs mixers, the recurrent and convolution layers of hybrid models, on a pack.

A mixer carries a state from token to token, and no mask can make it follow a forest. So it is given each path from a
root to a leaf as a sequence (paths.py). Two things keep that from repeating the shared tokens:

- The mixer's linear layers compute a shared token once, like the rest of the model.
- A long shared stretch, a trunk, goes through the mixer once, and what follows it starts from the state at its end.

Without its kernel, a scan keeps several times as much for the backward pass as the rest of its layer. A GPU has less
memory than arithmetic to spare, so there such a mixer keeps only its input, and runs again in the backward pass.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from runner.core.pack import Indices
from runner.models.layer_shape import Scan, scan_of
from runner.models.subclass import mix_in, original_class
from runner.scoring.attention import CannotPack
from runner.scoring.mixer_calls import MixerCall, plan_calls, repeats_too_much
from runner.scoring.paths import SequenceGrid, Upload, fold_tokenwise_layers, outermost_modules

# What transformers calls the layers that carry a state from token to token.
STATEFUL_LAYER_TYPES = ("linear_attention", "conv")
_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
# The kernels that transformers uses where they are installed: by a word in the names of the functions that they
# replace, the package to import and the distribution to install.
_KERNELS = {
    "causal_conv1d": ("causal_conv1d", "causal-conv1d"),
    "delta": ("fla", "flash-linear-attention"),
    "mamba": ("mamba_ssm", "mamba-ssm"),
}

# A mixer's states after a sequence, [1, ...] each, by "conv" or "recurrent" and their index in the layer.
MixerStates = dict[tuple[str, int], Tensor]


class Mix(Protocol):
    """A callable that runs in place of each mixer during one pass. The model is given it as the argument `mix`."""

    def __call__(self, mixer: nn.Module, hidden: Tensor, forward: Callable[..., Tensor]) -> Tensor:
        """Return the mixer's output for `hidden`. Both are [batch, tokens, hidden].

        `forward(hidden, cache=None, attention_mask=None)` runs the mixer's original code.
        """


def find_mixers(backbone: Any) -> list[nn.Module]:
    """Return the backbone's mixers: modules that hold a `Conv1d`, or that the config declares to carry a state."""
    layer_types = getattr(backbone.config.get_text_config(), "layer_types", None) or ()
    stateful = {index for index, layer_type in enumerate(layer_types) if layer_type in STATEFUL_LAYER_TYPES}

    def is_mixer(module: nn.Module) -> bool:
        """True if the module is a mixer itself, and not a layer or a list that holds one."""
        if isinstance(module, GradientCheckpointingLayer | nn.ModuleList):
            return False
        if any(isinstance(getattr(child, "base_layer", child), nn.Conv1d) for child in module.children()):
            return True
        return getattr(module, "layer_idx", None) in stateful and _cache_argument(original_class(module)) is not None

    # The search stops at a model inside the backbone. That is an audio tower, say, which text never reaches.
    found = outermost_modules(backbone, lambda _, module: isinstance(module, PreTrainedModel) or is_mixer(module))
    return [module for module in found if not isinstance(module, PreTrainedModel)]


def missing_kernels(mixers: list[nn.Module]) -> list[str]:
    """Return the pip packages that would make these mixers fast on CUDA, and are not installed."""
    modules = {sys.modules[original_class(mixer).__module__] for mixer in mixers}
    function_names = " ".join(name for module in modules for name in vars(module) if name.islower())
    missing = []
    for word, (package, distribution) in _KERNELS.items():
        if word in function_names and not find_spec(package):
            missing.append(distribution)
    return missing


def has_scan_kernel(scan: Scan) -> bool:
    """True if the package with this scan's GPU kernel is installed."""
    return bool(find_spec(scan.value))


def wrap_mixers(backbone: nn.Module, mixers: list[nn.Module]) -> None:
    """Change the mixers so that a `mix` that is passed to the model runs in their place.

    Gradient checkpointing must already be set up.
    """
    in_recomputed_layers: set[nn.Module] = set()
    for layer in backbone.modules():
        if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
            in_recomputed_layers.update(layer.modules())
    mixer: Any
    for mixer in mixers:
        mix_in(mixer, _WrappedMixer)
        scan = scan_of(mixer)
        mixer.recomputes_scan = scan is not None and not has_scan_kernel(scan) and mixer not in in_recomputed_layers


class _WrappedMixer(nn.Module):
    """Added to a mixer's class, it hands the mixer's calls to the pass's `mix`."""

    has_mixed = False  # whether a `mix` has ever reached it
    recomputes_scan = False  # whether on a GPU it runs again in the backward pass, because its scan has no kernel

    def forward(self, *args: Any, mix: Mix | None = None, **kwargs: Any) -> Any:
        """Run `mix` on the hidden states, or the original `forward` if there is no `mix`.

        If the original returns a tuple, so does this, with None for all but the hidden states.
        """
        cls = original_class(self)
        original_forward = super().forward

        def run_original(*args: Any, **kwargs: Any) -> Any:
            """Run the mixer's original code in eval mode."""
            # In training mode, Mamba's fused kernel reads the output projection's weight, even a 4-bit one.
            was_training = self.training
            self.training = False
            try:
                return original_forward(*args, **kwargs)
            finally:
                self.training = was_training

        if mix is None:
            return run_original(*args, **kwargs)

        self.has_mixed = True
        parameter_names = list(_forward_signature(cls).parameters)[1:]  # without self
        other_arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
        other_arguments.pop("attend", None)
        hidden_states = other_arguments.pop(parameter_names[0])
        extra_outputs = 0  # how many values the original returns after the hidden states

        def forward(hidden: Tensor, cache: Any = None, attention_mask: Tensor | None = None) -> Tensor:
            """Run the original code on other hidden states, with the rest of this call's arguments."""
            nonlocal extra_outputs
            arguments = dict(other_arguments)
            if "attention_mask" in parameter_names:
                arguments["attention_mask"] = attention_mask
            if cache is not None:
                arguments[_cache_argument(cls) or "cache"] = cache
            output = run_original(hidden, **arguments)
            if not isinstance(output, tuple):
                output = (output,)
            extra_outputs = len(output) - 1
            return output[0]

        mixed = mix(self, hidden_states, forward)
        if extra_outputs:
            return (mixed, *[None] * extra_outputs)
        return mixed


@cache
def _forward_signature(cls: Any) -> inspect.Signature:
    """Return the signature of a class's `forward`."""
    return inspect.signature(cls.forward)


def _cache_argument(cls: type) -> str | None:
    """Return the name under which a mixer's `forward` takes transformers' cache, if it takes one."""
    return next((name for name in _CACHE_ARGUMENTS if name in _forward_signature(cls).parameters), None)


class TreeMixing:
    """The `Mix` of one pack. It plans the calls once, and makes them for each mixer.

    `plan_calls` describes `min_tokens_saved` and `one_call`.
    """

    def __init__(
        self, end: Indices, upload: Upload, min_tokens_saved: float = np.inf, *, one_call: bool = False
    ) -> None:
        self._calls = plan_calls(end, min_tokens_saved, one_call=one_call)
        self._grids = [SequenceGrid.from_paths(call.paths, upload) for call in self._calls]
        # Several calls may compute a token. For each of the pack's, this is its first row in the joined outputs.
        computed_tokens = np.concatenate([np.unique(call.paths) for call in self._calls])
        self._output_rows = upload(np.unique(computed_tokens, return_index=True)[1])
        self._may_recompute = not one_call
        self._repeats_too_much = repeats_too_much(self._calls, len(end))

    def __call__(self, mixer: nn.Module, hidden: Tensor, forward: Callable[..., Tensor]) -> Tensor:
        """Return the mixer's output, [1, tokens, hidden], as if each token had followed only its ancestors."""
        if hidden.shape[:2] != (1, len(self._output_rows)):
            raise CannotPack(f"its {type(mixer).__name__} does not take a row of tokens")

        # One gather has one gradient buffer, where a gather for each call would have a zero-filled one each.
        tokens = [grid.tokens for grid in self._grids]
        inputs = hidden.index_select(1, torch.cat(tokens)).split(list(map(len, tokens)), 1)

        recomputes = self._may_recompute and torch.is_grad_enabled()
        if not self._repeats_too_much:
            recomputes = recomputes and hidden.is_cuda and getattr(mixer, "recomputes_scan", False)

        outputs: list[Tensor] = []
        final_states: list[MixerStates] = []
        for call, grid, call_input in zip(self._calls, self._grids, inputs, strict=True):
            initial_states: MixerStates = {}
            if call.parent is not None:
                initial_states = final_states[call.parent]
            arguments = (mixer, forward, call, grid, call_input, initial_states)
            if recomputes:
                output, states = checkpoint(_run_call, *arguments, use_reentrant=False)
            else:
                output, states = _run_call(*arguments)
            outputs.append(output)
            final_states.append(states)
        return torch.cat(outputs, 1).index_select(1, self._output_rows)


def _run_call(
    mixer: nn.Module,
    forward: Callable[..., Tensor],
    call: MixerCall,
    grid: SequenceGrid,
    hidden: Tensor,
    initial_states: MixerStates,
) -> tuple[Tensor, MixerStates]:
    """Run the mixer for one planned call. Return its output, [1, distinct tokens, hidden], and its final states.

    The states are empty unless the call is on a trunk.
    """
    path_count = len(grid.cells)
    state_cache = None
    if call.is_trunk or call.parent is not None:
        state_cache = StateCache(initial_states, path_count)

    with ExitStack() as hooks:
        if path_count > 1:  # a single path repeats no token
            for hook in fold_tokenwise_layers(mixer, lambda: grid):
                hooks.enter_context(hook)
        output = grid.fold(forward(grid.spread(hidden), state_cache))

    if state_cache is not None and call.is_trunk:
        return output, state_cache.final_states
    return output, {}


class StateCache:
    """Stands in for transformers' cache in one call of one mixer. It writes nothing in place, so gradients pass."""

    def __init__(self, initial_states: MixerStates, sequences: int) -> None:
        self._initial = {key: state.expand(sequences, *state.shape[1:]) for key, state in initial_states.items()}
        self.final_states: MixerStates = {}

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the convolution's last inputs before this call, or None at the start of a sequence.

        They are [sequences, channels, at most the kernel size].
        """
        return self._initial.get(("conv", state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Return `inputs` with the previous call's last inputs prepended, and save the new last ones as final state."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is not None:
            inputs = torch.cat([earlier, inputs], -1)
        self.final_states["conv", state_idx] = inputs[..., -conv_kernel_size:]
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the recurrent state that the call starts from, with a copy for each sequence, or None."""
        state = self._initial.get(("recurrent", state_idx))
        if state is None:
            return None
        return state.contiguous()

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        """Keep the state at the call's end, and return it."""
        self.final_states["recurrent", state_idx] = state
        return state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        """Return 0, because no state but the final one is needed."""
        return 0
