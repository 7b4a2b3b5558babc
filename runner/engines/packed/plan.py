"""One process's packs for one step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from runner.data.packing import Pack, build_pack, share_out, split_into_packs
from runner.methods.base import Method, Row


@dataclass(frozen=True)
class StepPlan:
    counts: Mapping[str, float]  # over all processes
    rows: list[Row]  # this process's
    packs: list[Pack]
    # Scored first and without gradients, because the first backward pass needs the whole step's statistic.
    statistic_packs: list[Pack]


@dataclass(frozen=True)
class Planner:
    method: Method
    pack_tokens: int
    rank: int
    processes: int
    regime: Callable[[int], tuple[int, ...]]
    pool_before: int | None

    def share(self, rows: Sequence[Row]) -> list[Row]:
        return share_out(rows, self.processes)[self.rank]

    def packs(self, rows: Sequence[Row]) -> list[Pack]:
        return [self._pack(part) for part in split_into_packs(rows, self.pack_tokens, self.regime)]

    def plan(self, all_rows: Sequence[Row], *, training: bool) -> StepPlan:
        counts, rows = self.method.counts(all_rows), self.share(all_rows)
        if not (training and self.method.has_statistic):
            return StepPlan(counts, rows, self.packs(rows), [])
        # The first pack's graph can wait for the statistic, so only the other packs' prompts are computed twice.
        parts = sorted(split_into_packs(rows, self.pack_tokens, self.regime), key=len, reverse=True)
        rest = [row for part in parts[1:] for row in part]
        live = [row.keeping(lambda branch: not branch.detached) for row in rest]
        detached = [kept for row in rest if (kept := row.keeping(lambda branch: branch.detached)).branches]
        return StepPlan(counts, rows, [*map(self._pack, parts[:1]), *self.packs(live)], self.packs(detached))

    def _pack(self, rows: Sequence[Row]) -> Pack:
        pack, longest = build_pack(rows, pool_before=self.pool_before), max(row.longest for row in rows)
        # Parts of rows must get the RoPE frequencies that the whole rows would.
        return pack if self.regime(longest) == self.regime(int(pack.positions.max()) + 1) else pack.reaching(longest)
