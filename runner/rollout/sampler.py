"""Samples groups of completions. Each prompt is computed once, and a finished sequence no further."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from runner.data.packing import lay_out, split_into_packs
from runner.methods.base import Branch, Row
from runner.models.scorer import NextTokens, Scorer, evaluating, to_device
from runner.rollout.budget import cache_budget
from runner.rollout.cache import GroupCache, PromptRecorder


def draw(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> Tensor:
    """Inverts each row's distribution at its own random number, so that no row depends on the rest of the batch."""
    probabilities = (logits / temperature).softmax(-1)
    if top_p < 1:
        ranked, order = probabilities.sort(dim=-1, descending=True, stable=True)
        probabilities = probabilities.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < top_p))
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    picked = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return picked.clamp(max=logits.shape[-1] - 1)  # reached only with non-finite logits, which the loss then reports


@dataclass
class Sampler:
    scorer: Scorer
    stop_ids: Collection[int]
    max_new_tokens: int
    temperature: float
    top_p: float
    pack_tokens: int
    # Told whether this process has another forward pass to make, says whether any has that it must keep step with.
    anyone_busy: Callable[[bool], bool] = bool
    tokens_computed: int = 0

    @torch.no_grad()
    def sample(
        self, prompts: Sequence[list[int]], seeds: Sequence[Sequence[int]], group_size: int
    ) -> list[list[list[int]]]:
        """For each prompt, `group_size` completions, with their stop token unless they were cut off."""
        with evaluating(self.scorer):
            cached_per_prompt = max(map(len, prompts), default=0) + group_size * self.max_new_tokens
            at_once = max(cache_budget(self.pack_tokens) // cached_per_prompt, 1)
            groups = []
            for start in range(0, len(prompts), at_once):
                groups += self._sample(prompts[start : start + at_once], seeds[start : start + at_once], group_size)
            while self.anyone_busy(False):
                first, zero = torch.zeros(1, 1, dtype=torch.long, device=self.scorer.device), np.zeros(1, np.int64)
                self.scorer(NextTokens(first, first, self.scorer.tree_attention(zero + 1, zero)))
        return groups

    def _forward(self, request: NextTokens) -> Tensor:
        self.anyone_busy(True)
        self.tokens_computed += request.ids.numel()
        return self.scorer(request)[0]

    def _sample(
        self, prompts: Sequence[list[int]], seeds: Sequence[Sequence[int]], group_size: int
    ) -> list[list[list[int]]]:
        device = self.scorer.device
        order, recorded, logits = self._prefill(prompts)
        lengths = to_device([len(prompts[index]) for index in order], device)
        cache = GroupCache(recorded, lengths, group_size, self.max_new_tokens)
        groups: list[list[list[int]]] = [[[] for _ in range(group_size)] for _ in prompts]
        running = [completion for index in order for completion in groups[index]]
        numbers = [np.random.default_rng(seeds[index]).random((group_size, self.max_new_tokens)) for index in order]
        uniform, logits = to_device(np.concatenate(numbers), device), logits.repeat_interleave(group_size, 0)
        while True:
            tokens = draw(logits, uniform[:, cache.written], self.temperature, self.top_p)
            for completion, token in zip(running, tokens.tolist(), strict=True):
                completion.append(token)
            alive = [ids[-1] not in self.stop_ids and len(ids) < self.max_new_tokens for ids in running]
            if not any(alive):
                return groups
            if not all(alive):
                kept = cache.keep(alive)
                running, tokens, uniform = [running[index] for index in kept], tokens[kept], uniform[kept]
            logits = self._forward(NextTokens(tokens[:, None], cache.positions[:, None], cache))
            cache.written += 1

    def _prefill(self, prompts: Sequence[list[int]]) -> tuple[list[int], PromptRecorder, Tensor]:
        """The prompts' indices in the order they were packed, their keys and values, and their first logits."""
        device, recorded, order, logits = self.scorer.device, PromptRecorder(), [], []
        rows = [Row(prompt, [Branch("prompt", [], values={"index": index})]) for index, prompt in enumerate(prompts)]
        for part in split_into_packs(rows, self.pack_tokens, self.scorer.rope):
            ids, positions, end, paths = lay_out(part)
            own = [to_device(paths[row, 0], device) for row in range(len(part))]
            inner = self.scorer.tree_attention(end, positions)
            last = torch.stack([path[-1] for path in own])
            inputs = to_device(ids, device)[None], to_device(positions, device)[None]
            logits.append(self._forward(NextTokens(*inputs, recorded.recording(inner, own), last)))
            order += [int(row.branches[0].values["index"]) for row in part]
        return order, recorded, torch.cat(logits)
