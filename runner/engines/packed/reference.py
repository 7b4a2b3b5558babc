"""Gives a step's branches their log-probs under the model that training started from."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice

import torch
from torch import nn

from runner.core.pack import Pack, Role
from runner.core.row import Row
from runner.engines.packed.plan import Planner
from runner.engines.packed.strategies.base import Strategy
from runner.methods.base import Scores
from runner.models.adapters.reference import ReferenceSwitch
from runner.scoring.probe import probe_rows
from runner.scoring.reference_cache import ReferenceCache, sequence_key
from runner.scoring.scorer import scores_by_role


@torch.no_grad()
def score_without_gradients(
    scorer: nn.Module, packs: list[Pack], read: Callable[[Scores], torch.Tensor]
) -> list[tuple[Role, list[float]]]:
    """Each role of each pack, with what `read` takes from its scores. All come to the host in one transfer."""
    queued = [
        (pack.roles[name], read(scores))
        for pack in packs
        for name, scores in scores_by_role(pack, scorer(pack)[0]).items()
    ]
    flat = iter(torch.cat([values for _, values in queued]).tolist() if queued else ())
    return [(role, list(islice(flat, len(values)))) for role, values in queued]


def attach_token_logps(scorer: nn.Module, packs: list[Pack], name: str) -> None:
    for role, values in score_without_gradients(scorer, packs, lambda scores: scores.logps):
        flat = iter(values)
        for branch, tokens in zip(role.branches, role.tokens.tolist(), strict=True):
            branch.token_values[name] = list(islice(flat, tokens))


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
        self.may_equal_policy = False  # the loop knows whether there has been an update
        self._taken: list[tuple[dict[int, bytes], torch.Tensor]] = []
        self._awaited: dict[int, bytes] = {}  # the cache's keys, by the id of a branch that is left to the policy

    def attach_totals(self, rows: Sequence[Row]) -> int:
        """Sets each branch's `values["reference"]`. Returns the number of tokens that had to be computed.

        While the policy equals the reference, a value that is not cached is left to `take_from_policy`.
        """
        assert self.cache is not None
        keys = {
            id(branch): sequence_key(row, branch, self.planner.regime(row.longest))
            for row in rows
            for branch in row.branches
        }
        self.cache.fetch(keys.values())
        known = self.cache.values
        # Processes that split a pack must build the same one, whatever each has read from the cache so far.
        world = self.strategy.world
        per_process = world.gather({key for key in keys.values() if key not in known})
        first = world.share_rank * world.context_size
        unknown = set().union(*per_process[first : first + world.context_size])
        missing = [kept for row in rows if (kept := row.filter_branches(lambda b: keys[id(b)] in unknown)).branches]
        self._awaited, packs = {}, []
        if any(per_process) and self.equals_policy:
            self._awaited = {id(branch): keys[id(branch)] for row in missing for branch in row.branches}
        elif any(per_process):
            packs, fresh = self.planner.packs(missing), dict[bytes, float]()
            with self._scorer() as scorer:
                padded = self.strategy.with_fillers(packs, training=False)
                for role, totals in score_without_gradients(scorer, padded, lambda scores: scores.total):
                    fresh.update((keys[id(branch)], total) for branch, total in zip(role.branches, totals, strict=True))
            self.cache.add(fresh)
        for row in rows:
            for branch in row.branches:
                branch.values["reference"] = math.nan if id(branch) in self._awaited else known[keys[id(branch)]]
        return sum(map(len, packs))

    def attach_per_token(self, packs: list[Pack]) -> int:
        """Sets each branch's `token_values["reference"]`. Samples never recur, so these are not cached."""
        with self._scorer() as scorer:
            attach_token_logps(scorer, self.strategy.with_fillers(packs, training=False), "reference")
        return sum(map(len, packs))

    def take_from_policy(self, pack: Pack, scores: dict[str, Scores]) -> None:
        """Completes the policy's scores with what was left to them."""
        for name, own in scores.items():
            if self.cache is None and "reference" not in own.token_values:
                assert self.may_equal_policy, "each branch has its reference's log-probs once the policy has moved"
                own.token_values["reference"] = own.logps.detach()
            branches = enumerate(pack.roles[name].branches)
            if keys := {index: self._awaited[id(branch)] for index, branch in branches if id(branch) in self._awaited}:
                stored, total = own.values["reference"], own.total.detach()
                own.values["reference"] = torch.where(stored.isnan(), total, stored)
                self._taken.append((keys, total))

    def store_taken(self) -> None:
        """Apart from `take_from_policy`, so that the host waits for the device once in a step."""
        if self._taken and self.cache:
            flat = torch.cat([total for _, total in self._taken]).cpu().split([len(total) for _, total in self._taken])
            parts = zip(self._taken, flat, strict=True)
            self.cache.add({key: float(totals[index]) for (keys, _), totals in parts for index, key in keys.items()})
        self._taken, self._awaited = [], {}

    @property
    def equals_policy(self) -> bool:
        """Every process asks at the same time."""
        return self.may_equal_policy and self._starts_equal

    @cached_property
    def _starts_equal(self) -> bool:
        """To the last bit, on a few tokens. Dropout, a router's noise or DoRA's rounding set them apart."""
        policy = self.strategy.scorer
        packs = self.planner.packs(probe_rows(policy))
        own = score_without_gradients(policy, packs, lambda scores: scores.logps)
        with self._scorer() as scorer:
            theirs = score_without_gradients(scorer, packs, lambda scores: scores.logps)
        return all(self.strategy.world.gather([logps for _, logps in own] == [logps for _, logps in theirs]))

    @property
    def holds_copy(self) -> bool:
        return self._copy is not None

    def release(self) -> None:
        self._copy = None

    @cached_property
    def _switch(self) -> ReferenceSwitch:
        scorer = self.strategy.scorer
        return ReferenceSwitch(scorer, scorer.model, under_fsdp=self.strategy.spec.hardware.strategy == "fsdp")

    @contextmanager
    def _scorer(self) -> Iterator[nn.Module]:
        policy = self.strategy.scorer
        if self._load_copy is None:
            with self._switch():
                yield policy
            return
        if self._copy is None:
            self._copy = self._load_copy()
        yield self._copy
