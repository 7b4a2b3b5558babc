"""Keys and values for sampling. A prompt's are held and read once for its whole group."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from runner.models.attention import Attend, Layer


@dataclass
class PromptRecorder:
    """Attends as `inner` does, and keeps each prompt's keys and values as [tokens, heads, dim]."""

    keys: dict[nn.Module, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    values: dict[nn.Module, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def recording(self, inner: Attend, paths: Sequence[Tensor]) -> Attend:
        def attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            self.keys[layer.module] += [key[0].transpose(0, 1)[path] for path in paths]
            self.values[layer.module] += [value[0].transpose(0, 1)[path] for path in paths]
            return inner(query, key, value, layer)

        return attend


class GroupCache:
    """Attention for one new token of each unfinished sequence."""

    def __init__(self, recorded: PromptRecorder, lengths: Tensor, group_size: int, max_new_tokens: int) -> None:
        def stacked(per_prompt: list[Tensor]) -> Tensor:
            return pad_sequence(per_prompt, batch_first=True).transpose(1, 2).contiguous()

        layers = list(recorded.keys)
        # [prompts, heads, tokens, dim], and below [sequences, heads, tokens, dim]
        self._prompt = {m: [stacked(recorded.keys.pop(m)), stacked(recorded.values.pop(m))] for m in layers}
        sequences = len(lengths) * group_size
        self._own = {
            module: [part.new_empty(sequences, part.shape[1], max_new_tokens, part.shape[3]) for part in parts]
            for module, parts in self._prompt.items()
        }
        self._lengths, self._group_size = lengths, group_size
        self._slot = torch.arange(sequences, device=lengths.device)  # of each sequence, in a [prompts, group] grid
        self.written = 0

    @property
    def positions(self) -> Tensor:
        return self._lengths[self._slot // self._group_size] + self.written

    def keep(self, alive: Sequence[bool]) -> list[int]:
        """Drops the finished sequences. Returns, for each that remains, where it was."""
        count = sum(alive)
        holes = [index for index in range(count) if not alive[index]]
        movers = [index for index in range(count, len(alive)) if alive[index]]
        order = list(range(count))
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
        for parts in self._own.values():
            for which, part in enumerate(parts):
                part[holes, :, : self.written] = part[movers, :, : self.written]
                parts[which] = part[:count]
        self._slot = self._slot[order]
        prompts, renumbered = (self._slot // self._group_size).unique(return_inverse=True)
        if len(prompts) < len(self._lengths):
            self._prompt = {module: [part[prompts] for part in parts] for module, parts in self._prompt.items()}
            self._lengths = self._lengths[prompts]
            self._slot = renumbered * self._group_size + self._slot % self._group_size
        return order

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        prompt_keys, prompt_values = self._prompt[layer.module]
        own_keys, own_values = self._own[layer.module]
        own_keys[:, :, self.written], own_values[:, :, self.written] = key[:, :, 0], value[:, :, 0]
        own = slice(max(self.written + 1 - layer.window, 0) if layer.window else 0, self.written + 1)

        sequences, heads = query.shape[:2]
        query = query.reshape(sequences, key.shape[1], -1, query.shape[-1]) * layer.scale
        scores = torch.cat([self._per_prompt(query, prompt_keys.mT), query @ own_keys[:, :, own].mT], -1).float()
        if layer.softcap:
            scores = (scores / layer.softcap).tanh() * layer.softcap
        longest = prompt_keys.shape[2]
        scores[..., :longest].masked_fill_(self._hidden_prompt_tokens(longest, layer.window), -torch.inf)
        weights = scores.softmax(-1).to(value.dtype)
        output = (
            self._per_prompt(weights[..., :longest], prompt_values) + weights[..., longest:] @ own_values[:, :, own]
        )
        return output.reshape(sequences, 1, heads, -1)

    def _per_prompt(self, per_sequence: Tensor, per_prompt: Tensor) -> Tensor:
        """Multiplies each sequence's [heads, rows, n] by its prompt's [heads, n, m], a whole group at a time."""
        prompts, (heads, rows, width) = len(per_prompt), per_sequence.shape[1:]
        grid = per_sequence.new_zeros(prompts * self._group_size, heads, rows, width)
        grid[self._slot] = per_sequence
        grid = grid.view(prompts, self._group_size, heads, rows, width).transpose(1, 2).flatten(2, 3)
        product = (grid @ per_prompt).unflatten(2, (self._group_size, rows))
        return product[self._slot // self._group_size, :, self._slot % self._group_size]

    def _hidden_prompt_tokens(self, longest: int, window: int | None) -> Tensor:
        place, now = torch.arange(longest, device=self._slot.device), self.positions[:, None]
        hidden = place >= now - self.written
        return (hidden | (now - place >= window) if window else hidden)[:, None, None]
