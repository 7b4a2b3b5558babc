"""Gives a step's branches their log-probs under the model that training started from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from runner.data.packing import Pack
from runner.engines.packed.plan import Planner
from runner.engines.packed.strategies.base import Strategy
from runner.methods.base import Branch, Row, Scores
from runner.models.adapters import starting_policy
from runner.models.reference_cache import ReferenceCache, sequence_key
from runner.models.scorer import evaluating, scores_by_role


@torch.no_grad()
def score_without_gradients(
    scorer: nn.Module, packs: list[Pack], read: Callable[[Scores], torch.Tensor]
) -> list[tuple[list[Branch], Scores, list[float]]]:
    """Per role of each pack: its branches, its scores, and what `read` takes from them, on the host."""
    queued = [
        (pack.roles[role].branches, scores, read(scores))
        for pack in packs
        for role, scores in scores_by_role(pack, scorer(pack)[0]).items()
    ]
    return [(branches, scores, values.tolist()) for branches, scores, values in queued]


def attach_token_logps(scorer: nn.Module, packs: list[Pack], name: str) -> None:
    for branches, scores, values in score_without_gradients(scorer, packs, lambda scores: scores.logps):
        start = 0
        for branch, tokens in zip(branches, scores.tokens.tolist(), strict=True):
            branch.token_values[name] = values[start : start + tokens]
            start += tokens


class Reference:
    """The policy with its adapter off, or for full tuning a frozen copy, which is loaded at the first cache miss."""

    def __init__(
        self,
        strategy: Strategy,
        planner: Planner,
        cache: ReferenceCache | None,
        load_copy: Callable[[], nn.Module] | None,
    ) -> None:
        self.strategy, self.planner, self.cache = strategy, planner, cache
        self._load_copy = load_copy
        self._copy: nn.Module | None = None

    def attach_totals(self, rows: Sequence[Row]) -> int:
        """Sets each branch's `values["reference"]`. Returns the number of tokens that had to be computed."""
        assert self.cache is not None
        keys = {
            id(branch): sequence_key(row, branch, self.planner.regime(row.longest))
            for row in rows
            for branch in row.branches
        }
        if not all(key in self.cache.values for key in keys.values()):
            self.cache.refresh()
        known = self.cache.values
        # Processes that split a pack must build the same one, whatever each has read from the cache so far.
        world = self.strategy.world
        per_process = world.gather({key for key in keys.values() if key not in known})
        first = world.share_rank * world.context_size
        unknown = set().union(*per_process[first : first + world.context_size])
        missing = [kept for row in rows if (kept := row.keeping(lambda b: keys[id(b)] in unknown)).branches]
        packs = self.planner.packs(missing)
        fresh: dict[bytes, float] = {}
        if any(per_process):
            with self._scorer() as scorer:
                padded = self.strategy.with_fillers(packs, training=False)
                for branches, _, totals in score_without_gradients(scorer, padded, lambda scores: scores.total):
                    fresh.update((keys[id(branch)], total) for branch, total in zip(branches, totals, strict=True))
        self.cache.add(fresh)
        for row in rows:
            for branch in row.branches:
                branch.values["reference"] = known[keys[id(branch)]]
        return sum(map(len, packs))

    def attach_per_token(self, packs: list[Pack]) -> int:
        """Sets each branch's `token_values["reference"]`. Samples never recur, so these are not cached."""
        with self._scorer() as scorer:
            attach_token_logps(scorer, self.strategy.with_fillers(packs, training=False), "reference")
        return sum(map(len, packs))

    @property
    def holds_copy(self) -> bool:
        return self._copy is not None

    def release(self) -> None:
        self._copy = None

    @contextmanager
    def _scorer(self) -> Iterator[nn.Module]:
        policy = self.strategy.scorer
        if self._load_copy is None:
            with evaluating(policy), starting_policy(policy.model):
                yield policy
            return
        if self._copy is None:
            self._copy = self._load_copy()
        yield self._copy
