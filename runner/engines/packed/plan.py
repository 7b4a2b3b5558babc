"""One process's packs for one step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from runner.core.pack import Pack, build_pack, share_out, split_into_packs
from runner.core.row import Row
from runner.methods.base import Method
from runner.scoring.layout import Layout


@dataclass(frozen=True)
class StepPlan:
    counts: Mapping[str, float]  # over all processes
    rows: list[Row]  # this process's
    packs: list[Pack]
    # Scored first and without gradients, because the first backward pass needs the whole step's statistic.
    statistic_packs: list[Pack]
    held: int = 1  # this many of `packs` have their own part of the statistic, and wait for it before going backward


@dataclass(frozen=True)
class Planner:
    method: Method
    pack_tokens: int
    rank: int
    processes: int
    regime: Callable[[int], tuple[int, ...]]
    pool_before: int | None
    layout: Layout = Layout()
    held_tokens: int = 0

    def share(self, rows: Sequence[Row]) -> list[Row]:
        return share_out(rows, self.processes)[self.rank]

    def packs(self, rows: Sequence[Row]) -> list[Pack]:
        return [self._pack(part) for part in self._split(rows)]

    def plan(self, all_rows: Sequence[Row], *, training: bool) -> StepPlan:
        counts, rows = self.method.counts(all_rows), self.share(all_rows)
        if not (training and self.method.has_statistic):
            return StepPlan(counts, rows, self.packs(rows), [])
        # Only the prompts of packs whose graphs cannot wait for the statistic are computed twice.
        parts = sorted(self._split(rows), key=len, reverse=True)
        held: list[Pack] = []
        for pack in map(self._pack, parts):
            if held and sum(map(len, held)) + len(pack) > self.held_tokens:
                break
            held.append(pack)
        rest = [row for part in parts[len(held) :] for row in part]
        live = [row.filter_branches(lambda branch: not branch.detached) for row in rest]
        detached = [kept for row in rest if (kept := row.filter_branches(lambda branch: branch.detached)).branches]
        return StepPlan(counts, rows, [*held, *self.packs(live)], self.packs(detached), max(len(held), 1))

    def _split(self, rows: Sequence[Row]) -> list[list[Row]]:
        return split_into_packs(rows, self.pack_tokens, self.regime, shared=self.layout.shared)

    def _pack(self, rows: Sequence[Row]) -> Pack:
        pack = build_pack(rows, pool_before=self.pool_before, shared=self.layout.takes_trees)
        if not self.layout.shared:
            return pack
        longest = max(row.longest for row in rows)
        # Parts of rows must get the RoPE frequencies that the whole rows would.
        return pack if self.regime(longest) == self.regime(int(pack.positions.max()) + 1) else pack.extended_to(longest)
