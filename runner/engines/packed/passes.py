"""Watches the forward passes, so that a run which runs out of memory can tell what to make smaller."""

from collections import deque
from typing import Any

import torch

from runner.core.machine import GIB
from runner.core.pack import Pack
from runner.methods.lists import can_split_lists
from runner.rollout.native.cache import CACHE_SHARE, free_bytes
from runner.runs.memory_limits import MemoryLimits
from runner.scoring.requests import Distributions, ModelCall, NextTokens
from runner.scoring.scorer import Scorer
from runner.specs.run import ResolvedRun

# A cache below this is not what fills a GPU.
SMALLEST_CACHE_GIB = 0.25
# One phase may score the whole data set, as `precompute_reference` does.
REMEMBERED_PACKS = 64


class PassWatch:
    """Remembers the passes of the current phase: a step's preparation, its backward passes, or an evaluation."""

    def __init__(self) -> None:
        self.begin_phase(may_sample=True)  # setting up samples the answers that `retain.weight` needs

    def begin_phase(self, *, may_sample: bool = False) -> None:
        """Forget the passes so far, whose memory has been freed."""
        self._may_sample = may_sample
        self._packs: deque[Pack] = deque(maxlen=REMEMBERED_PACKS)  # since the last sampling
        self._is_training = False  # the last pass kept its activations
        self._prefilled_tokens = 0  # of the last pass, if it took several prompts into the sampler's cache

    def watch(self, scorer: Scorer) -> None:
        """Note each request to the scorer, before a sharded one gathers its weights for it."""
        scorer.register_forward_pre_hook(self._note, prepend=True)

    def _note(self, scorer: Any, arguments: tuple[Pack | Distributions | NextTokens | ModelCall]) -> None:
        """Remember a request."""
        (request,) = arguments
        if isinstance(request, Distributions):
            request = request.pack
        self._prefilled_tokens = 0
        if isinstance(request, Pack):
            self._packs.append(request)
            self._is_training = torch.is_grad_enabled()
            return
        self._packs.clear()
        if isinstance(request, NextTokens) and request.read is not None and len(request.read) > 1:
            self._prefilled_tokens = request.ids.numel()

    def lower_limits(self, run: ResolvedRun, scorer: Scorer) -> MemoryLimits:
        """Return limits under which the phase would have needed less memory, or empty ones if there are none."""
        if self._packs:
            return self._limits_for_packs(run, scorer)
        samples_here = run.retain.weight or (run.method.row_kind == "prompts" and run.rollout.vllm is None)
        if self._may_sample and samples_here:
            return self._limits_for_sampling(run, scorer)
        return MemoryLimits()

    def _limits_for_packs(self, run: ResolvedRun, scorer: Scorer) -> MemoryLimits:
        """Halve the packs and the held tokens. If one row is too much, hold no packs, and then recompute all layers."""
        pack_tokens = run.packed.pack_tokens or 0
        held_tokens = None
        if self._is_training and run.packed.held_tokens:
            held_tokens = min(run.packed.held_tokens, sum(map(len, self._packs))) // 2

        def can_split(pack: Pack) -> bool:
            """True if a lower pack size may cut the pack up. One that exceeds the present size could not be cut."""
            answers = sum(len(role.branches) for role in pack.roles.values())
            return pack.rows > 1 or (can_split_lists(run.method) and answers > 1 and len(pack) <= pack_tokens)

        last = self._packs[-1]
        sizes = [len(pack) for pack in self._packs if can_split(pack)]
        if sizes and (can_split(last) or len(last) < max(sizes)):
            return MemoryLimits(pack_tokens=max(min(pack_tokens, max(sizes)) // 2, 1), held_tokens=held_tokens)
        if not self._is_training:
            return MemoryLimits()
        if run.packed.held_tokens and len(self._packs) > 1:
            return MemoryLimits(held_tokens=0)
        recomputes_less = run.recompute.is_partial or not run.recompute.enabled
        return MemoryLimits(recomputes_all=recomputes_less and scorer.plain_model.supports_gradient_checkpointing)

    def _limits_for_sampling(self, run: ResolvedRun, scorer: Scorer) -> MemoryLimits:
        """Halve the sampler's cache, and the packs too if memory ran out in a pass over several prompts."""
        pack_tokens = None
        if self._prefilled_tokens:
            pack_tokens = max(min(run.packed.pack_tokens or 0, self._prefilled_tokens) // 2, 1)

        spec = run.rollout.native
        cache_gib = spec.cache_gib or CACHE_SHARE[scorer.device.type] * free_bytes(scorer.device, spec.memory_gib) / GIB
        if cache_gib < 2 * SMALLEST_CACHE_GIB:
            return MemoryLimits(pack_tokens=pack_tokens)
        return MemoryLimits(pack_tokens=pack_tokens, cache_gib=round(cache_gib / 2, 2))
