"""Gives a step's branches their log-probs under the model that training started from.

With an adapter, the reference is the policy with its adapter off, or with a frozen copy of the `init_from` adapter.
Until the first update the policy is its own reference, so the first step and the evaluation before it make one pass
instead of two. That needs the two to be equal to the last bit on a few tokens. QAT always makes both passes.
"""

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
from runner.engines.packed.strategies import Strategy
from runner.methods.base import Scores
from runner.models.adapters.reference import ReferenceSwitch
from runner.scoring.probe import probe_rows
from runner.scoring.reference_cache import ReferenceCache, sequence_key
from runner.scoring.scorer import scores_by_role


@torch.no_grad()
def score_without_gradients(
    scorer: nn.Module, packs: list[Pack], read: Callable[[Scores], torch.Tensor]
) -> list[tuple[Role, list[float]]]:
    """Score the packs, and return a (role, values) pair for each role of each pack.

    `read` selects the values from a role's `Scores`.
    """
    on_device = [
        (pack.roles[name], read(scores))
        for pack in packs
        for name, scores in scores_by_role(pack, scorer(pack)[0]).items()
    ]
    return read_on_host(on_device)


def read_on_host(on_device: list[tuple[Role, torch.Tensor]]) -> list[tuple[Role, list[float]]]:
    """Return each role's values as numbers, which all reach the host in one transfer."""
    if not on_device:
        return []
    flat = iter(torch.cat([values for _, values in on_device]).tolist())
    return [(role, list(islice(flat, len(values)))) for role, values in on_device]


def attach_token_logps(scorer: nn.Module, packs: list[Pack], name: str) -> None:
    """Store each branch's per-token log-probs under `scorer` in its `token_values[name]`."""
    store_token_logps(score_without_gradients(scorer, packs, lambda scores: scores.logps), name)


def store_token_logps(scored: list[tuple[Role, list[float]]], name: str) -> None:
    """Store each role's per-token log-probs in its branches' `token_values[name]`, unless a branch has those."""
    for role, values in scored:
        flat = iter(values)
        for branch, tokens in zip(role.branches, role.tokens.tolist(), strict=True):
            branch.token_values.setdefault(name, list(islice(flat, tokens)))


class Reference:
    """Scores with the reference model: the policy with its adapter off, or for full tuning a frozen copy.

    The copy is loaded at the first cache miss. Until the first update, the policy's own forward pass stands in for it.
    """

    def __init__(
        self,
        strategy: Strategy,
        planner: Planner,
        cache: ReferenceCache | None,
        load_copy: Callable[[], nn.Module] | None,
    ) -> None:
        self.strategy = strategy
        self.planner = planner
        self.cache = cache
        self._load_copy = load_copy
        self._copy: nn.Module | None = None
        self._copy_takes_images = False  # whether the policy had been probed on images when the copy was made
        self.may_equal_policy = False  # the loop knows whether there has been an update
        # Totals from the policy that are yet to be cached, each with the cache's keys by index in the tensor.
        self._filled: list[tuple[dict[int, bytes], torch.Tensor]] = []
        self._awaited: dict[int, bytes] = {}  # the cache's keys, by the id of a branch that is left to the policy

    def attach_totals(self, rows: Sequence[Row]) -> int:
        """Set each branch's `values["reference"]`, and return the number of tokens that had to be computed.

        While the policy equals the reference, a value that is not cached is NaN, for `fill_from_policy` to fill in.
        """
        assert self.cache is not None
        processor_identity = self.strategy.scorer.images.processor_identity
        keys = {
            id(branch): sequence_key(row, branch, self.planner.regime(row.longest), processor_identity)
            for row in rows
            for branch in row.branches
        }
        self.cache.fetch(keys.values())
        known = self.cache.values

        # Processes that split a pack must build the same one, whatever each has read from the cache so far.
        world = self.strategy.world
        unknown_by_rank = world.gather({key for key in keys.values() if key not in known})
        first = world.data_parallel_rank * world.context_size
        unknown = set().union(*unknown_by_rank[first : first + world.context_size])
        missing = [row.filter_branches(lambda branch: keys[id(branch)] in unknown) for row in rows]
        missing = [row for row in missing if row.branches]

        self._awaited = {}
        packs = []
        if any(unknown_by_rank) and self.equals_policy:
            self._awaited = {id(branch): keys[id(branch)] for row in missing for branch in row.branches}
        elif any(unknown_by_rank):
            packs = self.planner.packs(missing)
            scored = self._score_totals(packs, keys)
            world.barrier()  # a pass that was aborted, as another process ran out of memory, must not reach the cache
            self.cache.add(scored)

        for row in rows:
            for branch in row.branches:
                if id(branch) in self._awaited:
                    branch.values["reference"] = math.nan
                else:
                    branch.values["reference"] = known[keys[id(branch)]]
        return sum(map(len, packs))

    def _score_totals(self, packs: list[Pack], keys: dict[int, bytes]) -> dict[bytes, float]:
        """Return the reference's summed log-prob of each branch, by cache key. `keys` maps branch ids to keys."""
        scored = {}
        with self._reference_scorer() as scorer:
            padded = self.strategy.with_fillers(packs, training=False)
            for role, totals in score_without_gradients(scorer, padded, lambda scores: scores.total):
                for branch, total in zip(role.branches, totals, strict=True):
                    scored[keys[id(branch)]] = total
        return scored

    def attach_per_token_logps(self, packs: list[Pack]) -> int:
        """Set each branch's `token_values["reference"]` to the reference's log-probs. Return the tokens computed.

        Samples never recur, so these are not cached.
        """
        with self._reference_scorer() as scorer:
            attach_token_logps(scorer, self.strategy.with_fillers(packs, training=False), "reference")
        return sum(map(len, packs))

    def fill_from_policy(self, pack: Pack, by_role: dict[str, Scores]) -> None:
        """Fill the missing reference log-probs in `by_role`, in place, with the policy's log-probs.

        They are left missing only while the policy still equals the reference.
        """
        for name, scores in by_role.items():
            if self.cache is None and "reference" not in scores.token_values:
                assert self.may_equal_policy, "each branch has its reference's log-probs once the policy has moved"
                scores.token_values["reference"] = scores.logps.detach()

            branches = enumerate(pack.roles[name].branches)
            keys = {index: self._awaited[id(branch)] for index, branch in branches if id(branch) in self._awaited}
            if keys:
                stored = scores.values["reference"]
                total = scores.total.detach()
                scores.values["reference"] = torch.where(stored.isnan(), total, stored)
                self._filled.append((keys, total))

    def cache_filled_values(self) -> None:
        """Write the reference log-probs that `fill_from_policy` filled in to the cache.

        This is a separate call, so that a step waits for the device only once.
        """
        if self._filled and self.cache:
            on_device = [totals for _, totals in self._filled]
            on_host = torch.cat(on_device).cpu().split([len(totals) for totals in on_device])
            values = {}
            for (keys, _), totals in zip(self._filled, on_host, strict=True):
                for index, key in keys.items():
                    values[key] = float(totals[index])
            self.cache.add(values)
        self._filled = []
        self._awaited = {}

    @property
    def equals_policy(self) -> bool:
        """True if the policy still gives the reference's log-probs. Every process must ask at the same time."""
        return self.may_equal_policy and self._matches_policy_at_start

    @cached_property
    def _matches_policy_at_start(self) -> bool:
        """True if the policy and the reference give bit-identical log-probs on a few tokens, on every process.

        Dropout, router noise or DoRA prevent that.
        """
        policy = self.strategy.scorer
        packs = self.planner.packs(probe_rows(policy))
        from_policy = score_without_gradients(policy, packs, lambda scores: scores.logps)
        with self._reference_scorer() as scorer:
            from_reference = score_without_gradients(scorer, packs, lambda scores: scores.logps)
        is_equal = [logps for _, logps in from_policy] == [logps for _, logps in from_reference]
        return all(self.strategy.world.gather(is_equal))

    @property
    def holds_copy(self) -> bool:
        """True if the frozen copy is in memory."""
        return self._copy is not None

    def release(self) -> None:
        """Free the frozen copy."""
        self._copy = None

    @cached_property
    def _switch(self) -> ReferenceSwitch:
        """Return the switch that turns the policy into its reference."""
        scorer = self.strategy.scorer
        return ReferenceSwitch(scorer, scorer.model, under_fsdp=self.strategy.spec.hardware.strategy == "fsdp")

    @contextmanager
    def _reference_scorer(self) -> Iterator[nn.Module]:
        """Yield a scorer of the reference, loading the frozen copy if that is needed."""
        policy = self.strategy.scorer
        if self._load_copy is None:
            with self._switch():
                yield policy
            return
        takes_images = policy.layout.images is not None
        if takes_images and not self._copy_takes_images:  # a stream has come to its first image
            self.release()
        if self._copy is None:
            self._copy_takes_images = takes_images
            self.strategy.passes.begin_phase()  # smaller packs would not help if loading runs out of memory
            self._copy = self._load_copy()
        yield self._copy
