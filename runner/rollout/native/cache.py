"""What decoding keeps of earlier tokens: the keys and values of attention, and the states of mixers."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from runner.scoring.attention import AttentionLayer
from runner.scoring.scorer import NextTokens, Scorer

STATES = ("conv_states", "recurrent_states")
FIRST_COLUMNS = 128

# Logits, probabilities, their running sum in fp64, and the sort for `top_p`.
BYTES_PER_LOGIT = 40


@dataclass(frozen=True)
class Call:
    """One call of attention in a forward pass."""

    key: Tensor  # of one token
    value: Tensor
    query_heads: int
    span: int | None  # the most tokens that a query sees
    owner: int  # the call that stores these keys and values: this one, unless layers share them

    def ring(self, tokens: int) -> int:
        return min(self.span or tokens, tokens)


@dataclass(frozen=True)
class Shapes:
    calls: list[Call]
    states: DynamicCache | None  # of one sequence
    vocabulary: int

    @classmethod
    def of(cls, scorer: Scorer) -> "Shapes":
        """Found by running one token."""
        calls: list[Call] = []
        states = DynamicCache(config=scorer.plain_model.config) if scorer.mixers else None

        def attend(query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
            span = layer.window or layer.chunk
            owner = next((call.owner for call in calls if call.value is value and call.span == span), len(calls))
            calls.append(Call(key, value, query.shape[1], span, owner))
            return value.new_zeros(1, 1, query.shape[1], value.shape[-1])

        first = torch.zeros(1, 1, dtype=torch.long, device=scorer.device)
        request = NextTokens(first, first, attend, mix=lambda mixer, hidden, forward: forward(hidden, cache=states))
        return cls(calls, states, scorer(request)[0].shape[-1])

    @property
    def stored(self) -> dict[int, Call]:
        return {index: call for index, call in enumerate(self.calls) if call.owner == index}

    def token_bytes(self, tokens: int) -> int:
        """The keys and values of that many tokens in a row."""
        return sum(call.ring(tokens) * (call.key.nbytes + call.value.nbytes) for call in self.stored.values())

    def sequence_bytes(self, prompt_tokens: int, new_tokens: int) -> int:
        """What a sequence holds and works with, beside its prompt's keys and values."""
        scores = 4 * 4 * max((call.query_heads for call in self.calls), default=0) * (prompt_tokens + new_tokens)
        states = sum(state.nbytes for state in _states(self.states))
        return self.token_bytes(new_tokens) + scores + states + BYTES_PER_LOGIT * self.vocabulary


class KeyValues:
    """For each call, keys and values as [rows, heads, columns, width]. Token `t` of a row is in column `t % ring`."""

    def __init__(self, shapes: Shapes, rows: int, tokens: int) -> None:
        self.shapes, self.tokens = shapes, tokens
        self.rings = [call.ring(tokens) for call in shapes.calls]
        self._pairs = {
            index: [part.new_zeros(rows, part.shape[1], 0, part.shape[3]) for part in (call.key, call.value)]
            for index, call in shapes.stored.items()
        }
        self._reserved = 0

    def __getitem__(self, call: int) -> list[Tensor]:
        return self._pairs[self.shapes.calls[call].owner]

    def reserve(self, tokens: int) -> None:
        """Columns are added as rows grow, so that a generous limit costs nothing until it is used."""
        if tokens <= self._reserved:
            return
        self._reserved = max(tokens, 2 * self._reserved, FIRST_COLUMNS)
        for index, pair in self._pairs.items():
            if more := min(self._reserved, self.rings[index]) - pair[0].shape[2]:
                pair[:] = [F.pad(part, (0, 0, 0, more)) for part in pair]

    def tensors(self, tokens: int) -> list[Tensor]:
        """All that holds the first tokens of each row."""
        return [part[:, :, :tokens] for pair in self._pairs.values() for part in pair]


class MixerStates:
    """transformers' own cache with a row for each sequence, which a mixer updates in place."""

    def __init__(self, shapes: Shapes, rows: int) -> None:
        self._all = _mapped(shapes.states, lambda state: state.new_zeros(rows, *state.shape[1:]))
        self.tensors = list(_states(self._all))

    def of(self, first: int, count: int = 1) -> DynamicCache | None:
        return _mapped(self._all, lambda state: state[first : first + count])


def move_rows(tensors: Sequence[Tensor], sources: Tensor, targets: Tensor) -> None:
    for tensor in tensors:
        tensor.index_copy_(0, targets, tensor.index_select(0, sources))


def _states(cache: DynamicCache | None) -> Iterator[Tensor]:
    for layer in [] if cache is None else cache.layers:
        for name in STATES:
            yield from (state for state in getattr(layer, name, {}).values() if state is not None)


def _mapped(cache: DynamicCache | None, function: Any) -> DynamicCache | None:
    if cache is None:
        return None
    cache = copy.copy(cache)
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in cache.layers:
        for name in STATES:
            if states := getattr(layer, name, None):
                setattr(
                    layer, name, {key: state if state is None else function(state) for key, state in states.items()}
                )
    return cache
