"""The cache of a decoding batch: attention's keys and values, mixers' states, and how many sequences fit."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from runner.core.machine import GIB, detect_machine
from runner.rollout.generator import MAX_SEQUENCES
from runner.scoring.attention import AttentionLayer
from runner.scoring.requests import NextTokens
from runner.scoring.scorer import Scorer

STATE_NAMES = ("conv_states", "recurrent_states")
FIRST_COLUMNS = 128

# Logits, probabilities, their running sum in fp64, and the sort for `top_p`.
BYTES_PER_LOGIT = 40
# The cache's share of the free memory. The rest is for the passes over prompts, and on a CPU for other programs.
CACHE_SHARE = {"cuda": 0.8, "cpu": 0.5}
# Copies of the weights that make each token cheaper may take this share of the free memory first.
COPIES_SHARE = 1 / 3


@dataclass(frozen=True)
class AttentionCall:
    """One call of attention in a forward pass."""

    key: Tensor  # of one token
    value: Tensor
    query_heads: int
    span: int | None  # the most tokens that a query sees
    owner: int  # the call that stores these keys and values: this one, unless layers share them

    def ring_size(self, tokens: int) -> int:
        """Return the columns that a row of this many tokens needs. Under a window, new tokens replace old ones."""
        return min(self.span or tokens, tokens)


@dataclass(frozen=True)
class CacheShapes:
    """Describes what a model caches for one token of one sequence."""

    calls: list[AttentionCall]
    states: DynamicCache | None  # of one sequence
    vocabulary: int

    @classmethod
    def measure(cls, scorer: Scorer) -> "CacheShapes":
        """Run one token through the model, and return the shapes of what it would cache."""
        calls: list[AttentionCall] = []
        states = None
        if scorer.mixers:
            states = DynamicCache(config=scorer.plain_model.config)

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
            """Record the call, and return zeros in the shape of its output."""
            span = layer.window or layer.chunk
            owner = next((call.owner for call in calls if call.value is value and call.span == span), len(calls))
            calls.append(AttentionCall(key, value, query.shape[1], span, owner))
            return value.new_zeros(1, 1, query.shape[1], value.shape[-1])

        zero = torch.zeros(1, 1, dtype=torch.long, device=scorer.device)  # both the token's id and its position
        request = NextTokens(zero, zero, attend, mix=lambda mixer, hidden, forward: forward(hidden, cache=states))
        logits = scorer(request)[0]
        return cls(calls, states, logits.shape[-1])

    @property
    def storing_calls(self) -> dict[int, AttentionCall]:
        """Return, by index, the attention calls that store keys and values instead of sharing another call's."""
        return {index: call for index, call in enumerate(self.calls) if call.owner == index}

    def key_value_bytes(self, tokens: int) -> int:
        """Return the bytes of the keys and values of a row of this many tokens."""
        return sum(
            call.ring_size(tokens) * (call.key.nbytes + call.value.nbytes) for call in self.storing_calls.values()
        )

    def sequence_bytes(self, prompt_tokens: int, new_tokens: int) -> int:
        """Return the bytes of one sequence's cache and temporary tensors, excluding its prompt's keys and values."""
        scores = 4 * 4 * max((call.query_heads for call in self.calls), default=0) * (prompt_tokens + new_tokens)
        states = sum(state.nbytes for state in _state_tensors(self.states))
        return self.key_value_bytes(new_tokens) + scores + states + BYTES_PER_LOGIT * self.vocabulary


@dataclass(frozen=True)
class Capacity:
    """The size of a batch's cache: its rows for sequences and for prompts, and the most tokens in each."""

    sequences: int
    new_tokens: int
    prompts: int
    prompt_tokens: int


def free_bytes(device: torch.device, limit_gib: float | None) -> float:
    """Return how many more bytes this process can allocate on the device, within a total of `limit_gib`."""
    free: float
    if device.type == "cuda":
        used = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used
    else:
        used = psutil.Process().memory_info().rss
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        # The system's figure knows nothing of a container's limit.
        free = min(psutil.virtual_memory().available / processes, detect_machine().memory_gib * GIB / processes - used)
    return max(min(free, (limit_gib or math.inf) * GIB - used), 0)


def plan_capacity(
    shapes: CacheShapes, budget_bytes: float, group_sizes: Sequence[int], prompt_tokens: int, new_tokens: int
) -> Capacity:
    """Return the largest cache that fits even if every sequence reaches its limit. It holds at least one sequence."""
    sequences = sum(group_sizes)
    prompts = len(group_sizes)
    sequence_bytes = shapes.sequence_bytes(prompt_tokens, new_tokens)
    prompt_bytes = shapes.key_value_bytes(prompt_tokens)

    if sequences > MAX_SEQUENCES or sequences * sequence_bytes + prompts * prompt_bytes > budget_bytes:
        # A prompt stays until the last of its group has ended, by when about half of the group's rows are free.
        prompts_per_sequence = min(2 * prompts / sequences, 1)
        fitting = int(budget_bytes / (sequence_bytes + prompts_per_sequence * prompt_bytes))
        sequences = max(min(fitting, MAX_SEQUENCES, sequences), 1)
        prompts = min(math.ceil(prompts_per_sequence * sequences), prompts)
    return Capacity(sequences, new_tokens, prompts, prompt_tokens)


class KeyValues:
    """Holds the keys and values of each attention call, as [rows, heads, columns, width].

    Each row is a ring buffer: its token `t` is in column `t % ring_size`.
    """

    def __init__(self, shapes: CacheShapes, rows: int, tokens: int) -> None:
        self.shapes = shapes
        self.tokens = tokens
        self.ring_sizes = [call.ring_size(tokens) for call in shapes.calls]
        self._pairs = {
            index: [part.new_zeros(rows, part.shape[1], 0, part.shape[3]) for part in (call.key, call.value)]
            for index, call in shapes.storing_calls.items()
        }
        self._reserved = 0

    def __getitem__(self, call: int) -> list[Tensor]:
        """Return the keys and the values that this call reads."""
        return self._pairs[self.shapes.calls[call].owner]

    def reserve(self, tokens: int) -> None:
        """Grow the rows to hold this many tokens. A generous limit thus costs nothing until it is used."""
        if tokens <= self._reserved:
            return
        self._reserved = max(tokens, 2 * self._reserved, FIRST_COLUMNS)
        for index, pair in self._pairs.items():
            missing = min(self._reserved, self.ring_sizes[index]) - pair[0].shape[2]
            if missing:
                pair[:] = [F.pad(part, (0, 0, 0, missing)) for part in pair]

    def tensors(self, tokens: int) -> list[Tensor]:
        """Return views of all keys and values, cut to the first `tokens` columns."""
        return [part[:, :, :tokens] for pair in self._pairs.values() for part in pair]


class MixerStates:
    """Holds the mixers' convolution and recurrent states in a transformers cache, with one row per sequence."""

    def __init__(self, shapes: CacheShapes, rows: int) -> None:
        self._all = _map_states(shapes.states, lambda state: state.new_zeros(rows, *state.shape[1:]))
        self.tensors = list(_state_tensors(self._all))

    def view(self, first: int, count: int = 1) -> DynamicCache | None:
        """Return a cache that shares the memory of `count` rows from `first` on, or None without mixers."""
        return _map_states(self._all, lambda state: state[first : first + count])


def move_rows(tensors: Sequence[Tensor], sources: Tensor, targets: Tensor) -> None:
    """Copy the rows `sources` of each tensor to its rows `targets`."""
    for tensor in tensors:
        tensor.index_copy_(0, targets, tensor.index_select(0, sources))


def _state_tensors(cache: DynamicCache | None) -> Iterator[Tensor]:
    """Yield every convolution state and recurrent state in the cache."""
    if cache is None:
        return
    for layer in cache.layers:
        for name in STATE_NAMES:
            yield from (state for state in getattr(layer, name, {}).values() if state is not None)


def _map_states(cache: DynamicCache | None, function: Callable[[Tensor], Tensor]) -> DynamicCache | None:
    """Return a shallow copy of the cache in which each state is replaced by `function(state)`."""
    if cache is None:
        return None
    cache = copy.copy(cache)
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in cache.layers:
        for name in STATE_NAMES:
            states = getattr(layer, name, None)
            if states:
                mapped = {key: function(state) for key, state in states.items() if state is not None}
                setattr(layer, name, states | mapped)
    return cache
