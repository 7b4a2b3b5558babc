"""Attention over the cache, one object for each forward pass. A prompt is held and read once for its whole group."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from runner.core.pack import Indices
from runner.rollout.native.cache import KeyValues
from runner.scoring.attention import Attend, AttentionLayer
from runner.scoring.scorer import to_device

QUERY_BLOCK = 256


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """In fp32. Rounded to 16 bits, a score of 100 could change its weight by a quarter, or overflow."""
    if queries.dtype == torch.float32:
        return torch.bmm(queries, keys.mT)
    if queries.is_cuda:
        return torch.bmm(queries, keys.mT, out_dtype=torch.float32)
    with torch.autocast(queries.device.type, enabled=False):
        return torch.bmm(queries.float(), keys.mT.float())


def _weights(scores: Tensor, hidden: Tensor, layer: AttentionLayer) -> Tensor:
    """From scores as [rows, query heads, queries, keys], which it overwrites."""
    scores = scores.mul_(layer.scale)
    if layer.softcap:
        scores = scores.div_(layer.softcap).tanh_().mul_(layer.softcap)
    scores = scores.masked_fill_(hidden, -torch.inf)
    if layer.sinks is None:
        return scores.softmax(-1)
    sinks = layer.sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def _positions(first: Tensor | int, tokens: Tensor | int, columns: Tensor, ring: int) -> Tensor:
    """Of the token in each column of a ring that has taken `tokens` from position `first` on. -1 for none."""
    newest = columns + (tokens - 1 - columns) // ring * ring
    return torch.where(newest < 0, -1, first + newest)


def _hidden(keys: Tensor, queries: Tensor, layer: AttentionLayer) -> Tensor:
    """By position."""
    return (keys < 0) | (keys > queries) | (keys < layer.first_visible(queries))


class Writer:
    """Copies runs of a flat row of tokens into the cache."""

    def __init__(self, store: KeyValues, runs: Sequence[tuple[int, int, Indices]]) -> None:
        """A run is its row of the cache, the number of tokens there already, and the indices of the new ones."""
        self.store, self.runs = store, runs
        self._indices: dict[int, Tensor] = {}
        store.reserve(max(held + len(path) for _, held, path in runs))

    def write(self, call: int, key: Tensor, value: Tensor) -> None:
        if self.store.shapes.calls[call].owner != call:
            return
        if (ring := self.store.rings[call]) not in self._indices:
            parts = [
                np.stack([np.full(len(path), row), (held + np.arange(len(path))) % ring, path])[:, -ring:]
                for row, held, path in self.runs
            ]
            self._indices[ring] = to_device(np.concatenate(parts, 1), key.device)
        rows, columns, sources = self._indices[ring]
        for stored, new in zip(self.store[call], (key, value), strict=True):
            stored[rows, :, columns] = new[0].transpose(0, 1)[sources]


class Prefill:
    """Attends as `inner` does, and keeps the prompts' keys and values."""

    def __init__(self, inner: Attend, writer: Writer) -> None:
        self.inner, self.writer, self._calls = inner, writer, count()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
        self.writer.write(next(self._calls), key, value)
        return self.inner(query, key, value, layer)


@dataclass(frozen=True)
class Place:
    """Where a sequence is in the cache."""

    row: int
    tokens: int  # its own that are there
    prompt_row: int
    prompt_tokens: int


class Extension:
    """Several new tokens for each of some sequences, one after another in a flat row."""

    def __init__(self, prompts: KeyValues, own: KeyValues, places: Sequence[Place], paths: Sequence[Indices]) -> None:
        self.prompts, self.own, self.places, self.lengths = prompts, own, places, [len(path) for path in paths]
        self._writer = Writer(own, [(at.row, at.tokens, path) for at, path in zip(places, paths, strict=True)])
        self._new: list[tuple[Tensor, Tensor]] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
        call = len(self._new)
        self._new.append((key, value))
        parts = zip(self.places, *(tensor[0].split(self.lengths, 1) for tensor in (query, key, value)), strict=True)
        return torch.cat([self._attend(call, layer, *part) for part in parts], 1).transpose(0, 1)[None]

    def store(self) -> None:
        """After the pass, because a later layer may share a ring whose oldest tokens these replace."""
        for call, (key, value) in enumerate(self._new):
            self._writer.write(call, key, value)

    def _attend(self, call: int, layer: AttentionLayer, at: Place, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        new = torch.arange(key.shape[1], device=key.device) + at.prompt_tokens + at.tokens
        parts = [(key, value, new)]
        earlier = (self.prompts, at.prompt_row, 0, at.prompt_tokens), (self.own, at.row, at.prompt_tokens, at.tokens)
        for store, row, first, tokens in earlier:
            keys, values = (stored[row, :, :tokens] for stored in store[call])
            columns = torch.arange(keys.shape[1], device=key.device)
            parts.append((keys, values, _positions(first, tokens, columns, store.rings[call])))
        keys, values, positions = (torch.cat(each, min(each[0].ndim - 1, 1)) for each in zip(*parts, strict=True))
        outputs = []
        for block, own in zip(query.split(QUERY_BLOCK, 1), new.split(QUERY_BLOCK), strict=True):
            scores = _scores(block.reshape(len(keys), -1, block.shape[-1]), keys).view(1, *block.shape[:2], -1)
            weights = _weights(scores, _hidden(positions, own[:, None], layer), layer).to(value.dtype)
            outputs.append(torch.bmm(weights.reshape(len(keys), -1, len(positions)), values).view(*block.shape[:2], -1))
        return torch.cat(outputs, 1)


class Step:
    """One new token for each of the sequences in the first rows."""

    def __init__(self, prompts: KeyValues, own: KeyValues, places: Sequence[Place], device: torch.device) -> None:
        self.prompts, self.own, self._calls = prompts, own, count()
        self._prompt_rows = max(at.prompt_row for at in places) + 1
        self._prompt_tokens = max(at.prompt_tokens for at in places)
        self._own_tokens = max(at.tokens for at in places) + 1
        own.reserve(self._own_tokens)
        # The sequences of a prompt stand side by side in a grid, so that one product serves them all.
        members = [count() for _ in range(self._prompt_rows)]
        table = [(at.row, at.tokens, at.prompt_row, at.prompt_tokens, next(members[at.prompt_row])) for at in places]
        self._group = max(map(next, members))
        self._rows, self._tokens, self._prompt, self._first, self._member = to_device(table, device).T[..., None]
        self.positions = self._first + self._tokens
        self._masks: dict[tuple[int | None, int | None], tuple[Tensor, Tensor]] = {}
        self._grids: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
        call, (sequences, heads), query_heads = next(self._calls), key.shape[:2], query.shape[1]
        column, hidden = self._mask(call, layer)
        keys, values = self.own[call]
        if self.own.shapes.calls[call].owner == call:
            keys[:sequences].scatter_(2, column.expand(key.shape), key)
            values[:sequences].scatter_(2, column.expand(value.shape), value)
        keys, values = (part[:sequences, :, : self._own_tokens].flatten(0, 1) for part in (keys, values))
        prompt_keys, prompt_values = (
            part[: self._prompt_rows, :, : self._prompt_tokens].flatten(0, 1) for part in self.prompts[call]
        )
        to_grid, from_grid = self._grid(heads)
        lines, each, columns = prompt_keys.shape[0], query_heads // heads, prompt_keys.shape[1]

        query = query.reshape(sequences * heads, each, -1)
        of_prompt = _scores(query.index_select(0, to_grid).view(lines, self._group * each, -1), prompt_keys)
        scores = torch.cat([of_prompt.view(-1, each, columns).index_select(0, from_grid), _scores(query, keys)], -1)
        weights = _weights(scores.view(sequences, query_heads, 1, -1), hidden, layer).to(value.dtype)
        weights = weights.view(sequences * heads, each, -1)
        of_prompt = torch.bmm(weights[..., :columns].index_select(0, to_grid).view(lines, -1, columns), prompt_values)
        output = of_prompt.view(-1, each, value.shape[-1]).index_select(0, from_grid)
        return output.baddbmm_(weights[..., columns:], values).view(sequences, 1, query_heads, -1)

    def _mask(self, call: int, layer: AttentionLayer) -> tuple[Tensor, Tensor]:
        """The column of each new token, and the columns that it does not see: its prompt's, then its own."""
        if (kind := (layer.window, layer.chunk)) not in self._masks:
            positions = [
                _positions(first, tokens, torch.arange(min(most, ring), device=tokens.device), ring)
                for first, tokens, most, ring in (
                    (0, self._first, self._prompt_tokens, self.prompts.rings[call]),
                    (self._first, self._tokens + 1, self._own_tokens, self.own.rings[call]),
                )
            ]
            hidden = _hidden(torch.cat(positions, 1), self.positions, layer)
            self._masks[kind] = (self._tokens % self.own.rings[call])[:, None, None], hidden[:, None, None]
        return self._masks[kind]

    def _grid(self, heads: int) -> tuple[Tensor, Tensor]:
        """Indices from [sequences, heads] to [prompts, heads, group] and back. An empty place repeats the first."""
        if heads not in self._grids:
            head = torch.arange(heads, device=self._rows.device)
            from_grid = ((self._prompt * heads + head) * self._group + self._member).flatten()
            to_grid = from_grid.new_zeros(self._prompt_rows * heads * self._group)
            self._grids[heads] = to_grid.scatter_(0, from_grid, (self._rows * heads + head).flatten()), from_grid
        return self._grids[heads]
